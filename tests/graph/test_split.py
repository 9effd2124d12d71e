import copy
import operator
import pickle

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch import fx, nn

import exportkit as ek
from tests.graph.test_inline import X, calls, snapshot, traced
from tests.support import models
from tests.support.generated import Recipe, Step, assert_same_calls, on_tour, recipes
from tests.support.programs import assert_same, assert_sound, module_of
from tests.support.properties import examples
from tests.support.sources import FORMS, program_of
from tests.support.types import type_text

STEPS = {
    "add": lambda graph, a, b: graph.call_function(operator.add, (a, b)),
    "keyword": lambda graph, a, b: graph.call_function(torch.sub, (a,), {"other": b}),
    "method": lambda graph, a, b: graph.call_method("sin", (a,)),
    "in place": lambda graph, a, b: graph.call_method("mul_", (a, 0.5)),
    "list": lambda graph, a, b: graph.call_method(
        "sum", (graph.call_function(torch.stack, ([a, b],)), 0)
    ),
    "tuple": lambda graph, a, b: graph.call_function(
        operator.getitem, (graph.call_function(torch.sort, (a,)), 0)
    ),
    "module": lambda graph, a, b: graph.call_module("layers.0", (a,)),
    "stateless module": lambda graph, a, b: graph.call_module("relu", (a,)),
    "weight": lambda graph, a, b: graph.call_function(torch.mul, (a, graph.get_attr("weight"))),
    "buffer": lambda graph, a, b: graph.call_method("add_", (graph.get_attr("total"), a)),
}


@st.composite
def modules(draw):
    graph = fx.Graph()
    values = [graph.placeholder("x"), graph.placeholder("input")]
    for step in draw(st.lists(st.sampled_from(list(STEPS)), max_size=10)):
        a, b = (values[draw(st.integers(0, len(values) - 1))] for _ in range(2))
        values.append(STEPS[step](graph, a, b))
    some = st.integers(0, len(values) - 1).map(values.__getitem__)
    graph.output({"last": values[-1], "some": draw(st.lists(some | st.none(), max_size=3))})
    for index, node in enumerate(graph.nodes):
        node.meta = {"val": index, "custom": {"index": index}}
    root = module_of(
        None,
        layers=nn.Sequential(nn.Linear(2, 2)),
        relu=nn.ReLU(),
        weight=nn.Parameter(torch.randn(2)),
        total=nn.Buffer(torch.zeros(2, 2)),
    )
    return fx.GraphModule(root, graph)


def some_nodes(module):
    names = [node.name for node in module.graph.nodes]
    return st.sets(st.sampled_from(names)).map(lambda chosen: lambda node: node.name in chosen)


@torch.no_grad()
def run(module):
    """The results, and what became of the arguments and the state, which is then put back."""
    state, args = copy.deepcopy(module.state_dict()), (X.clone(), -X)
    outcome = copy.deepcopy((module(*args), args, dict(module.state_dict())))
    module.load_state_dict(state)
    return outcome


def described(nodes):
    return [(node.format_node(), node.meta) for node in nodes]


def typed(nodes):
    return [(n.format_node(), type_text(n.meta.get("val")), n.meta.keys()) for n in nodes]


def computing(module):
    return [node for node in module.graph.nodes if node.op != "get_attr"]


@examples(40)
@given(modules(), st.data())
def test_split_and_inline_are_a_round_trip(module, data):
    is_boundary = data.draw(some_nodes(module))
    before, expected = snapshot(module), run(module)
    split = ek.split_sequential(module, is_boundary)
    assert_same(run(split), expected)

    wanted, index = {}, 0
    for node in module.graph.nodes:
        index += is_boundary(node)
        if node.op.startswith("call_"):
            wanted.setdefault(f"submod_{index}", []).append((node.name, node.meta))
    parts = {name: split.get_submodule(name).graph.nodes for name in calls(split)}
    assert list(parts) == list(wanted)
    for name, nodes in parts.items():
        assert [(n.name, n.meta) for n in nodes if n.op.startswith("call_")] == wanted[name]
        assert all("val" in node.meta for node in nodes if node.op != "output")
    assert all("val" in node.meta for node in split.graph.nodes)

    ek.inline_all_(split)
    assert described(computing(split)) == described(computing(module))
    assert snapshot(split)[1:] == before[1:]
    assert_same(run(split), expected)
    assert snapshot(module) == before


@given(modules(), st.data())
def test_splits_of_splits_inlined_in_any_order(module, data):
    split = module
    for _ in range(2):
        split = ek.split_sequential(split, data.draw(some_nodes(split)))
    while parts := [n for n in split.graph.nodes if "submod" in str(n.target)]:
        ek.inline_node_(parts[data.draw(st.integers(0, len(parts) - 1))])
        split.graph.lint()
        assert_same(run(split), run(module))
    assert [n.target for n in computing(split)] == [n.target for n in computing(module)]


BOUNDARIES = st.lists(st.sets(st.integers(0, 99), min_size=1, max_size=5), min_size=1, max_size=2)


