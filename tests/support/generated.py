"""The generator of programs that the properties of passes, edits, cuts and runners share.

`recipes()` draws a `Recipe`, which is plain data. A recipe builds the same model as often as it is
asked, so one copy can be exported while another is the eager reference:

    @given(recipes())
    def test_a_runner(recipe):
        assert_same_calls(runner(recipe.export()), recipe.model(), recipe)

Step `i` of the model is the submodule `steps.i`. `steps.py` has the kinds of step.
"""

from dataclasses import dataclass, replace

import torch
from hypothesis import example, reject
from hypothesis import strategies as st
from torch import nn
from torch.export import Dim
from torch.utils import _pytree as pytree

from tests.support.programs import assert_same
from tests.support.steps import LOW_PRECISION, RANDOM, STEPS, VIEWS, WRITES

DIMS = ("static", "batch", "batch and height", "doubled", "plus one")
DTYPES = (torch.float32, torch.float16, torch.bfloat16)
TIES = ("none", "same", "view")


@dataclass(frozen=True)
class Step:
    name: str
    first: int = 0  # How many values back each operand lies.
    second: int = 1


@dataclass(frozen=True)
class Recipe:
    """A model `forward(x, y, flag)` that runs the steps and returns a list of tensors.

    The first values are a parameter, a buffer, a second buffer, `y` and `x`, so a step that
    writes its operand may mutate state or an input.

    Attributes:
        taps: How far back the values lie that are returned after the last one.
        dims: Which sizes are dynamic. `y` has `2*batch` rows for "doubled", and `batch + 1` for
            "plus one".
        tie: Whether the second buffer is the first one under another name, or a view of the
            parameter.
    """

    steps: tuple[Step, ...]
    taps: tuple[int, ...] = ()
    dims: str = "static"
    dtype: torch.dtype = torch.float32
    tie: str = "none"

    def model(self, seed=0):
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            return Generated(self)

    def inputs(self, batch=2, height=4, seed=0):
        """New inputs. Sizes that are not dynamic stay as they are, and an odd seed flips `flag`."""
        batch = 2 if self.dims == "static" else batch
        height = height if self.dims == "batch and height" else 4
        rows = {"doubled": 2 * batch, "plus one": batch + 1}.get(self.dims, batch)
        generator = torch.Generator().manual_seed(seed)
        x, y = (torch.randn(n, 3, height, 3, generator=generator) for n in (batch, rows))
        return x.to(self.dtype), y.to(self.dtype), torch.tensor(seed % 2 == 0)

    def dynamic_shapes(self):
        if self.dims == "static":
            return None
        batch = Dim("batch", min=1, max=8)
        rows = {"doubled": 2 * batch, "plus one": batch + 1}.get(self.dims, batch)
        height = {2: Dim("height", min=2, max=8)} if self.dims == "batch and height" else {}
        return {0: batch, **height}, {0: rows, **height}, None

    def export(self, export=torch.export.export, model=None):
        """The program of a new model, or of `model`."""
        model = self.model() if model is None else model
        # Checking whether an earlier trace of a branch or loop fits would make sizes static.
        torch._dynamo.reset_code_caches()
        return export(model, self.inputs(), dynamic_shapes=self.dynamic_shapes())

    def uses(self, names):
        return any(step.name in names for step in self.steps)

    @property
    def tolerance(self):
        """How far rounding may move a result, as a share of its largest element or of 1."""
        if self.dtype is torch.bfloat16 or self.uses(LOW_PRECISION):
            return 0.1
        return 0.02 if self.dtype is torch.float16 else 1e-4


class Generated(nn.Module):
    def __init__(self, recipe):
        super().__init__()
        self.dims, self.taps = recipe.dims, recipe.taps
        self.weight = nn.Parameter(torch.randn(1, 3, 1, 3))
        self.total = nn.Buffer(torch.randn(1, 3, 1, 3))
        self.other = nn.Buffer(torch.randn(1, 3, 1, 3), persistent=False)
        shared = nn.Linear(3, 3)
        self.steps = nn.ModuleList(StepModule(step, shared) for step in recipe.steps)
        # Autograd refuses most of the writes, and every `out=`.
        self.to(recipe.dtype).requires_grad_(False).eval()
        if recipe.tie != "none":
            self.other = self.total if recipe.tie == "same" else self.weight.data.transpose(1, 3)

    def forward(self, x, y, flag):
        if self.dims in ("doubled", "plus one"):
            y = y[::2] if self.dims == "doubled" else y[1:]
        values = [self.weight, self.total, self.other, y, x]

        def back(distance):
            return values[-1 - distance % len(values)]

        for module in self.steps:
            values.append(module(back(module.step.first), back(module.step.second), flag))
        return [back(tap) for tap in (0, *self.taps)]


