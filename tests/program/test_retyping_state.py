"""`set_state_(..., retype=True)` gives a program that works like eager, or changes nothing."""

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch import nn
from torch.export import Dim

import exportkit as ek
from tests.support.programs import assert_same, assert_sound, module_of, reloaded
from tests.support.properties import examples

USES = {
    "product": lambda x, w: x @ w,
    "cast product": lambda x, w: x @ w.to(x.dtype),
    "sum": lambda x, w: x + w.sum(0),
    "softmax": lambda x, w: x.sum() * w.softmax(0),
    "rows": lambda x, w: x + w[: x.shape[0]],
}
DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.int8, torch.int64]


def described(program):
    types = [str(node.meta.get("val")) for node in program.graph.nodes]
    return str(program), types, [id(value) for value in program.state_dict.values()]


@examples(2)
@given(
    st.sampled_from(list(USES)),
    st.sampled_from(DTYPES),
    st.tuples(st.integers(2, 6), st.sampled_from([1, 4, 5])),
    st.booleans(),
)
@example("product", torch.int8, (4, 4), False)
@example("cast product", torch.int8, (4, 5), True)
@example("rows", torch.float32, (3, 4), False)
@example("rows", torch.float64, (6, 4), True)
def test_it_is_refused_exactly_when_eager_fails(use, dtype, shape, loaded):
    model = module_of(lambda self, x: USES[use](x, self.w), w=nn.Parameter(torch.randn(4, 4)))
    shapes = [{0: Dim("rows", min=2, max=4)}]
    program = torch.export.export(model, (torch.randn(2, 4),), dynamic_shapes=shapes)
    program = reloaded(program) if loaded else program
    weight, before = (torch.randn(shape) * 9).to(dtype), described(program)
    calls = [torch.randn(rows, 4) for rows in (2, 3, 4)]
    try:
        expected = [USES[use](x, weight) for x in calls]
    except RuntimeError:
        with pytest.raises(ek.GraphError, match="'w' cannot become"):
            ek.set_state_(program, "w", weight, retype=True)
        assert described(program) == before
    else:
        ek.set_state_(program, "w", weight, retype=True)
        assert_sound(program)
        assert_same([program.module()(x) for x in calls], expected)


def test_tied_names_and_bodies_follow():
    def forward(self, x):
        return torch.cond(x.sum() > 0, lambda v: v * self.a, lambda v: v + self.a, (x,)), self.b * 2

    weight = nn.Parameter(torch.ones(3))
    model = module_of(forward, a=weight, b=weight)
    source = torch.export.export(model, (torch.ones(3),))
    program, before = ek.copy_program(source), described(source)
    ek.set_state_(program, "a", torch.full((2, 3), 2.0, dtype=torch.float64), retype=True)
    assert_sound(program)
    assert program.state_dict["a"] is program.state_dict["b"]
    assert program.state_dict["a"].requires_grad
    outputs = ek.InputContract.from_program(program).outputs.values()
    assert [(each.dtype, each.shape) for each in outputs] == [(torch.float64, (2, 3))] * 2
    assert described(source) == before


@pytest.mark.parametrize("decompose", [False, True])
def test_an_update_must_fit_its_buffer(decompose):
    model = module_of(lambda self, x: self.total.add_(x) * 2, total=nn.Buffer(torch.zeros(3)))
    program = torch.export.export(model, (torch.ones(3),))
    program = program.run_decompositions() if decompose else program
    with pytest.raises(ek.GraphError, match="'total' cannot become f32"):
        ek.set_state_(program, "total", torch.zeros(1), retype=True)
    with pytest.raises(ek.GraphError, match="'total' cannot become i64"):
        ek.set_state_(program, "total", torch.zeros(3, dtype=torch.int64), retype=True)
    ek.set_state_(program, "total", torch.zeros(2, 3), retype=True)
    assert_sound(program)


def test_rows_that_the_graph_would_never_read():
    model = module_of(lambda self, x: sum(self.w.unbind(), x), w=nn.Buffer(torch.ones(3)))
    program = torch.export.export(model, (torch.ones(2),))
    with pytest.raises(ek.GraphError, match="would have 5 results in place of 3"):
        ek.set_state_(program, "w", torch.ones(5), retype=True)


def test_the_option_is_named_and_keeps_the_device():
    program = torch.export.export(nn.Linear(2, 2), (torch.ones(2),))
    with pytest.raises(ek.GraphError, match="pass retype=True"):
        ek.set_state_(program, "bias", torch.ones(1))
    with pytest.raises(ek.GraphError, match="on meta"):
        ek.set_state_(program, "bias", torch.ones(2, device="meta"), retype=True)
