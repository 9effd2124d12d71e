import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import fx

import exportkit as ek
from tests.support.programs import assert_same, assert_sound

X = torch.tensor([1.0, -2.0])


def after(node, function, *args):
    with node.graph.inserting_after(node):
        return node.graph.call_function(function, args)


def test_users_are_redirected_and_the_old_node_is_erased():
    module = fx.symbolic_trace(lambda x: {"a": torch.cat([y := x.neg(), torch.add(x, other=y)])})
    x, neg, *_ = module.graph.nodes
    ek.replace_node_(neg, after(neg, torch.sin, x))
    module.recompile()
    assert neg not in list(module.graph.nodes)
    assert_same(module(X), {"a": torch.cat([X.sin(), X + X.sin()])})


@given(st.integers(0, 3), st.lists(st.sampled_from([torch.relu, torch.sin]), min_size=1))
def test_a_new_node_that_is_computed_from_the_old_one(position, wrappers):
    steps = [lambda x: x, torch.neg, torch.exp, torch.cos]
    module = fx.symbolic_trace(lambda x: torch.cos(torch.exp(torch.neg(x))))
    new = old = list(module.graph.nodes)[position]
    for wrapper in wrappers:
        new = after(new, wrapper, new)
    ek.replace_node_(old, new)
    module.graph.lint()
    module.recompile()
    expected = X
    for step in (*steps[: position + 1], *wrappers, *steps[position + 1 :]):
        expected = step(expected)
    assert_same(module(X), expected)


def test_the_output_of_a_program():
    program = torch.export.export(torch.nn.Tanh(), (X,))
    _, tanh, _ = program.graph.nodes
    ek.replace_node_(tanh, after(tanh, torch.ops.aten.relu.default, tanh))
    ek.sync_signature_(program)
    assert_sound(program)
    assert_same(program.module()(X), X.tanh().relu())


def test_refusals_and_a_node_for_itself_change_nothing():
    module = fx.symbolic_trace(lambda x: x.neg().exp() + x.sin())
    x, neg, _, sin, _, output = module.graph.nodes
    erased = after(x, torch.abs, x)
    module.graph.erase_node(erased)
    before = str(module.graph)
    ek.replace_node_(neg, neg)
    for new, message in [
        (sin, "'sin' comes after 'exp', which would use it"),
        (output, "output node"),
        (erased, "erased"),
        (fx.Graph().placeholder("y"), "different graphs"),
    ]:
        with pytest.raises(ek.GraphError, match=message):
            ek.replace_node_(neg, new)
    with pytest.raises(TypeError, match="got an int"):
        ek.replace_node_(neg, 1)
    assert str(module.graph) == before
