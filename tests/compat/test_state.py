"""The accessors, and what is carried over a retrace."""

import copy
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch._export import utils
from torch._guards import TracingContext, tracing
from torch._subclasses import FakeTensorMode
from torch.export.graph_signature import InputKind

import exportkit as ek
from exportkit import compat
from tests.compat.support import both, outcome
from tests.support.programs import assert_sound, module_of

ACCESSORS = [
    f"{verb}_{kind}"
    for verb in ("is", "get")
    for kind in ("param", "buffer", "lifted_tensor_constant")
]


@pytest.fixture(scope="module")
def program():
    inner = module_of(lambda self, x: x * self.table * self.cache, table=torch.randn(2))
    inner.cache = nn.Buffer(torch.randn(2), persistent=False)
    inner.tied = nn.Linear(2, 2)
    model = nn.Sequential(inner.tied, nn.BatchNorm1d(2), inner).eval()
    program = torch.export.export(model, (torch.ones(3, 2),))
    assert_sound(program)
    return program


def assert_same_answers(program, nodes):
    for name in ACCESSORS:
        for node in nodes:
            ours, theirs = (outcome(getattr(m, name), program, node) for m in (compat, utils))
            assert ours is theirs, (name, node)


def test_accessors_take_the_nodes_of_a_copy_too(program):
    assert_same_answers(program, [*program.graph.nodes, *copy.deepcopy(program.graph).nodes])


@given(
    st.lists(
        st.tuples(st.sampled_from(["drop", "move", "rename", "kind", "lose"]), st.integers(0, 5))
    )
)
def test_accessors_follow_edits_by_hand(program, edits):
    program = ek.copy_program(program)
    specs, nodes = program.graph_signature.input_specs, program.graph.find_nodes(op="placeholder")
    for edit, index in edits[:4]:
        spec = specs[index]
        if edit == "drop":
            del specs[index]
        elif edit == "move":
            specs.append(specs.pop(index))
        elif edit == "rename":
            nodes[index].name = spec.arg.name = f"{spec.arg.name}_renamed"
        elif edit == "kind":
            spec.kind, spec.persistent = InputKind.BUFFER, True
        else:
            program.state_dict.pop(spec.target, None)
        assert_same_answers(program, nodes)


def test_collected_metadata_is_torchs_and_the_source_is_left_alone(program):
    traced = torch.fx.symbolic_trace(nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)))
    for module in (program.module(), traced):
        for node in module.graph.nodes:
            node.meta |= {"custom": {"of": node.name}, "quantization_tag": node.name}
        before = [dict(node.meta) for node in module.graph.nodes]
        ours = compat._collect_param_buffer_metadata(module)
        assert str([node.meta for node in module.graph.nodes]) == str(before)
        assert str(ours) == str(utils._collect_param_buffer_metadata(module))


def test_populating_keeps_the_values_and_its_argument(program):
    program = ek.copy_program(program)
    node = ek.named_state(program)["1.weight"].node
    value, metadata = node.meta["val"], {"1.weight": {"val": 0, "bits": 4, "stack_trace": "a"}}
    signature = program.graph_signature
    compat._populate_param_buffer_metadata_to_new_gm(metadata, program.graph_module, signature)
    assert node.meta["val"] is value
    assert (node.meta["bits"], node.meta.get("stack_trace")) == (4, None)
    assert metadata == {"1.weight": {"val": 0, "bits": 4, "stack_trace": "a"}}
    assert_sound(program)


@both
def test_constants_become_plain_attributes(program, helpers):
    module = program.module()
    inner, table = module.get_submodule("2"), program.constants["2.table"]
    del inner.table
    inner.table = nn.Buffer(table.clone())
    names = helpers._collect_and_set_constant_attrs(
        program.graph_signature, program.constants, module
    )
    assert list(names.values()) == [["2.table"]]
    assert vars(inner)["table"] is table
    assert list(dict(inner.named_buffers(recurse=False))) == ["cache"]


@both
def test_non_persistent_buffers_are_marked_again(program, helpers):
    signature = copy.deepcopy(program.graph_signature)
    for spec in signature.input_specs:
        spec.persistent = True if spec.kind is InputKind.BUFFER else None
    mark = helpers._overwrite_signature_for_non_persistent_buffers
    assert mark(program.graph_signature, signature) is signature
    assert signature == program.graph_signature


@both
def test_removing_proxies(helpers):
    plain, traced = torch.ones(1), torch.zeros(1)
    traced.proxy = SimpleNamespace()
    state = {"a": traced, "b": plain, "tied": traced}
    result = helpers.remove_proxy_from_state_dict(state, in_place=False)
    assert result == state
    assert result["b"] is plain
    assert (hasattr(result["a"], "proxy"), hasattr(traced, "proxy")) == (False, True)
    assert helpers.remove_proxy_from_state_dict(state, in_place=True) is state
    assert not hasattr(traced, "proxy")


def graph_of(*values):
    """Two inputs and an inner node, with these values."""
    module = torch.fx.symbolic_trace(lambda x, y: x + y)
    for node, value in zip(module.graph.nodes, values, strict=False):
        node.meta["val"] = value
    return module


@both
def test_detecting_the_fake_mode(program, helpers):
    detect = helpers._detect_fake_mode_from_gm
    first, second = FakeTensorMode(), FakeTensorMode()
    x, y = first.from_tensor(torch.ones(1)), second.from_tensor(torch.ones(1))
    assert detect(graph_of()) is helpers._get_shape_env_from_gm(graph_of()) is None
    assert detect(graph_of(x, x, y)) is detect(graph_of(None, 3, x)) is first
    assert outcome(detect, graph_of(x, y)) is AssertionError
    with second:
        assert detect(graph_of()) is second
    with tracing(TracingContext(second)):
        assert detect(graph_of(x)) is second
    shape_env = ek.detect_shape_env(program)
    assert helpers._get_shape_env_from_gm(program.graph_module) is shape_env
    assert helpers._get_shape_env_from_gm(graph_of(shape_env.create_unbacked_symint())) is shape_env


def test_the_graphs_mode_wins_over_an_active_one(program):
    with FakeTensorMode():
        found = compat._detect_fake_mode_from_gm(program.graph_module)
    assert found is ek.detect_fake_mode(program)