class StepModule(nn.Module):
    def __init__(self, step, shared):
        super().__init__()
        self.step = step
        for name, make in STEPS[step.name].layers.items():
            setattr(self, name, make())
        if step.name == "shared linear":
            self.shared = shared

    def forward(self, a, b, flag):
        return STEPS[self.step.name].run(_Scope(self, flag), a, b)


class _Scope:
    """What a step sees as `m`: the attributes of its module, and the model's `flag`."""

    def __init__(self, module, flag):
        vars(self).update(module._modules, **module._parameters, **module._buffers, flag=flag)


def steps(names=tuple(STEPS)):
    # Most steps continue the chain. The others reach back, as far as the inputs and the state.
    distances = st.just(0) | st.integers(0, 7)
    return st.builds(Step, st.sampled_from(list(names)), distances, st.integers(0, 7))


@st.composite
def recipes(draw, names=tuple(STEPS), *, size=(2, 7), dims=DIMS, dtypes=DTYPES, ties=TIES):
    """Recipes with a number of steps within `size`, some of which are then repeated."""
    drawn = []
    for step in draw(st.lists(steps(names), min_size=size[0], max_size=size[1])):
        drawn.append(step)
        if draw(st.integers(0, 4)) == 4:  # The same step on the same operands.
            drawn.append(replace(step, first=step.first + 1, second=step.second + 1))
    return Recipe(
        tuple(drawn),
        taps=tuple(draw(st.lists(st.integers(0, 9), max_size=3))),
        dims=draw(st.sampled_from(dims)),
        dtype=draw(st.just(dtypes[0]) | st.sampled_from(dtypes)),
        tie=draw(st.sampled_from(ties)),
    )


@st.composite
def layered_recipes(draw):
    """Recipes that repeat a block of steps, with small changes and with other steps in between."""
    recipe = draw(recipes(size=(2, 4)))
    drawn = []
    for _ in range(draw(st.integers(2, 3))):
        block = list(recipe.steps)
        at, other = draw(st.integers(0, len(block) - 1)), draw(steps())
        match draw(st.sampled_from(["same", "same", "name", "first", "second", "extra"])):
            case "extra":
                block[at:] = [other, *(_skipping(step, i) for i, step in enumerate(block[at:]))]
            case field if field != "same":
                block[at] = replace(block[at], **{field: getattr(other, field)})
        drawn += block + draw(st.lists(steps(WRITES | VIEWS | RANDOM), max_size=1))
    return replace(recipe, steps=tuple(drawn))


def _skipping(step, distance):
    """The step that reads the same values after another was inserted this far before it."""
    first, second = (back + (back >= distance) for back in (step.first, step.second))
    return replace(step, first=first, second=second)


def _tour():
    """A few recipes that have every step and every option between them."""
    names = list(STEPS)
    for index, dims in enumerate(DIMS):
        # Each begins by writing the parameter, and then goes on from `x`.
        chain = [Step(name, int(not at), at % 5) for at, name in enumerate(names[index::5])]
        taps = tuple(range(1, len(chain), 3))
        dtype = DTYPES[max(0, index - 2)]
        yield Recipe((Step("halve_", 4), *chain), taps, dims, dtype, TIES[index % 3])


TOUR = tuple(_tour())


def on_tour(**other_arguments):
    """Have a property also run on `TOUR`, so that the quick profile meets every step."""

    def decorate(test):
        for recipe in TOUR:
            test = example(recipe=recipe, **other_arguments)(test)
        return test

    return decorate


def decomposed(program, recipe):
    """The program's decomposition. torch has none for a write to tied state: that is rejected."""
    try:
        return program.run_decompositions()
    except AssertionError:
        if recipe.tie == "none":
            raise
        reject()


def observe(function, inputs, seed=0):
    """What a call can be seen to do: its results, its inputs and the next random number."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        return function(*inputs), inputs, torch.rand(())


def assert_close(actual, expected, recipe):
    """Two nested results are the same, up to the recipe's rounding."""
    assert pytree.tree_structure(actual) == pytree.tree_structure(expected)
    for got, wanted in zip(pytree.tree_leaves(actual), pytree.tree_leaves(expected), strict=True):
        largest = max(1, wanted.float().abs().max().item())
        assert_same(got, wanted, rtol=0, atol=recipe.tolerance * largest)


def assert_same_calls(function, reference, recipe, sizes=((2, 4), (3, 5), (5, 2))):
    """Both do the same in a call at each `(batch, height)`. A later call shows mutated state."""
    for seed, size in enumerate(sizes):
        actual, expected = (
            observe(each, recipe.inputs(*size, seed=seed), seed) for each in (function, reference)
        )
        assert_close(actual[:2], expected[:2], recipe)
        assert actual[2] == expected[2], "they drew a different amount of random numbers"
