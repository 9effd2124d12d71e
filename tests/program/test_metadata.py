import copy
import functools
import itertools

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch import nn
from torch.export import export

import exportkit as ek
from exportkit._graph.walk import attribute_of
from tests.program.snapshots import snapshot
from tests.support.generated import Recipe, Step, decomposed, recipes
from tests.support.programs import assert_sound, module_of, reloaded
from tests.support.properties import examples
from tests.support.sources import IN_DEPTH

EXAMPLE = (torch.ones(2),)


def forward(self, x):
    return self.head(x) * self.table + self.offset + self.cache


def build_model():
    model = module_of(forward, head=nn.Linear(2, 2), table=torch.ones(2))
    model.offset = nn.Buffer(torch.ones(2))
    model.cache = nn.Buffer(torch.ones(2), persistent=False)
    return model


@functools.cache
def original():
    return export(build_model(), EXAMPLE)


def tagged(tags):
    program = ek.copy_program(original())
    for name, meta in tags.items():
        ek.named_state(program)[name].node.meta.update(meta)
    return program


def nodes_of(target):
    if isinstance(target, torch.fx.GraphModule):
        nodes = target.graph.find_nodes(op="get_attr")
        return {node.target: node for node in nodes if torch.is_tensor(attribute_of(node))}
    return {name: state.node for name, state in ek.named_state(target).items()}


def retraced(program, recipe):
    return export(program.module(), recipe.inputs())


TRIPS = {
    "unlift": lambda program, recipe: program.module(),
    "save": lambda program, recipe: reloaded(program),
    "retrace": retraced,
    "decompose": decomposed,
}
VALUES = st.integers() | st.lists(st.text(max_size=2), max_size=2)
METAS = st.fixed_dictionaries(
    {},
    optional={
        "custom": st.dictionaries(st.sampled_from("ab"), VALUES, min_size=1),
        "quantization_annotation": VALUES,
        "mine": VALUES,
    },
)
TAGS = ("custom", "quantization_annotation", "mine")
SOME = [{"mine": 1}, {"custom": {"a": [""]}}, {}]
STATEFUL = ["literal", "shared linear", "scale", "training norm", "halve_", "no_grad", "add"]
TIED = Recipe((Step("shared linear"), Step("shared linear"), Step("literal"), Step("add", 0, 5)))


def tags_of(node):
    return {key: node.meta[key] for key in TAGS if node.meta.get(key, {}) != {}}


@examples(12)
@given(
    trip=st.sampled_from(list(TRIPS)),
    recipe=recipes(STATEFUL, size=(1, 3), dims=["static"]),
    metas=st.lists(METAS, min_size=2, max_size=7),
    unlifted=st.booleans(),
    in_depth=IN_DEPTH,
)
@example(trip="unlift", recipe=TIED, metas=SOME, unlifted=False, in_depth=False)
@example(trip="save", recipe=TIED, metas=SOME, unlifted=True, in_depth=False)
@example(trip="retrace", recipe=TIED, metas=SOME, unlifted=False, in_depth=True)
@example(trip="decompose", recipe=TIED, metas=SOME, unlifted=True, in_depth=False)
def test_metadata_reaches_the_state_of_the_same_name(trip, recipe, metas, unlifted, in_depth):
    program = recipe.export()
    target = TRIPS[trip](program, recipe)
    source = program.module() if unlifted else program
    tags = dict(zip(nodes_of(source), itertools.cycle(metas)))
    for name, node in nodes_of(source).items():
        node.meta.update(copy.deepcopy(tags[name]))
    before, nodes = snapshot(program), nodes_of(target)
    traced = {name: {k: id(v) for k, v in node.meta.items()} for name, node in nodes.items()}
    unedited = None if trip == "unlift" else ek.copy_program(target)

    ek.restore_metadata_(target, ek.collect_metadata(source))
    assert snapshot(program) == before
    assert nodes.keys() >= tags.keys()
    for name, node in nodes.items():
        assert tags_of(node) == tags.get(name, {})
        assert {k: id(v) for k, v in node.meta.items() if k not in TAGS} == traced[name]
    saved = target.state_dict() if trip == "unlift" else target.state_dict
    assert set(saved) == set(recipe.model().state_dict())
    if unedited is not None and in_depth:
        assert_sound(target, like=unedited)


