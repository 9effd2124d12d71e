import copy
import pickle

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.export import Dim, export

import exportkit as ek
from exportkit._graph.walk import placeholders
from exportkit._program.state.edits import NewState, add_states_
from exportkit._program.state.names import StateNames
from tests.program.snapshots import snapshot
from tests.support.programs import assert_same, assert_sound, module_of, reloaded


def forward(self, x):
    return self.head(self.body(x)) * self.table + self.offset


def build_model():
    model = module_of(forward, body=nn.Linear(2, 2), head=nn.Linear(2, 2), table=torch.ones(2))
    model.head.weight = model.body.weight
    model.offset = nn.Buffer(torch.ones(2))
    return model


@pytest.fixture(scope="module")
def original():
    return export(build_model(), (torch.ones(3, 2),), dynamic_shapes=[{0: Dim("batch")}])


@pytest.fixture
def program(original):
    return ek.copy_program(original)


@pytest.mark.parametrize("prepare", [ek.copy_program, reloaded], ids=["live", "loaded"])
def test_new_state_follows_its_kind_and_adds_no_symbol(original, prepare):
    program = prepare(original)
    symbols = set(ek.detect_shape_env(program).var_to_range)
    example = program.example_inputs[0][0]
    nodes = [
        ek.add_state_(program, "head.like_input", example),
        ek.add_state_(program, "new.cache", torch.ones(4), kind="buffer", persistent=False),
        ek.add_state_(program, "new.0.codes", torch.ones(5, dtype=torch.int8), kind="parameter"),
    ]
    assert [node.name for node in placeholders(program.graph)][4:] == [
        *("p_new_0_codes", "b_offset", "b_new_cache", "c_table", "c_head_like_input", "x"),
    ]
    assert [str(node.meta["val"].shape[0]) for node in nodes] == ["3", "4", "5"]
    assert set(ek.detect_shape_env(program).var_to_range) == symbols
    assert set(program.constants) == {"table", "head.like_input", "new.cache"}
    assert_sound(program, like=original)


def test_the_name_of_removed_state_is_free_again(original, program):
    ek.add_state_(program, "extra", torch.ones(1))
    ek.remove_state_(program, "extra")
    assert ek.add_state_(program, "extra", torch.ones(2)).name == "c_extra"
    assert_sound(program, like=original)


def test_state_can_be_added_to_a_program_without_inputs():
    program = export(module_of(lambda self: torch.ones(2)), ())
    node = ek.add_state_(program, "table", torch.zeros(2))
    program.graph.output_node().args = ((node,),)
    ek.sync_signature_(program)
    assert_sound(program)
    assert_same(program.module()(), torch.zeros(2))


def test_edits_work_while_the_fake_mode_is_active(original, program):
    value = torch.full((2, 2), 3.0).T
    with ek.detect_fake_mode(program):
        ek.add_state_(program, "extra", value, kind="parameter")
        ek.set_state_(program, "head.weight", value)
    assert_sound(program, like=original)
    assert_same(program.state_dict["body.weight"].detach(), value)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda p: ek.add_state_(p, "table", torch.ones(2), kind="buffer"), "in use"),
        (lambda p: ek.add_state_(p, "head", torch.ones(2)), "path of a module"),
        (lambda p: ek.add_state_(p, "head.bias.scale", torch.ones(2)), "is a value"),
        (lambda p: ek.add_state_(p, "head.forward", torch.ones(2)), "hide an attribute"),
        (lambda p: ek.add_state_(p, "graph", torch.ones(2)), "hide an attribute"),
        (lambda p: ek.add_state_(p, "a..b", torch.ones(2)), "each dotted part"),
        (lambda p: ek.add_state_(p, "a.class", torch.ones(2)), "keyword"),
        (lambda p: ek.add_state_(p, None, torch.ones(2)), "name must be a str"),
        (lambda p: ek.add_state_(p, "a", [1.0]), "must be a Tensor, but got a list"),
        (lambda p: ek.add_state_(p, "a", torch.ones(2), kind="object"), "registered with torch"),
        (lambda p: ek.add_state_(p, "a", torch.ones(2), kind="weight"), "one of"),
        (lambda p: ek.add_state_(p, "a", torch.ones(2), persistent=False), "kind='buffer'"),
        (lambda p: add_states_(p, [NewState("a", torch.ones(2))] * 2), "in use"),
        (lambda p: ek.set_state_(p, "table", torch.ones(3)), r"f32\[2\].*f32\[3\]"),
        (lambda p: ek.set_state_(p, "table", torch.ones(2).double()), "f64"),
        (lambda p: ek.set_state_(p, "table", torch.ones(2, device="meta")), "on meta"),
        (lambda p: ek.set_state_(p, "tabel", torch.ones(2)), "did you mean table"),
        (lambda p: ek.set_state_(p, "offset", 1), "value is int"),
        (lambda p: ek.remove_state_(p, "table"), "still used by mul"),
        (lambda p: ek.remove_state_(p, "x"), "no state named 'x'"),
    ],
)
def test_a_refused_edit_changes_nothing(program, edit, message):
    before = snapshot(program)
    with pytest.raises(ek.GraphError, match=message):
        edit(program)
    assert snapshot(program) == before


