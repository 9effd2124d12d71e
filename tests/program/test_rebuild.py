import copy
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.export import Dim, export
from torch.fx import Graph

import exportkit as ek
from exportkit._graph.copy import copy_graph
from exportkit._graph.walk import all_nodes, graph_modules, placeholders
from exportkit._program.dims import dim_names
from exportkit._program.rebuild import Interface, build_program, interface_of
from tests.support.programs import assert_same, assert_sound, module_of, reloaded

aten = torch.ops.aten


def branching(self, input):
    y = self.first(input)
    if input.shape[0] != 5:
        y = y * 2
    return {"y": torch.cond(y.sum() > 0, torch.sin, torch.cos, (self.second(y),))}


@pytest.fixture(scope="module")
def program():
    model = module_of(branching, first=nn.Linear(3, 3), second=nn.Linear(3, 3))
    return export(model, (torch.ones(2, 3),), dynamic_shapes=[{0: Dim.DYNAMIC}])


@pytest.mark.parametrize("prepare", [lambda program: program, reloaded], ids=["live", "loaded"])
def test_a_copy_keeps_names_and_guards(program, prepare):
    source = prepare(program)
    copied = ek.copy_program(source)
    assert_sound(copied, like=source)
    names = [[node.name for node in all_nodes(p.graph_module)] for p in (source, copied)]
    assert names[0] == names[1]
    with pytest.raises(AssertionError, match="!= 5"):
        copied.module()(torch.ones(5, 3))


def test_a_copy_shares_only_tensors(program):
    before = str(program)
    copied = ek.copy_program(program)
    assert copied.state_dict["first.bias"] is program.state_dict["first.bias"]
    assert not set(graph_modules(copied.graph_module)) & set(graph_modules(program.graph_module))
    ek.add_state_(copied, "extra", torch.ones(1), kind="buffer")
    ek.add_state_(copied, "more", torch.ones(1))
    copied.graph_signature.output_specs[0].arg.name = "other"
    copied.range_constraints.clear()
    assert str(program) == before
    assert "extra" not in program.state_dict
    assert not program.constants


def test_a_program_that_released_its_weights_cannot_be_copied():
    source = export(nn.Linear(2, 2), (torch.ones(2),))
    ek.freeze(source, release_weights=True)
    with pytest.raises(ek.GraphError, match="release_weights"):
        ek.copy_program(source)


def test_a_copy_has_its_own_tags(program):
    first = ek.copy_program(program)
    placeholders(first.graph)[0].meta["custom"] = {"tag": 1}
    placeholders(ek.copy_program(first).graph)[0].meta["custom"]["tag"] = 2
    assert placeholders(first.graph)[0].meta["custom"] == {"tag": 1}


def test_a_shared_body_stays_shared(program):
    source = ek.copy_program(program)
    source.graph_module.false_graph_0 = source.graph_module.true_graph_0
    module = ek.copy_program(source).graph_module
    assert module.false_graph_0 is module.true_graph_0 is not source.graph_module.true_graph_0


def test_dim_names_survive_saving_a_copy():
    source = export(nn.ReLU(), (torch.ones(2),), dynamic_shapes=[{0: Dim("batch")}])
    assert list(dim_names(reloaded(ek.copy_program(source))).values()) == ["batch"]
    assert "custom" not in source.graph_module.meta


def test_a_copy_of_a_loaded_program_with_derived_sizes_can_be_decomposed():
    n = Dim("n", min=2, max=9)
    model = module_of(lambda self, a, b: a + b[::2])
    source = export(model, (torch.ones(3), torch.ones(6)), dynamic_shapes=[{0: n}, {0: 2 * n}])
    assert_sound(ek.copy_program(reloaded(source)), like=source)


def test_a_deep_copy_with_an_argument_named_input_is_repaired(program):
    copied = copy.deepcopy(export(nn.Linear(2, 2), (torch.ones(2),)))
    ek.sync_signature_(copied)
    assert_sound(copied)


def test_building_with_the_same_interface(program):
    built = build_program(program, copy_graph(program.graph), interface_of(program))
    assert_sound(built, like=program)
    assert_same(built.module()(torch.ones(4, 3)), program.module()(torch.ones(4, 3)))


def test_building_a_part_keeps_only_its_state(program):
    linear = program.graph.find_nodes(op="call_function", target=aten.linear.default)[1]
    graph, copies = Graph(), {}
    for node in (*linear.args[1:], linear.args[0]):
        copies[node] = graph.placeholder(node.name)
        copies[node].meta = dict(node.meta)
    graph.output((graph.node_copy(linear, copies.get),))
    built = build_program(program, graph, Interface(((torch.ones(2, 3),), {})))
    assert_sound(built)
    assert list(built.state_dict) == ["second.weight", "second.bias"]
    x = torch.randn(5, 3)
    assert_same(built.module()(x), (nn.functional.linear(x, *built.state_dict.values()),))


def test_building_with_a_mutation_output():
    source = export(nn.BatchNorm1d(2), (torch.randn(3, 2),)).run_decompositions()
    updates = source.graph_signature.output_specs[:-1]
    interface = replace(interface_of(source), out_spec=None)
    built = build_program(source, copy_graph(source.graph), interface, updates=updates)
    assert_sound(built)
    assert built.graph_signature.buffers_to_mutate == source.graph_signature.buffers_to_mutate
