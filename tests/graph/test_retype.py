"""Recorded types after an edit: they are true, and no dynamic size becomes static."""

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from torch import nn
from torch.export import Dim, export

import exportkit as ek
from exportkit._graph.walk import all_nodes, outputs
from exportkit._torch.shapes.symbols import input_values
from tests.program.snapshots import snapshot
from tests.support import models
from tests.support.generated import TOUR, decomposed, observe, on_tour, recipes
from tests.support.programs import (
    assert_same,
    assert_sound,
    assert_true_types,
    module_of,
    output_types,
    reloaded,
)
from tests.support.properties import examples

aten = torch.ops.aten
X = torch.linspace(-1, 1, 12).view(3, 4)
AXES = [{0: Dim("rows", max=64), 1: Dim("columns", max=64)}]


def exported(forward, **attributes):
    return export(module_of(forward, **attributes), (X,), dynamic_shapes=AXES)


def after(node, op, *args, **kwargs):
    with node.graph.inserting_after(node):
        return node.graph.call_function(op, (node, *args), kwargs)


def insert_(node, op, *args, **kwargs):
    ek.replace_node_(node, new := after(node, op, *args, **kwargs))
    return new


def find(program, op):
    return next(node for node in all_nodes(program.graph_module) if node.target is op)


def facts(program):
    env = ek.detect_shape_env(program)
    backed = {symbol: env.var_to_range[symbol] for symbol in input_values(env)}
    return list(env.guards), dict(env.replacements), backed


def synced(program, original):
    """The edited copy after the sync, which teaches the shared environment nothing."""
    before = facts(original)
    ek.sync_signature_(program)
    assert facts(original) == before
    assert_true_types(program, (torch.randn(9, 20),))
    assert_sound(program, like=original, same_outputs=False)
    return program


@pytest.mark.parametrize(
    ("op", "args"),
    [
        (aten.pad.default, ([1, 2],)),
        (aten.slice.Tensor, (1, 0, 8)),
        (aten.transpose.int, (0, 1)),
        (aten.unsqueeze_.default, (0,)),
        (aten.to.dtype, (torch.float64,)),
    ],
)
def test_types_after_a_new_op_hold_for_other_sizes(op, args):
    original = exported(lambda self, x: x.relu().sin().sum(0))
    program = ek.copy_program(original)
    insert_(find(program, aten.relu.default), op, *args)
    before = facts(original)
    ek.sync_signature_(program)
    assert facts(original) == before
    x = torch.randn(9, 20)
    assert_true_types(program, (x,))
    assert_same(program.module()(x), op(x.relu(), *args).sin().sum(0))
    assert find(original, aten.relu.default).meta["val"].ndim == 2


def test_an_op_that_would_fix_a_size_is_refused_every_time():
    original = exported(lambda self, x: x.relu().float().sin())
    program = ek.copy_program(original)
    half = insert_(find(program, aten.relu.default), aten.to.dtype, torch.float16)
    insert_(find(program, aten.sin.default), aten.expand.default, [3, -1])
    before, known = snapshot(program), facts(original)
    for _ in range(2):
        with pytest.raises(ek.GraphError, match=r"'expand_default' would make a dynamic size st"):
            ek.sync_signature_(program)
    assert (snapshot(program), facts(original)) == (before, known)
    assert "val" not in half.meta


def test_an_edit_that_breaks_a_later_op_is_refused():
    program = export(nn.Sequential(nn.ReLU(), nn.Linear(4, 2)), (X,))
    insert_(find(program, aten.relu.default), aten.pad.default, [1, 1])
    with pytest.raises(ek.GraphError, match="'linear' cannot be run"):
        ek.sync_signature_(program)


def retarget_(program):
    find(program, aten.relu.default).target = aten.signbit.default


def change_argument_(program):
    find(program, aten.sum.dim_IntList).update_arg(1, [1])


def rewire_(program):
    find(program, aten.relu.default).replace_all_uses_with(find(program, aten.argsort.default))


@pytest.mark.parametrize("edit_", [retarget_, change_argument_, rewire_])
def test_edits_that_add_no_node_are_noticed(edit_):
    original = exported(lambda self, x: (x.argsort(), x.relu().sum(0) * 2))
    program = ek.copy_program(original)
    edit_(program)
    assert output_types(synced(program, original)) != output_types(original)


def test_the_assertion_before_a_cast_follows_the_new_dtype():
    original = exported(lambda self, x: x.relu().double())
    program = ek.copy_program(original)
    insert_(find(program, aten.relu.default), aten._to_copy.default, dtype=torch.float16)
    assert_same(synced(program, original).module()(X), X.relu().half().double())


def test_sizes_from_data_keep_their_symbols():
    original = exported(lambda self, x: x.relu()[x > 0].sin())
    program = ek.copy_program(original)
    insert_(find(program, aten.relu.default), aten._to_copy.default, dtype=torch.float16)
    (new,), (old,) = (outputs(each.graph) for each in (synced(program, original), original))
    assert new.meta["val"].dtype == torch.float16
    assert str(new.meta["val"].shape) == str(old.meta["val"].shape)