@examples(4)
@given(recipe=recipes(size=(1, 5)), form=FORMS, rounds=BOUNDARIES)
@on_tour(form="exported", rounds=[set(range(0, 99, 7)), {30, 50}])
def test_a_generated_program_is_split_and_inlined_again(recipe, form, rounds):
    program = program_of(recipe, form)
    module, reference = program.module(), recipe.model()
    split, before = module, snapshot(module)
    for places in rounds:
        nodes = list(split.graph.nodes)
        boundaries = {nodes[place % len(nodes)] for place in places}
        split = ek.split_sequential(split, boundaries.__contains__)
    assert list(split.state_dict()) == list(module.state_dict())
    assert_same_calls(split, reference, recipe, sizes=[(3, 5), (2, 4)])
    ek.inline_all_(split)
    assert typed(computing(split)) == typed(computing(module))
    assert_same_calls(split, reference, recipe, sizes=[(5, 2)])
    assert snapshot(module) == before


@examples(8)
@given(recipe=recipes(size=(1, 4)), guards=st.booleans())
@example(recipe=Recipe((Step("cond"), Step("no_grad"), Step("halve_", 6))), guards=True)
def test_two_calls_of_a_generated_program_are_inlined(recipe, guards):
    """The callee has guards, state, bodies and a calling convention, unlike a part of a split."""

    def twice(callee):
        graph = fx.Graph()
        x, y, flag = map(graph.placeholder, ("x", "y", "flag"))
        first = graph.call_module("callee", (x, y, flag))
        second = graph.call_module("callee", (x,), {"flag": flag, "y": y})
        graph.output([graph.call_function(operator.getitem, (first, 0)), second])
        return fx.GraphModule({"callee": callee}, graph)

    module = twice(recipe.export().module(check_guards=guards))
    keys = list(module.state_dict())
    ek.inline_all_(module)
    assert "callee" not in calls(module)
    assert list(module.state_dict()) == keys
    assert_same_calls(module, twice(recipe.model()), recipe)


def test_a_name_that_a_later_call_holds_is_restored():
    module = fx.symbolic_trace(lambda x: (x.neg(), x.sin(), x.sin()))
    split = module
    for boundary in ("sin_1", "sin"):
        split = ek.split_sequential(split, lambda node, name=boundary: node.name == name)
    ek.inline_all_(split)
    assert split.code == module.code


def test_what_the_graph_does_not_name_is_kept():
    module = traced(lambda self, x: x.sin() * self.kept, kept=nn.Buffer(X))
    module.unused = nn.Linear(1, 1)
    module.constant = torch.ones(1)
    module.register_buffer("kept", X, persistent=False)
    module.register_forward_hook(lambda module, args, result: -result)
    module.meta["custom"] = {"a": 1}
    split = ek.split_sequential(module.eval(), lambda node: True)
    assert list(split.state_dict()) == ["unused.weight", "unused.bias"]
    assert split.unused is module.unused
    assert split.constant is module.constant
    assert not any(part.training for part in split.modules())
    assert_same(split(X), -X.sin() * X)
    split.meta["custom"]["a"] = 2
    assert module.meta == {"custom": {"a": 1}}


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_split_can_be_copied_converted_and_trained(clone):
    module = fx.symbolic_trace(nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)))
    split = clone(ek.split_sequential(module, lambda node: True)).double()
    split(X.double()).sum().backward()
    assert [weight.grad.dtype for weight in split.parameters()] == [torch.float64] * 4
    assert set(split.state_dict()) == set(module.state_dict())
    assert split.state_dict()["1.num_batches_tracked"] == 1
    assert module.state_dict()["1.num_batches_tracked"] == 0


def test_defaults_and_star_arguments():
    module = traced(lambda self, x, k=3, *rest, **more: (x * k).neg() + rest[0] + more["z"])
    split = ek.split_sequential(module, lambda node: node.name == "neg")
    assert_same(split(X, 2, 1, z=5), module(X, 2, 1, z=5))


def test_a_part_that_only_mutates_is_not_dead_code():
    model = module_of(lambda self, x: (x.add_(1), self.total.add_(1))[0], total=nn.Buffer(X * 0))
    module = torch.export.export(model, (X.clone(),)).module()
    split = ek.split_sequential(module, lambda node: True)
    split.graph.eliminate_dead_code()
    assert calls(split) == calls(ek.split_sequential(module, lambda node: True))


def test_a_program_with_bodies_named_like_parts():
    def forward(self, x):
        with torch.no_grad():
            y = x.sin()
        return {"out": torch.cond(x.sum() > 0, torch.cos, torch.neg, (y,))}

    module = torch.export.export(module_of(forward), (X,)).module()
    assert hasattr(module, "submod_1")
    split = ek.split_sequential(module, lambda node: node.name == "sum_1")
    assert_same(split(-X), module(-X))
    ek.inline_all_(split)
    assert split.code == module.code
    assert_sound(torch.export.export(split, (X,)))


def test_the_module_of_a_real_program():
    case = models.build("bert", layers=1)
    module, inputs = case.export(dynamic=False).module(), case.inputs(2, 7)
    split = ek.split_sequential(module, lambda node: "linear" in node.name)
    assert list(split.state_dict()) == list(module.state_dict())
    assert_same(split(**inputs), case.model(**inputs))
    with pytest.raises(AssertionError, match="Guard failed"):
        split(**case.inputs(2, 5))
    ek.inline_all_(split)
    assert described(computing(split)) == described(computing(module))
    assert_same(split(**inputs), case.model(**inputs))


def test_a_program_is_pointed_to_split_program():
    with pytest.raises(TypeError, match="use split_program"):
        ek.split_sequential(torch.export.export(nn.ReLU(), (X,)), bool)
