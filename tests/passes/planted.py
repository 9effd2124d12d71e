"""Models in which a generated block is repeated, with small changes and effects in between."""

from dataclasses import dataclass, replace

import torch
from hypothesis import strategies as st

from exportkit._graph.walk import all_nodes

SIZE = 3
INVOKE = torch.ops.higher_order.invoke_subgraph


def _without_grad(a, b, w, c):
    with torch.no_grad():
        product = a * b
    return product + 1  # torch cannot load a block whose results are all unused.


def _in_autocast(a, b, w, c):
    with torch.autocast("cpu", torch.bfloat16):
        product = a @ w
    return product.float()


# Each takes two earlier values, a weight and a constant, and gives a value of the same shape.
PURE = {
    "sin": lambda a, b, w, c: a.sin(),
    "sub": lambda a, b, w, c: a - b,
    "scale": lambda a, b, w, c: a * c,
    "linear": lambda a, b, w, c: (a @ w.t()).tanh(),
    "sorted": lambda a, b, w, c: a.sort(-1).values,
    "halves": lambda a, b, w, c: torch.cat(a.split([1, SIZE - 1], -1)[::-1], -1),
    "sized": lambda a, b, w, c: a + torch.arange(a.shape[0])[:, None],
}
ALIASING = {
    "view": lambda a, b, w, c: a.view(-1).view(a.shape),
    "cast": lambda a, b, w, c: a.float(),
    "idle": lambda a, b, w, c: torch.dropout(a, 0.5, False),
}
EFFECTS = {
    "scale_": lambda a, b, w, c: a.mul_(c),
    "column_": lambda a, b, w, c: (a[:, 0].add_(1), a)[1],
    "noise": lambda a, b, w, c: a + torch.rand_like(a),
    "no_grad": _without_grad,
    "autocast": _in_autocast,
}
OPS = PURE | ALIASING | EFFECTS


def observed(function, *, aliased=False):
    """All that a call can be seen to do: its results, its inputs and the generator afterwards."""
    torch.manual_seed(1)
    x, y = torch.randn(2, 4, SIZE).unbind()
    inputs = (x.clone(), y.clone())
    inputs = (inputs[0], inputs[0]) if aliased else inputs
    return [*function(*inputs)], inputs, torch.rand(1)


def count_ops(module):
    return sum(node.op == "call_function" for node in all_nodes(module))


def calls_in(program):
    return program.graph.find_nodes(op="call_function", target=INVOKE)


def body_of(call):
    return getattr(call.graph.owning_module, call.args[0].target)


def ops_of(module):
    """The short name of each op in the module's own graph."""
    calls = (node for node in module.graph.nodes if node.op == "call_function")
    return [node.target.__name__.partition(".")[0] for node in calls]


@dataclass(frozen=True)
class Step:
    op: str
    first: int  # How far back its operands lie.
    second: int
    constant: float


class Planted(torch.nn.Module):
    """Runs the steps, and returns the last value and the tapped ones."""

    def __init__(self, steps, taps):
        super().__init__()
        self.steps, self.taps = steps, taps
        generator = torch.Generator().manual_seed(0)
        weights = [torch.randn(SIZE, SIZE, generator=generator) for _ in steps]
        self.weights = torch.nn.ParameterList(torch.nn.Parameter(w, False) for w in weights)

    def forward(self, x, y):
        return self.run(x, y, self.weights)

    def run(self, x, y, weights):
        values = [x, y]
        for step, weight in zip(self.steps, weights, strict=True):
            a, b = (values[-1 - back % len(values)] for back in (step.first, step.second))
            values.append(OPS[step.op](a, b, weight, step.constant))
        return [values[-1], *(values[tap % len(values)] for tap in self.taps)]

    def __repr__(self):
        return f"Planted({self.steps}, {self.taps})"


def steps(ops):
    constants = st.sampled_from([0.5, 2, 2.0, -1.5])
    return st.builds(Step, ops, st.sampled_from([0, 0, 0, 1, 2, 5]), st.integers(0, 4), constants)


@st.composite
def planted(draw):
    any_step = steps(st.sampled_from([*PURE, *OPS]))
    block = draw(st.lists(any_step, min_size=4, max_size=8))
    between = st.lists(steps(st.sampled_from([*EFFECTS, *ALIASING, "sub"])), max_size=1)
    sequence = []
    for _ in range(draw(st.integers(2, 4))):
        copy = list(block)
        at, other = draw(st.integers(0, len(block) - 1)), draw(any_step)
        match draw(st.sampled_from(["same", "same", "op", "first", "second", "constant", "extra"])):
            case "extra":
                # The steps after it still read what they read before.
                later = [_skipping(step, index) for index, step in enumerate(copy[at:])]
                copy[at:] = [other, *later]
            case field if field != "same":
                copy[at] = replace(copy[at], **{field: getattr(other, field)})
        sequence += copy + draw(between)
    return Planted(sequence, draw(st.lists(st.integers(0, 40), max_size=3)))


def _skipping(step, distance):
    first, second = (back + (back >= distance) for back in (step.first, step.second))
    return replace(step, first=first, second=second)