@pytest.mark.parametrize("name", ["body.weight", "head.weight"])
@pytest.mark.parametrize("origin", ["live", "loaded", "strict"])
def test_replacing_keeps_a_tie_and_spares_the_old_tensor(origin, name):
    model, x = build_model(), torch.randn(3, 2)
    program = export(model, (x,), strict=origin == "strict")
    program = reloaded(program) if origin == "loaded" else program
    before = ek.copy_program(program)
    old, new = program.state_dict[name], torch.randn(2, 2)
    ek.set_state_(program, name, new)
    assert program.state_dict["body.weight"] is program.state_dict["head.weight"]
    assert not torch.equal(old, new)
    model.body.weight = model.head.weight = nn.Parameter(new)
    assert_same(program.module()(x), model(x))
    if name == "head.weight":
        assert_sound(program, like=before)


def test_a_replacement_takes_the_strides_that_the_graph_relies_on():
    program = export(module_of(lambda self: self.w.view(-1) * 2, w=torch.ones(2, 3)), ())
    new = torch.randn(3, 2).T
    ek.set_state_(program, "w", new)
    assert_sound(program)
    assert_same(program.module()(), new.flatten() * 2)


def test_an_expanded_tensor_is_not_replaced_by_a_dense_one():
    program = export(module_of(lambda self: self.w * 2, w=torch.ones(1).expand(3)), ())
    with pytest.raises(ek.GraphError, match="expanded"):
        ek.set_state_(program, "w", torch.arange(3.0))


def test_windows_that_overlap_are_not_replaced_by_a_dense_tensor():
    program = export(module_of(lambda self: self.w * 2, w=torch.ones(4).unfold(0, 2, 1)), ())
    with pytest.raises(ek.GraphError, match="unfolded"):
        ek.set_state_(program, "w", torch.arange(6.0).view(3, 2))


@pytest.mark.parametrize("device", ["cuda:3", "mps"])
def test_edits_of_a_program_for_a_device_that_is_not_here(device):
    with FakeTensorMode():
        x, w = (torch.empty(2, 3, device=device) for _ in range(2))
        transposed = torch.empty_strided((2, 3), (1, 2), device=device)
    program = export(module_of(lambda self, x: x * self.w, w=nn.Buffer(w)), (x,))
    ek.set_state_(program, "w", transposed)
    assert program.state_dict["w"].stride() == (3, 1)
    assert ek.add_state_(program, "extra", w, kind="parameter").meta["val"].device == x.device
    ek.name_placeholders_(program, {"x": "rows"})
    ek.restore_metadata_(program, ek.collect_metadata(program))
    assert program.run_decompositions().graph_signature.parameters == ("extra",)
    ek.remove_state_(program, "extra")
    program.validate()


def test_a_real_weight_with_other_strides_replaces_a_fake_one():
    with FakeTensorMode():
        model = module_of(lambda self: self.w * 2, w=nn.Buffer(torch.empty(2, 3)))
    program, new = export(model, ()), torch.randn(3, 2).T
    ek.set_state_(program, "w", new)
    assert_sound(program)
    assert_same(program.module()(), new * 2)


def test_a_copy_made_in_inference_mode_can_be_mutated_outside_it():
    program = export(module_of(lambda self: self.w.add_(1) * 2, w=nn.Buffer(torch.ones(2, 3))), ())
    with torch.inference_mode():
        ek.set_state_(program, "w", torch.zeros(3, 2).T)
    assert_same(program.module()(), torch.full((2, 3), 2.0))


