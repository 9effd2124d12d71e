"""On generated programs, `compare` names the op that was spoilt, and no other."""

import operator

import torch
from hypothesis import assume, example, given
from hypothesis import strategies as st

import exportkit as ek
from tests.compare.support import aten, backend, is_view, noisy, to_bfloat16
from tests.support.generated import Recipe, Step, recipes
from tests.support.programs import reloaded
from tests.support.properties import examples
from tests.support.sources import FORMS, program_of
from tests.support.steps import CONTROL_FLOW, OUT_WRITES, RANDOM, STEPS, WRITES

ROUNDINGS = {"none": lambda: None, "bfloat16": lambda: to_bfloat16, "noise": lambda: noisy(1e-3)}
STEADY = [name for name in STEPS if name not in RANDOM]
MIXED = Recipe(tuple(map(Step, ["linear", "halve_", "cond", "slice out", "while", "sort", "map"])))


@st.composite
def hard_recipes(draw):
    """Each has a write and control flow among its steps."""
    recipe = draw(recipes(STEADY, size=(1, 4)))
    extra = [draw(st.sampled_from(list(kinds))) for kinds in (WRITES | OUT_WRITES, CONTROL_FLOW)]
    steps = draw(st.permutations([*recipe.steps, *map(Step, extra)]))
    return Recipe(tuple(steps), recipe.taps, recipe.dims, recipe.dtype, recipe.tie)


def returns_a_view(program, block):
    body = getattr(program.graph_module, block.all_input_nodes[0].target)
    return any(map(is_view, body.graph.output_node().all_input_nodes))


def spoilable(program):
    """The calls that compute floats. The values of a `no_grad` block have rows of their own."""
    found = []
    for node in program.graph.nodes:
        if node.op != "call_function" or is_view(node) or "set_grad" in str(node.target):
            continue
        items = [user for user in node.users if user.target is operator.getitem and user.users]
        if node.target is aten.index.Tensor:  # It may pick no element, and then shows no fault.
            continue
        if "autocast" in str(node.target) and returns_a_view(program, node):
            continue  # Spoiling that in place may spoil the result of an earlier op.
        values = [each.meta.get("val") for each in (node, *items)]
        if any(torch.is_tensor(value) and value.is_floating_point() for value in values):
            found.append(node)
    return found


@examples(1)
@given(hard_recipes(), FORMS, st.sampled_from(list(ROUNDINGS)), st.integers(0, 99))
@example(MIXED, "exported", "bfloat16", 1)
def test_a_back_end_with_one_wrong_op(recipe, form, rounding, index):
    program = program_of(recipe, form)
    nodes = spoilable(program)
    assume(nodes)
    node = nodes[index % len(nodes)]
    call = recipe.inputs(3, 5, seed=index)
    result = ek.compare(program, backend([node.name], rounding=ROUNDINGS[rounding]()), call)
    assert not result.ok
    assert result.culprit is not None and result.culprit.name == node.name, str(result)

    clean = ek.compare(program, backend(rounding=ROUNDINGS[rounding]()), call)
    assert clean.culprit is None, str(clean)
    if rounding == "none":
        assert clean.ok
        assert all(row.error == row.own_error == 0 for row in clean.rows)


def spoilt(program, node):
    """A copy in which a node's result is shifted by nodes that take over its provenance."""
    program = ek.copy_program(program)
    (node,) = [each for each in program.graph.nodes if each.name == node.name]
    with program.graph.inserting_after(node):
        wrong = program.graph.call_function(aten.add.Tensor, (node, 3.0))
    ek.replace_node_(node, wrong)
    ek.sync_signature_(program)
    return program


@examples(1)
@given(hard_recipes(), st.sampled_from(["same", "decomposed", "loaded"]), st.integers(0, 99))
@example(Recipe((Step("linear"), Step("halve_"), Step("cond"))), "decomposed", 0)
def test_a_program_with_one_wrong_op(recipe, form, index):
    program = recipe.export()
    nodes = [
        node
        for node in spoilable(program)
        if torch.is_tensor(node.meta["val"]) and node.users and not node.target._schema.is_mutable
    ]
    # "tiny scale" has float16 values near 1000, for which a shift of 3 is no more than rounding.
    assume(nodes and recipe.tie == "none" and not recipe.uses({"idle dropout", "tiny scale"}))
    node = nodes[index % len(nodes)]
    convert = {"decomposed": torch.export.ExportedProgram.run_decompositions, "loaded": reloaded}
    other = convert.get(form, ek.copy_program)(spoilt(program, node))
    result = ek.compare(program, other, recipe.inputs(3, 5, seed=index))
    if result.ok:  # Nothing that the call returns or writes depends on the node.
        assert result.culprit is None
    else:
        # Provenance cannot tell apart the nodes that one call of a torch function made.
        call = node.meta["torch_fn"]
        names = [each.name for each in program.graph.nodes if each.meta.get("torch_fn") == call]
        assert result.culprit is not None and result.culprit.name in names, str(result)


@examples(2)
@given(recipes(STEADY, dtypes=[torch.float32]), st.integers(0, 1))
@example(Recipe((Step("pad"), Step("sin"), Step("halve_", 1))), 0)
def test_a_frozen_program_matches_value_by_value(recipe, seed):
    program = recipe.export()
    result = ek.compare(
        program, ek.freeze(program), recipe.inputs(seed=seed), rtol=recipe.tolerance
    )
    assert result.ok, str(result)
    assert [row for row in result.rows if not row.own_error <= 10 * recipe.tolerance] == []