def _branches(self, x):
    return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x.relu(),)) * 2


def _rows(self, x):
    return torch._higher_order_ops.map(torch.sin, x.relu()) * 2


def _without_grad(self, x):
    x = x.relu()
    with torch.no_grad():
        x = x.sin()
    return x * 2


@pytest.mark.parametrize("forward", [_branches, _rows, _without_grad])
def test_types_flow_into_bodies_and_out_of_them(forward):
    original = exported(forward)
    program = ek.copy_program(original)
    insert_(find(program, aten.relu.default), aten._to_copy.default, dtype=torch.float64)
    synced(program, original)
    for node in (find(program, aten.sin.default), *outputs(program.graph)):
        assert node.meta["val"].dtype == torch.float64


def test_an_edit_inside_an_autocast_block():
    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16):
            x = x.sin()
        return x * 2

    original = exported(forward)
    program = ek.copy_program(original)
    sin = find(program, aten.sin.default)
    with sin.graph.inserting_before(sin):
        product = sin.graph.call_function(aten.linear.default, (sin.args[0], sin.args[0]))
    ek.replace_node_(sin, product)
    assert outputs(synced(program, original).graph)[0].meta["val"].dtype == torch.bfloat16


def test_the_callers_autocast_does_not_reach_the_types():
    program = export(nn.Linear(4, 2), (X,))
    with torch.autocast("cpu", torch.bfloat16):
        ek.sync_signature_(program)
    assert_sound(program)


def test_a_program_that_was_exported_under_autocast_keeps_its_dtypes():
    model = module_of(
        lambda self, x: self.linear(self.linear(x).relu()).float(), linear=nn.Linear(4, 4)
    )
    with torch.autocast("cpu", torch.bfloat16):
        program = export(model, (X,))
    insert_(find(program, aten.relu.default), aten.abs.default)
    ek.sync_signature_(program)
    with torch.autocast("cpu", torch.bfloat16):
        assert_true_types(program, (X,))
        assert_same(program.module()(X), model(X))


def test_another_default_dtype_is_no_edit():
    program = export(module_of(lambda self, x: x + torch.ones(4).to(x.dtype)), (X,))
    before = str(program)
    torch.set_default_dtype(torch.float64)
    try:
        ek.sync_signature_(program)
    finally:
        torch.set_default_dtype(torch.float32)
    assert str(program) == before


def test_a_mapped_operand_that_changes_its_rank_is_still_sliced():
    program = ek.copy_program(original := exported(_rows))
    insert_(find(program, aten.relu.default), aten.sum.dim_IntList, [1])
    assert find(synced(program, original), aten.sin.default).meta["val"].shape == ()


@pytest.mark.parametrize("replaced", [aten.gt.Scalar, aten.sin.default])
def test_two_selections_by_one_mask_keep_one_size(replaced):
    original = exported(lambda self, x: x[mask := x > 0] + x.sin()[mask])
    program = ek.copy_program(original)
    insert_(find(program, replaced), aten.flip.default, [0])
    assert output_types(synced(program, original)) == output_types(original)


def test_a_size_that_is_asserted_stays_known():
    def forward(self, x):
        found = x.relu().nonzero()
        torch._check(found.shape[0] == 4)
        return found.view(2, 2)

    program = ek.copy_program(original := export(module_of(forward), (torch.ones(4),)))
    insert_(find(program, aten.relu.default), aten.abs.default)
    ek.sync_signature_(program)
    assert_sound(program, like=original)


@pytest.mark.parametrize(
    "forward",
    [lambda self, x, n: x.relu().view(12), lambda self, x, n: x.relu().t().split(n.tolist())],
)
def test_an_equation_that_the_program_already_rests_on_is_no_reason_to_refuse(forward):
    shapes = [dict.fromkeys((0, 1), Dim.AUTO), None]
    original = export(module_of(forward), (X, torch.tensor([1, 3])), dynamic_shapes=shapes)
    program = ek.copy_program(original)
    insert_(find(program, aten.relu.default), aten.abs.default)
    ek.sync_signature_(program)
    assert_sound(program, like=original, same_outputs=False)


def test_new_strides_are_noticed():
    program = exported(lambda self, x: x.t().contiguous().sin())
    copy = find(program, aten.contiguous.default)
    ek.replace_node_(copy, copy.args[0])
    ek.sync_signature_(program)
    assert find(program, aten.sin.default).meta["val"].stride(0) == 1


def test_a_call_that_was_edited_into_a_misfit_is_refused():
    program = exported(lambda self, x: (x.sum(0).view(-1), x * x))
    find(program, aten.view.default).update_arg(1, [4])
    with pytest.raises(ek.GraphError, match="would make a dynamic size static"):
        ek.sync_signature_(program)
    find(program, aten.view.default).update_arg(1, [-1])
    find(program, aten.mul.Tensor).target = aten.mm.default
    with pytest.raises(ek.GraphError, match="'mul' cannot be run"):
        ek.sync_signature_(program)


