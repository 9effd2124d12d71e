"""Every pass on generated programs, against eager PyTorch."""

import copy
import math

import torch
from hypothesis import example, given
from hypothesis import strategies as st

import exportkit as ek
from exportkit._graph.direct import direct_module
from tests.passes.bodies import body_of, calls_in, count_ops
from tests.passes.freezing import PASSES, held, layouts_and_sharing
from tests.support.generated import (
    Recipe,
    Step,
    assert_close,
    decomposed,
    layered_recipes,
    observe,
    on_tour,
    recipes,
)
from tests.support.programs import assert_same, assert_sound, assert_true_types, leaving_as_it_was
from tests.support.properties import examples
from tests.support.steps import LAYERS, NORMS, PLAIN, RANDOM

SIZES = ((2, 4), (3, 5), (5, 2))


def seen(module, recipe, sizes=SIZES):
    """All that some calls in a row show. A later call shows the state that an earlier one left."""
    calls = []
    for seed, size in enumerate(sizes):
        call = observe(module, recipe.inputs(*size, seed=seed), seed)
        calls.append((copy.deepcopy(call), *layouts_and_sharing(call, module)))
    return calls


def assert_acts_as(program, expected, recipe):
    actual = seen(program.module(), recipe)
    for (call, strides, sharing), wanted in zip(actual, expected, strict=True):
        assert_close(call[:2], wanted[0][:2], recipe)
        assert call[2] == wanted[0][2], "they drew a different amount of random numbers"
        assert strides == wanted[1]
        assert sharing <= wanted[2]
    assert_true_types(program, recipe.inputs(3, 5))


def decomposing_error(recipe):
    """Decomposing drops a draw that nothing reads any more, so later draws get other numbers."""
    return math.inf if recipe.uses(RANDOM) else 10 * recipe.tolerance


def source(recipe, functional):
    """A program, and what its calls show."""
    program = recipe.export()
    if not functional:
        return program, seen(recipe.model(), recipe)
    # Functionalizing changes strides and aliasing, so that program is its own reference.
    program = decomposed(program, recipe)
    with leaving_as_it_was(program):
        return program, seen(program.module(), recipe)


@examples(1)
@given(recipe=recipes(), functional=st.booleans())
@on_tour(functional=False)
def test_each_pass_acts_as_eager_and_leaves_its_argument_alone(recipe, functional):
    program, expected = source(recipe, functional)
    text, state = str(program), copy.deepcopy(held(program))
    for apply in PASSES.values():
        assert_acts_as(apply(program), expected, recipe)
    assert str(program) == text
    assert_same(held(program), state, rtol=0, atol=0)


@examples(4)
@given(
    recipes(size=(2, 5)) | recipes(LAYERS | NORMS, size=(2, 4)),
    st.booleans(),
    st.lists(st.sampled_from(list(PASSES)), min_size=1, max_size=3),
)
def test_passes_in_any_order_give_a_sound_program(recipe, functional, names):
    program, expected = source(recipe, functional)
    result = program
    for name in names:
        result = PASSES[name](result)
    assert_sound(result, like=program, atol=decomposing_error(recipe))
    assert_acts_as(result, expected, recipe)


_BLOCK = tuple(map(Step, ("linear", "halve_", "noise", "add", "no_grad", "sort")))


@examples(2)
@given(layered_recipes())
@example(Recipe(_BLOCK * 2, taps=(9,), dims="batch"))
def test_deduplicating_changes_nothing_that_a_caller_can_see(recipe):
    program, expected = source(recipe, functional=False)
    shared = ek.deduplicate_subgraphs(program)
    assert count_ops(shared.graph_module) <= count_ops(program.graph_module)
    assert str(ek.deduplicate_subgraphs(shared).graph) == str(shared.graph)
    for call in calls_in(shared):
        assert_writes_no_operand_and_returns_no_alias(call)
    flat = ek.inline_subgraphs(shared)
    assert sorted(targets(flat)) == sorted(targets(program))
    assert_sound(shared, like=program, atol=decomposing_error(recipe))
    for result in (shared, flat):
        assert_acts_as(result, expected, recipe)
    if recipe.dims not in ("doubled", "plus one"):
        results = []
        for module in (ek.deduplicate_subgraphs(program).module(), recipe.model()):
            x, _, flag = recipe.inputs()
            results.append(observe(module, (x, x, flag)))
        assert_close(*results, recipe)


def targets(program):
    return [str(n.target) for n in program.graph.nodes if n.op == "call_function"]


def assert_writes_no_operand_and_returns_no_alias(call):
    operands = [example_like(node.meta["val"]) for node in call.args[2:]]
    tensors = [operand for operand in operands if isinstance(operand, torch.Tensor)]
    results = direct_module(body_of(call))(*operands)
    assert all(tensor.eq(1).all() for tensor in tensors)
    storages = [tensor.untyped_storage().data_ptr() for tensor in (*tensors, *results)]
    assert len(set(storages)) == len(storages)


def example_like(value):
    """A tensor of ones, or a size, as in the example. A size that depends on data is 2."""
    if isinstance(value, torch.Tensor):
        shape, strides = (list(map(example_like, s)) for s in (value.shape, value.stride()))
        return torch.empty_strided(shape, strides, dtype=value.dtype).fill_(1)
    return value if isinstance(value, int) else value.node.hint or 2


_CHAINED = sorted({*PLAIN, *LAYERS} - {"ones", "nonzero", "sized", "add", "gate", "shared linear"})


@examples(6)
@given(st.lists(st.sampled_from(_CHAINED), min_size=3, max_size=5), st.integers(3, 5))
def test_an_exact_repeat_reaches_the_ideal(names, copies):
    program = Recipe(tuple(map(Step, [*names, "relu_", "sin"])) * copies).export()
    layer = count_ops(program.graph_module) // copies
    assert count_ops(ek.deduplicate_subgraphs(program).graph_module) <= layer + 2 * copies
