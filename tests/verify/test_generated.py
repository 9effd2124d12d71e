"""`verify` on generated models, with eager PyTorch as the oracle."""

from contextlib import nullcontext
from dataclasses import replace

import torch
import torch.nn.functional as F
from hypothesis import assume, example, given
from hypothesis import strategies as st
from torch.overrides import TorchFunctionMode

import exportkit as ek
from tests.support.generated import TOUR, Recipe, Step, decomposed, observe, recipes, steps
from tests.support.properties import examples
from tests.support.steps import LAYERS, RANDOM, STEPS, WRITES

# One step in four draws random numbers, and one in six writes.
NAMES = (*STEPS, *[*RANDOM] * 6, *WRITES)


def without_compiling():
    """Eager control flow compiles itself for each model and size, which is slow."""
    return torch.compiler.set_stance("force_eager")


def state_of(model):
    return [tensor.detach().clone() for tensor in (*model.parameters(), *model.buffers())]


def verify(model, program, **tolerances):
    before, generator = state_of(model), torch.get_rng_state()
    with without_compiling():
        result = ek.verify(model, program, max_seconds=None, **tolerances)
    assert all(map(torch.equal, state_of(model), before))
    assert torch.equal(torch.get_rng_state(), generator)
    return result


@examples(6)
@given(recipes(NAMES, size=(2, 4)), st.booleans())
@example(TOUR[0], False)
@example(Recipe((Step("random"), Step("dropout", 1), Step("add_", 5, 0))), True)
def test_a_model_agrees_with_its_own_export(recipe, decompose):
    model = recipe.model()
    program, tolerances = recipe.export(model=model), {}
    if decompose:
        program = decomposed(program, recipe)
        tolerances = {"rtol": recipe.tolerance, "atol": 4 * recipe.tolerance}
    result = verify(model, program, **tolerances)
    assert result.ok and not result.cut_short, str(result)


class WithoutChance(TorchFunctionMode):
    """Puts its mean in the place of every random number."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is F.dropout and not kwargs["training"]:
            return args[0]
        result = func(*args, **(kwargs or {}))
        if func is F.dropout:
            return args[0].clone()
        return result.fill_(0.5) if func in (torch.rand, torch.rand_like) else result


def effects(model, recipe, mode):
    """The results of a call on the example, and then its inputs and the model's state."""
    inputs = recipe.inputs()
    with without_compiling(), mode():
        results = observe(model, inputs)[0]
    return [*results, *inputs, model.weight, model.total, model.other]


def differ(first, second, recipe, mode=nullcontext):
    """Whether the models that these functions make are further apart than rounding."""
    for got, wanted in zip(
        *(effects(make(), recipe, mode) for make in (first, second)), strict=True
    ):
        margin = 3 * max(recipe.tolerance, 1e-3) * max(1, wanted.float().abs().max())
        if got.shape != wanted.shape or (got.float() - wanted.float()).abs().max() > margin:
            return True
    return False


def scaled(recipe, factor):
    """The model with other weights in its layers. `verify` hands over the state that is written."""
    model = recipe.model()
    for parameter in model.steps.parameters():
        parameter.mul_(factor)
    return model


@st.composite
def changes(draw):
    """Two recipes, and a factor for the weights of the second."""
    recipe = draw(recipes(NAMES, size=(1, 4)))
    kind = draw(st.sampled_from(["weights", "step", "write"]))
    if kind == "weights":
        layer = Step(draw(st.sampled_from(list(LAYERS))))
        recipe = replace(recipe, steps=(layer, *recipe.steps))
        return recipe, recipe, draw(st.sampled_from([1.1, 2, -1]))
    if kind == "step":
        at = draw(st.integers(0, len(recipe.steps) - 1))
        changed = (*recipe.steps[:at], draw(steps(NAMES)), *recipe.steps[at + 1 :])
        return recipe, replace(recipe, steps=changed), 1
    # Both return what they did before. One of the two writes an input, a buffer or the parameter.
    target = len(recipe.steps) + draw(st.integers(0, 4))
    pair = [
        replace(recipe, steps=(*recipe.steps, Step(name, target), Step("clone", 1)))
        for name in draw(st.permutations(["halve_", "times one"]))
    ]
    return *pair, 1


DROPPING = Recipe((Step("linear"), Step("dropout")), dims="batch")
WRITING = [Recipe((Step(name, 3), Step("noise", 1))) for name in ("halve_", "times one")]


@examples(10)
@given(changes())
@example((DROPPING, DROPPING, 1.1))
@example((*WRITING, 1))
def test_a_changed_model_is_a_mismatch_whenever_eager_shows_one(change):
    recipe, other, factor = change
    models = recipe.model, lambda: scaled(other, factor)
    # Models that only draw in another order differ under one seed, and are the same model.
    assume(differ(*models, recipe) and differ(*models, recipe, WithoutChance))
    result = verify(recipe.model(), other.export(model=scaled(other, factor)))
    assert not result.ok
