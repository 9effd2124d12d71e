import operator

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch._export import utils
from torch.fx import Graph, GraphModule, symbolic_trace

from exportkit import compat
from tests.compat.support import both, outcome

STEPS = st.lists(
    st.tuples(st.integers(0, 9), st.integers(0, 9), st.booleans()), min_size=1, max_size=8
)


def module_and_cuts(steps):
    """Each step subtracts two earlier values, and may start a part."""
    graph, cuts = Graph(), set()
    values = [graph.placeholder("x"), graph.placeholder("y")]
    for left, right, cut in steps:
        operands = values[left % len(values)], values[right % len(values)]
        values.append(graph.call_function(operator.sub, operands))
        cuts |= {values[-1].name} if cut else set()
    graph.output([value for value in values[2:] if not value.users])
    return GraphModule({}, graph), lambda node: node.name in cuts


def computed(module):
    return [node.name for node in module.graph.nodes if node.target is operator.sub]


@given(STEPS)
def test_splitting_gives_torchs_parts_and_inlining_undoes_it(steps):
    module, is_cut = module_and_cuts(steps)
    ours, theirs = (helpers.sequential_split(module, is_cut) for helpers in (compat, utils))
    parts = [{name: computed(part) for name, part in m.named_children()} for m in (ours, theirs)]
    assert parts[0] == parts[1]
    assert ours(3, 7) == theirs(3, 7) == module(3, 7)
    for split in (ours, theirs):
        for node in split.graph.find_nodes(op="call_module"):
            assert compat.node_inline_(node) is split
        assert (computed(split), list(split.children())) == (computed(module), [])
        assert split(3, 7) == module(3, 7)


@both
def test_only_a_call_of_a_module_is_inlined(helpers):
    _, neg, _ = symbolic_trace(lambda x: -x).graph.nodes
    assert outcome(helpers.node_inline_, neg) is AssertionError


@both
@pytest.mark.parametrize("place", ["neg", "output"], ids=["in order", "moved afterwards"])
def test_replacing_a_node(helpers, place):
    module = symbolic_trace(lambda x: -x + 1)
    x, neg, add, output = module.graph.nodes
    with module.graph.inserting_before(neg if place == "neg" else output):
        new = module.graph.call_function(abs, (x,))
    assert helpers.node_replace_(neg, new) is None
    add.prepend(new)
    assert list(module.graph.nodes) == [x, new, add, output]
    module.recompile()
    assert module(2) == 3


def test_replacing_a_node_with_one_that_uses_it():
    module = symbolic_trace(lambda x: -x + 1)
    _, neg, _, _ = module.graph.nodes
    with module.graph.inserting_after(neg):
        compat.node_replace_(neg, module.graph.call_function(torch.relu, (neg,)))
    module.recompile()
    assert module(torch.tensor([-2, 2])).tolist() == [3, 1]


@given(STEPS)
def test_going_through_nodes(steps):
    module, is_cut = module_and_cuts(steps)
    nodes = module.graph.nodes
    cuts = [node for node in nodes if is_cut(node)]
    assert compat.nodes_filter(nodes, is_cut) == cuts
    assert compat.nodes_count(nodes, is_cut) == len(cuts)
    assert compat.nodes_first(nodes, is_cut) is (cuts[0] if cuts else None)
    assert (compat.nodes_first(nodes).name, compat.nodes_first([])) == ("x", None)
    seen = []
    assert compat.nodes_map(nodes, seen.append) is nodes
    assert seen == list(nodes)