@pytest.mark.parametrize("name", ["whole", "again", "part"])
@pytest.mark.parametrize("strict", [False, True])
def test_views_of_a_mutated_tensor_are_not_parted(strict, name):
    model = module_of(lambda self: self.whole.add_(1) + self.part)
    model.whole = model.again = nn.Buffer(torch.zeros(2))
    model.part = nn.Buffer(model.whole[:1])
    with pytest.raises(ek.GraphError, match="views of one tensor"):
        ek.set_state_(export(model, (), strict=strict), name, getattr(model, name) + 1)


def test_state_that_only_an_output_updates_is_still_used():
    model = module_of(lambda self, x: self.last.copy_(x) * 2, last=nn.Buffer(torch.zeros(2)))
    program = export(model, (torch.ones(2),)).run_decompositions()
    ek.named_state(program)["last"].node.replace_all_uses_with(placeholders(program.graph)[-1])
    with pytest.raises(ek.GraphError, match="an output that updates it"):
        ek.remove_state_(program, "last")


def test_a_value_that_strict_export_left_without_a_placeholder_can_be_removed():
    model = build_model()
    model.unused = nn.Buffer(torch.ones(2))
    program = export(model, (torch.ones(2),), strict=True)
    before = ek.copy_program(program)
    ek.remove_state_(program, "unused")
    assert "unused" not in program.state_dict
    assert_sound(program, like=before)


def test_fresh_names_can_all_be_added(original, program):
    names = StateNames(program)
    wanted = ["table", "table", "head", "head.bias.scale", "graph", "a b", "class", "free"]
    fresh = [names.fresh(name) for name in wanted]
    assert fresh[:2] + fresh[-1:] == ["table_1", "table_2", "free"]
    assert fresh[2:-1] == ["head_1", "head_bias_scale_1", "graph_1", "a_b_1", "class_1"]
    fresh += [names.fresh("rows.0") for _ in range(2)]
    assert fresh[-2:] == ["rows.0", "rows.0_1"]
    add_states_(program, [NewState(name, torch.ones(1)) for name in fresh])
    ek.sync_signature_(program)
    assert_sound(program, like=original)


READERS = {
    "call": lambda module, args: module(*args),
    "copy": lambda module, args: copy.deepcopy(module)(*args),
    "shallow copy": lambda module, args: copy.copy(module)(*args),
    "trace": lambda module, args: torch.fx.symbolic_trace(module)(*args),
    "compile": lambda module, args: torch.compile(lambda: module(*args), backend="eager")(),
}


@pytest.mark.parametrize("read", READERS.values(), ids=READERS)
def test_the_code_follows_an_edit_however_it_is_next_read(read):
    x, extra = torch.ones(2), torch.zeros(2)
    program = export(nn.Tanh(), (x,))
    ek.add_state_(program, "extra", extra)
    assert_same(read(program.graph_module, (extra, x))[0], x.tanh())
    ek.remove_state_(program, "extra")
    assert "c_extra" not in program.graph_module.code
    ek.add_state_(program, "other", extra)
    assert "c_other" in str(program.graph_module)


def test_a_graph_module_can_be_pickled_after_an_edit():
    x = torch.ones(2)
    program = reloaded(export(nn.Tanh(), (x,)))  # fx cannot unpickle one that export has traced.
    ek.add_state_(program, "extra", x)
    assert_same(pickle.loads(pickle.dumps(program.graph_module))(x * 2, x)[0], x.tanh())


def test_placeholders_that_traded_names_keep_their_state():
    weights = {name: nn.Parameter(torch.randn(2)) for name in ("used", "unused")}
    model, x = module_of(lambda self, x: x + self.used, **weights), torch.ones(2)
    program = export(model, (x,))
    used, unused, _ = placeholders(program.graph)
    used.name, unused.name = unused.name, used.name
    with pytest.raises(ek.GraphError, match="'used' is still used"):
        ek.remove_state_(program, "used")
    ek.remove_state_(program, "unused")
    ek.sync_signature_(program)
    assert_same(program.module()(x), model(x))


def test_an_edit_refuses_a_placeholder_that_the_signature_lacks(program):
    with program.graph.inserting_before(placeholders(program.graph)[0]):
        program.graph.placeholder("stray")
    with pytest.raises(ek.GraphError, match="sync_signature_"):
        ek.add_state_(program, "extra", torch.ones(1))