def test_source_collection_and_target_share_no_tags():
    source, target = tagged({"table": {"custom": {"axes": [0]}}}), tagged({})
    metadata = ek.collect_metadata(source)
    metadata["table"]["custom"]["axes"].append(1)
    ek.restore_metadata_(target, metadata)
    nodes_of(target)["table"].meta["custom"]["axes"].append(2)
    assert nodes_of(source)["table"].meta["custom"] == {"axes": [0]}
    assert metadata["table"]["custom"] == {"axes": [0, 1]}


def test_custom_tags_are_merged_and_unknown_names_skipped():
    program = tagged({"table": {"custom": {"a": 1, "b": 1}}})
    ek.restore_metadata_(program, {"table": {"custom": {"b": 2}, "val": None}, "gone": {"c": 3}})
    assert nodes_of(program)["table"].meta["custom"] == {"a": 1, "b": 2}
    assert_sound(program, like=original())


def test_a_buffer_that_a_trace_made_persistent_is_not_saved_again():
    metadata = ek.collect_metadata(original())
    module = original().module()
    module.register_buffer("cache", module.cache, persistent=True)
    program = export(module, EXAMPLE)
    assert "cache" in program.state_dict
    ek.restore_metadata_(program, metadata)
    ek.restore_metadata_(module, metadata)
    assert "cache" not in {*program.state_dict, *module.state_dict()}
    assert_sound(program, like=original())


def test_the_weights_of_a_called_module_take_the_tags_of_the_call():
    traced = torch.fx.symbolic_trace(nn.Sequential(nn.Linear(2, 2)))
    (call,) = traced.graph.find_nodes(op="call_module")
    call.meta["bits"] = 4
    assert ek.collect_metadata(traced) == {"0.weight": {"bits": 4}, "0.bias": {"bits": 4}}


def test_a_tag_reaches_the_only_node_of_a_tied_weight():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[1].weight = model[0].weight
    program = reloaded(export(model, EXAMPLE, strict=True))
    ek.restore_metadata_(program, {"0.weight": {"a": 1}, "1.weight": {"b": 2}})
    (node,) = (node for name, node in nodes_of(program).items() if "weight" in name)
    assert (node.meta["a"], node.meta["b"]) == (1, 2)
    assert_sound(program, like=export(model, EXAMPLE))


def test_stock_save_keeps_custom_tags_of_calls_and_the_module_only():
    program = tagged({"table": {"custom": {"a": 1}, "mine": 2}})
    (call,) = nodes_of(program)["table"].users
    call.meta.update(custom={"a": 1}, mine=2)
    program.graph_module.meta["custom"] = {"a": 1}
    loaded = reloaded(program)
    (call,) = nodes_of(loaded)["table"].users
    assert ek.collect_metadata(loaded)["table"] == {}
    assert call.meta["custom"] == loaded.graph_module.meta["custom"] == {"a": 1}
    assert "mine" not in call.meta


@pytest.mark.parametrize("prepare", [ek.copy_program, reloaded], ids=["live", "loaded"])
def test_a_lifted_graph_alone_is_refused(prepare):
    with pytest.raises(ek.GraphError, match="Pass the program itself"):
        ek.collect_metadata(prepare(original()).graph_module)


def test_metadata_of_another_form_is_refused():
    with pytest.raises(TypeError, match="qualified names to dictionaries"):
        ek.restore_metadata_(tagged({}), {"table": 4})


def test_an_argument_that_is_named_like_a_weight_is_no_weight():
    program = torch.export.export(module_of(lambda self, p_mask: p_mask + 1), (torch.ones(2),))
    assert ek.collect_metadata(program.module()) == {}
