"""The effects analysis, against what eager PyTorch does with the same graph."""

import itertools
import operator

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.export import export
from torch.fx import Graph, GraphModule, Interpreter

from exportkit._graph.effects.memory import Memory, effects_of, is_written_via_views
from exportkit._graph.walk import placeholders
from tests.support.programs import module_of
from tests.support.properties import examples

aten = torch.ops.aten
F = nn.functional


def storage(tensor):
    return tensor.untyped_storage()._cdata


class Observer(Interpreter):
    """Runs a graph, and records what each of its own nodes really did."""

    def __init__(self, module, *inputs):
        super().__init__(module, garbage_collect_values=False)
        self.tensors, self.written, self.random = {}, set(), set()
        with torch.no_grad():
            self.run(*inputs)

    def run_node(self, node):
        before = {other: tensor.clone() for other, tensor in self.tensors.items()}
        seed = torch.get_rng_state()
        result = super().run_node(node)
        self.written |= {n for n, old in before.items() if not torch.equal(old, self.tensors[n])}
        if not torch.equal(seed, torch.get_rng_state()):
            self.random.add(node)
        if isinstance(result, torch.Tensor):
            self.tensors[node] = result
        return result

    def shares(self, first, second):
        return storage(self.tensors[first]) == storage(self.tensors[second])


# Each takes two 2 x 2 tensors, and gives one. Those in EXACT do all that they may do.
EXACT = [
    lambda call, a, b: call(aten.add.Tensor, a, b),
    lambda call, a, b: call(aten.clone.default, a),
    lambda call, a, b: call(aten.t.default, a),
    lambda call, a, b: call(aten.detach.default, a),
    lambda call, a, b: call(aten.expand_as.default, a, b),
    lambda call, a, b: call(aten.add_.Scalar, a, 1),
    lambda call, a, b: call(aten.rand_like.default, a),
    lambda call, a, b: call(aten.dropout.default, a, 0.5, False),
    lambda call, a, b: call(aten.type_as.default, a, b),
    lambda call, a, b: call(operator.getitem, call(aten.split.Tensor, a, 2), 0),
]
CAUTIOUS = [
    lambda call, a, b: call(aten.contiguous.default, a),
    lambda call, a, b: call(aten.dropout.default, a, 0.5, True),
    lambda call, a, b: call(aten.einsum.default, "ij->ji", [a]),
    lambda call, a, b: call(operator.getitem, call(aten.broadcast_tensors.default, [a, b]), 1),
    lambda call, a, b: call(torch.Tensor.neg_, a),
]


def recipes(steps):
    """Lists of (step, first operand, second operand). A step may itself be a recipe: a body."""
    picks = st.integers(0, 5)

    def lists_of(step):
        return st.lists(st.tuples(step, picks, picks), min_size=1, max_size=5)

    return st.recursive(
        lists_of(st.sampled_from(steps)),
        lambda body: lists_of(st.sampled_from(steps) | body),
        max_leaves=3,
    )


def build(recipe):
    graph, bodies = Graph(), {}
    values = [graph.placeholder("a"), graph.placeholder("b")]

    def call(function, *args):
        return graph.call_function(function, args)

    for step, *picks in recipe:
        a, b = (values[-1 - pick % len(values)] for pick in picks)
        if callable(step):
            values.append(step(call, a, b))
            continue
        body = graph.create_node("get_attr", f"body_{len(bodies)}")
        bodies[body.target] = build(step)
        results = call(torch.ops.higher_order.wrap_with_set_grad_enabled, False, body, a, b)
        values += [call(operator.getitem, results, index) for index in range(2)]
    graph.output(tuple(values[-2:]))
    return GraphModule(bodies, graph)


def check(recipe, holds):
    """`holds(observed, predicted)` for every fact about the graph."""
    module = build(recipe)
    seen = Observer(module, torch.rand(2, 2) + 1, torch.rand(2, 2) + 1)
    memory = Memory(module.graph)
    for first, second in itertools.combinations(seen.tensors, 2):
        assert holds(seen.shares(first, second), memory.may_share(first, second))
    for node in placeholders(module.graph):
        assert holds(node in seen.written, memory.is_written(node))
        assert (node in seen.written) <= is_written_via_views(node) <= memory.is_written(node)
    assert all(map(memory.is_written, seen.written))
    for node in module.graph.nodes:
        assert holds(node in seen.random, memory.effects[node].random)
        assert effects_of(node) == memory.effects[node]


@examples(40)
@given(recipes(EXACT + CAUTIOUS))
def test_nothing_that_eager_does_is_missed(recipe):
    check(recipe, operator.le)


@examples(40)
@given(recipes(EXACT))
def test_nothing_is_made_up_about_plain_ops(recipe):
    check(recipe, operator.eq)


def in_a_branch(self, x, m, v):
    return torch.cond(x.sum() > 0, lambda: x * m, lambda: x * v)


def after_a_loop(self, x, m, v):
    _, result = torch.while_loop(lambda m, y: y.sum() < 99, lambda m, y: (m + 1, y * 2), (m, x))
    return result + v


def through_a_wrapper(self, x, m, v):
    with torch.no_grad():
        head, fresh = m[:1], v * 2
    return head.add_(1) + fresh.add_(1)


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x, m, v: F.batch_norm(x, m, v, training=True),
        lambda self, x, m, v: F.batch_norm(x, m, v, training=False),
        lambda self, x, m, v: F.instance_norm(x.T[None], m, v),
        lambda self, x, m, v: F.dropout(x, 0.5, training=False, inplace=True),
        lambda self, x, m, v: F.dropout(x, 0.5),
        lambda self, x, m, v: F.scaled_dot_product_attention(x, x, x),
        lambda self, x, m, v: m.to(torch.float32).add_(v.to(torch.float64).add_(1)),
        lambda self, x, m, v: torch.add(m, 1, out=v),
        lambda self, x, m, v: torch._foreach_add_([m, v], 1),
        in_a_branch,
        after_a_loop,
        through_a_wrapper,
    ],
)
def test_exported_graphs_write_and_draw_as_predicted(forward):
    inputs = (torch.rand(4, 2) + 1, torch.rand(2), torch.rand(2))
    module = export(module_of(forward), inputs).graph_module
    seen, memory = Observer(module, *inputs), Memory(module.graph)
    for node in placeholders(module.graph):
        assert is_written_via_views(node) == memory.is_written(node) == (node in seen.written)
    assert {node for node, effects in memory.effects.items() if effects.random} == seen.random


def test_a_loop_that_never_runs_returns_what_it_carries():
    def forward(self, x, w):
        (y,) = torch.while_loop(lambda y: y.sum() < 0, lambda y: (y * w,), (x,))
        return y.add_(1)

    graph = export(module_of(forward), (torch.ones(2), torch.ones(2))).graph
    assert [Memory(graph).is_written(node) for node in placeholders(graph)] == [True, False]
    assert [is_written_via_views(node) for node in placeholders(graph)] == [True, False]


def test_checks_and_prints_are_not_pure():
    def forward(self, x):
        torch._check(x.count_nonzero().item() != 1)
        aten._print("")
        return x + 1

    program = export(module_of(forward), (torch.ones(2),))
    for graph in (program.graph, program.run_decompositions().graph):
        impure = [effects for effects in map(effects_of, graph.nodes) if not effects.pure]
        assert {(e.asserts, e.effectful) for e in impure} == {(True, False), (False, True)}
