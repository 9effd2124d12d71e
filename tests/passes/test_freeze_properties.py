"""Generated programs with views, mutation, random ops and repeats, against eager PyTorch."""

import copy

import torch
from hypothesis import Phase, given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

import exportkit as ek
from tests.passes.freezing import checked, with_statistics
from tests.support.properties import examples

PASSES = (ek.prune, ek.eliminate_common_subexpressions, ek.fold_constants, ek.fold_batch_norm)

# Each takes the model and two earlier values, all of one shape, and gives another.
SQUARE_STEPS = {
    "sin": lambda m, a, b: a.sin(),
    "add": lambda m, a, b: a + b,
    "times one": lambda m, a, b: a * 1,
    "clone": lambda m, a, b: a.clone(),
    "dropout": lambda m, a, b: functional.dropout(a, training=False),
    "float": lambda m, a, b: a.float(),
    "transpose": lambda m, a, b: a.t(),
    "transpose twice": lambda m, a, b: a.t().permute(1, 0),
    "reshape": lambda m, a, b: a.reshape(-1).view(3, 3),
    "slice": lambda m, a, b: a[0:3],
    "gaps": lambda m, a, b: torch.cat([a, b], 1)[:, ::2],
    "broadcast": lambda m, a, b: a[0].expand(3, 3) + b,
    "ones": lambda m, a, b: torch.ones(3, 3),
    "literal": lambda m, a, b: torch.tensor([[1.0, 2, 3]] * 3),
    "random": lambda m, a, b: torch.rand(3, 3),
    "add_": lambda m, a, b: a.add_(b.cos()),
    "halve_": lambda m, a, b: a.mul_(0.5),
    "row_": lambda m, a, b: (a[1].fill_(2), a)[1],
    "linear": lambda m, a, b: functional.linear(a, b),
    "norm": lambda m, a, b: m.norm(m.linear(a)),
    "scale": lambda m, a, b: m.linear(a) * b[0],
    "cond": lambda m, a, b: torch.cond(
        b.sum() > 0.1234, lambda v: v * m.other.exp(), lambda v: v + m.other.t(), (a.cos(),)
    ),
}
IMAGE_STEPS = {
    "conv": lambda m, a, b: m.conv(a),
    "conv norm": lambda m, a, b: m.norm(m.conv(a)),
    "point": lambda m, a, b: m.point(a) * 2 - m.shift,
    "relu": lambda m, a, b: a.relu(),
    "relu_": lambda m, a, b: a.relu_(),
    "add": lambda m, a, b: a + b,
    "add_": lambda m, a, b: a.add_(b.cos()),
    "pool": lambda m, a, b: functional.max_pool2d(a, 3, 1, 1),
    "relu pool": lambda m, a, b: functional.max_pool2d(a.relu_(), 3, 1, 1),
    "gate": lambda m, a, b: a * functional.adaptive_avg_pool2d(b, 1),
    "view": lambda m, a, b: a.contiguous().view(-1).view(a.shape),
    "transpose": lambda m, a, b: a.transpose(2, 3),
    "row_": lambda m, a, b: (a[:, 1].fill_(2), a)[1],
    "random": lambda m, a, b: a + torch.rand_like(b),
}


class Generated(nn.Module):
    def __init__(self, steps, returned):
        super().__init__()
        self.steps, self.returned = steps, returned

    def __repr__(self):
        return f"{type(self).__name__}({self.steps}, {self.returned})"

    def forward(self, x):
        values = self.first_values(x)
        for name, first, second in self.steps:
            # Counting from the end favours chains, and a repeated step often repeats an expression.
            a, b = (values[-1 - index % len(values)] for index in (first, second))
            values.append(self.STEPS[name](self, a, b))
        return [values[-1 - index % len(values)] for index in self.returned]


class Squares(Generated):
    STEPS = SQUARE_STEPS

    def __init__(self, *plan):
        super().__init__(*plan)
        self.linear, self.norm = nn.Linear(3, 3), nn.BatchNorm1d(3)
        self.other = nn.Parameter(torch.randn(3, 3))
        self.first, self.second = (nn.Buffer(torch.randn(3, 3)) for _ in range(2))

    def first_values(self, x):
        return [self.first, x, self.second]


class Images(Generated):
    STEPS = IMAGE_STEPS

    def __init__(self, *plan):
        super().__init__(*plan)
        self.conv, self.point = nn.Conv2d(3, 3, 3, padding=1), nn.Conv2d(3, 3, 1, bias=False)
        self.norm, self.shift = nn.BatchNorm2d(3), nn.Buffer(torch.randn(3, 1, 1))

    def first_values(self, x):
        return [x, self.conv(x)]


@st.composite
def models(draw, kind):
    index = st.integers(0, 4)
    steps = []
    for _ in range(draw(st.integers(3, 9))):
        name, first, second = draw(st.tuples(st.sampled_from(list(kind.STEPS)), index, index))
        steps.append((name, first, second))
        if draw(st.integers(0, 3)) == 0:
            steps.append((name, first + 1, second + 1))
    torch.manual_seed(0)
    return with_statistics(kind(steps, [0, *draw(st.lists(index, max_size=3))]))


def check(passes, model, inputs, functional_graph, dynamic_shapes=None):
    program = torch.export.export(
        copy.deepcopy(model), (inputs[0].clone(),), dynamic_shapes=dynamic_shapes
    )
    if functional_graph:
        program = program.run_decompositions()
    for apply in passes:
        # Functionalizing changes strides and aliasing, so that program is its own reference.
        reference = copy.deepcopy(program.module() if functional_graph else model)
        checked(apply, program, reference, [(x,) for x in inputs], sound=apply is passes[-1])


@examples(4, phases=[Phase.generate])
@given(models(Squares), st.booleans())
def test_each_pass_acts_as_eager(model, functional_graph):
    check([*PASSES, ek.freeze], model, [torch.randn(3, 3)], functional_graph)


@examples(3, phases=[Phase.generate])
@given(models(Images), st.booleans(), st.booleans())
def test_channels_last_acts_as_eager(model, functional_graph, dynamic):
    inputs = [torch.randn(batch, 3, 4, 4) for batch in ((2, 1) if dynamic else (2,))]
    shapes = [{0: torch.export.Dim.DYNAMIC}] if dynamic else None
    check([lambda p: ek.freeze(p, channels_last=True)], model, inputs, functional_graph, shapes)