def test_a_type_that_the_user_sets_stands_where_torch_cannot_tell():
    program = ek.copy_program(original := exported(lambda self, x: x.relu().sin()))
    relu = find(program, aten.relu.default)
    pool = insert_(insert_(relu, aten.neg.default), aten.max_pool1d.default, [1])
    with pytest.raises(ek.GraphError, match=r"set the node's meta\['val'\]"):
        ek.sync_signature_(program)
    pool.meta["val"] = relu.meta["val"]
    ek.sync_signature_(program)
    assert output_types(program) == output_types(original)
    assert_true_types(program, (torch.randn(9, 20),))


def test_a_shared_body_cannot_take_two_types():
    layers = [nn.Sequential(nn.Tanh(), nn.ELU(), nn.GELU(), nn.SiLU(), nn.Mish()) for _ in range(3)]
    program = ek.deduplicate_subgraphs(export(nn.Sequential(*layers), (X,)))
    _, second, _ = program.graph.find_nodes(
        op="call_function", target=torch.ops.higher_order.invoke_subgraph
    )
    insert_(second.args[2], aten.to.dtype, torch.float64)
    with pytest.raises(ek.GraphError, match="Call inline_subgraphs"):
        ek.sync_signature_(program)


def test_a_type_that_cannot_be_followed_into_vmap_is_refused():
    program = export(module_of(lambda self, x: torch.vmap(torch.sin)(x.relu().cos())), (X,))
    ek.sync_signature_(program)
    insert_(find(program, aten.relu.default), aten.to.dtype, torch.float64)
    with pytest.raises(ek.GraphError, match="inside vmap"):
        ek.sync_signature_(program)


@pytest.mark.long
@pytest.mark.parametrize("source", ["bert", "tour", "loaded"])
def test_a_sync_without_an_edit_keeps_every_value(source):
    program = models.build("bert", layers=1).export() if source == "bert" else TOUR[1].export()
    program = reloaded(program) if source == "loaded" else program
    before = [node.meta.get("val") for node in all_nodes(program.graph_module)]
    ek.sync_signature_(program)
    values = (node.meta.get("val") for node in all_nodes(program.graph_module))
    assert all(new is old for new, old in zip(values, before, strict=True))


def test_a_replacement_and_its_helpers_take_over_the_provenance():
    original = export(nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.ELU()), (X,))
    program = ek.copy_program(original)
    linear, tanh = find(program, aten.linear.default), find(program, aten.tanh.default)
    tanh.meta["custom"] = {"device": "npu"}
    expected = dict(tanh.meta)
    helper = after(linear, aten.sinh.default)
    new = after(helper, aten.neg.default)
    ek.replace_node_(tanh, new)
    ek.sync_signature_(program)
    for key in ("nn_module_stack", "stack_trace", "custom"):
        assert new.meta[key] == helper.meta[key] == expected[key]
    assert "custom" not in linear.meta
    assert_same(torch.export.unflatten(program).get_submodule("1")(X), -X.sinh())
    assert_sound(program, like=original)


def test_a_node_that_was_traced_keeps_its_own_provenance():
    program = export(nn.Sequential(nn.Tanh(), nn.ELU()), (X,))
    tanh, elu = find(program, aten.tanh.default), find(program, aten.elu.default)
    elu.meta["custom"] = {"device": "npu"}
    before = dict(tanh.meta)
    ek.replace_node_(elu, tanh)
    assert tanh.meta == before


# Each edit gives a value with three channels and columns, so most later steps still work.
EDITS = {
    "negate": (aten.neg.default,),
    "taller": (aten.pad.default, [0, 0, 1, 0]),
    "first rows": (aten.slice.Tensor, 0, 0, 3),
    "double": (aten.to.dtype, torch.float64),
    "transpose": (aten.transpose.int, 1, 3),
}


@examples(6)
@given(
    recipe=recipes(size=(2, 5), ties=["none"]),
    functional=st.booleans(),
    edit=st.sampled_from(list(EDITS)),
    place=st.integers(0, 30),
)
@on_tour(functional=False, edit="negate", place=3)
def test_any_edit_gives_true_types_or_is_refused(recipe, functional, edit, place):
    original = decomposed(recipe.export(), recipe) if functional else recipe.export()
    program = ek.copy_program(original)
    calls = [node for node in program.graph.nodes if node.op == "call_function" and node.users]
    images = [node for node in calls if getattr(node.meta.get("val"), "ndim", 0) == 4]
    images = [node for node in images if node.meta["val"].is_floating_point()]
    assume(images)
    node = images[place % len(images)]
    insert_(node, *EDITS[edit])
    before, known = snapshot(program), facts(original)
    try:
        ek.sync_signature_(program)
    except ek.GraphError:
        assert edit != "negate" or not node.meta["val"].is_contiguous()
        assert snapshot(program) == before
    else:
        program.validate()
        for size in [(2, 4), (5, 3)]:
            if runs(program, recipe.inputs(*size)):
                assert_true_types(program, recipe.inputs(*size))
            else:
                assert edit != "negate" or not node.meta["val"].is_contiguous()
    assert facts(original) == known


def runs(program, inputs):
    """Fake kernels are more lenient than real ones, and an edit may suit only some sizes."""
    try:
        observe(program.module(), inputs)
    except RuntimeError:
        return False
    return True
