"""`checked_module` beside eager PyTorch, on generated programs."""

import contextlib
import copy

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from torch import nn
from torch.export import Dim
from torch.nn.utils import prune

import exportkit as ek
from tests.contract.support import COPIES, exported, laid_out
from tests.support.generated import (
    TOUR,
    assert_close,
    assert_same_calls,
    observe,
    recipes,
)
from tests.support.programs import assert_same
from tests.support.properties import examples
from tests.support.sources import FORMS, program_of
from tests.support.steps import CONTROL_FLOW, OUT_WRITES, RANDOM, STEPS, WRITES

# torch takes a second to trace control flow, so the tour alone has it.
QUICK_STEPS = [name for name in STEPS if name not in CONTROL_FLOW or name == "no_grad"]
ALL_WRITES = WRITES | OUT_WRITES


def assert_same_state(module, model, recipe):
    state = module.state_dict()
    assert_close(
        [state[name] for name in model.state_dict()], [*model.state_dict().values()], recipe
    )


layouts = st.tuples(st.permutations(range(4)), st.sampled_from([1, 2]))
calls = st.tuples(st.integers(2, 5), st.integers(2, 5), layouts, layouts)


@examples(12)
# Random ops fill a tensor in the order of its memory.
@given(
    recipes([name for name in QUICK_STEPS if name not in RANDOM], size=(1, 5)),
    FORMS,
    st.lists(calls, min_size=3, max_size=5),
)
def test_other_strides_and_sizes_give_eagers_results_writes_and_state(recipe, form, drawn):
    # A functionalized graph does not show whether a write came before a reshape or after it.
    assume(not (form == "decomposed" and recipe.uses(["reshape"]) and recipe.uses(ALL_WRITES)))
    module, model = ek.checked_module(program_of(recipe, form)), recipe.model()
    for seed, (batch, height, *orders) in enumerate(drawn):

        def inputs(batch=batch, height=height, orders=orders, seed=seed):
            *tensors, flag = recipe.inputs(batch, height, seed)
            return *(laid_out(t, *order) for t, order in zip(tensors, orders, strict=True)), flag

        given = inputs()
        try:
            actual = observe(module, given)
        except ek.InputError as error:
            assert {violation.code for violation in error.violations} == {"layout"}
            assert recipe.uses(["reshape", "product", "product out", "linear norm"])
            assert_same(given, inputs())
        else:
            assert_close(actual, observe(model, inputs()), recipe)
        assert_same_state(module, model, recipe)


def linears(model):
    return [name for name, layer in model.named_modules() if name.endswith(".linear")]


def replace_layers(module, names):
    for seed, name in enumerate(names):
        torch.manual_seed(seed)
        dtype = module.get_submodule(name).bias.dtype
        module.set_submodule(name, nn.Linear(3, 3, dtype=dtype).requires_grad_(False))
    return module


def prune_layers(module, names):
    for name in names:
        prune.l1_unstructured(module.get_submodule(name), "weight", 4)
    return module


def prune_for_good(module, names):
    for name in names:
        prune.remove(prune_layers(module, [name]).get_submodule(name), "weight")
    return module


def copy_in_inference_mode(module):
    with torch.inference_mode():
        return copy.deepcopy(module)


# What leaves a model as it was is done to the checked module alone.
NEUTRAL = {**COPIES, "inference mode": copy_in_inference_mode, "cpu": nn.Module.cpu}
EDITS = {"replace": replace_layers, "prune": prune_layers, "prune for good": prune_for_good}
changes = st.lists(st.sampled_from([*NEUTRAL, *EDITS]), min_size=1, max_size=3)


def follows_the_model(recipe, form, names):
    original, model = recipe.model(), recipe.model()
    program = program_of(recipe, form, original)
    with torch.inference_mode("inference mode" in names):
        module = ek.checked_module(program)
    # Decomposing drops a layer whose result is unused. Its class is then unknown, so it must stay.
    state = ek.named_state(program)
    layers = [name for name in linears(model) if state[f"{name}.weight"].node.users]
    for name in names:
        if name in EDITS:
            module, model = (EDITS[name](each, layers) for each in (module, model))
        else:
            module = NEUTRAL[name](module)
        assert_same_calls(module, model, recipe, sizes=((2, 4), (3, 5)))
    assert_same_state(module, model, recipe)
    torch.testing.assert_close(original.state_dict(), recipe.model().state_dict(), rtol=0, atol=0)


@examples(12)
@given(recipes(QUICK_STEPS, size=(1, 5)), FORMS, changes)
def test_copies_and_edits_follow_the_model(recipe, form, names):
    follows_the_model(recipe, form, names)


@pytest.mark.long
def test_every_step_survives_every_change():
    names = [*NEUTRAL, *EDITS]
    for index, recipe in enumerate(TOUR):
        follows_the_model(recipe, "exported", ["pickle", *names[index :: len(TOUR)]])


@examples(10)
@given(recipes(QUICK_STEPS, size=(1, 4), dtypes=[torch.float32], ties=["none"]), FORMS)
def test_a_cast_or_a_move_follows_the_model_or_is_refused(recipe, form):
    original, model = recipe.model(), recipe.model()
    program = program_of(recipe, form, original)
    module, inputs = ek.checked_module(program), recipe.inputs
    with contextlib.suppress(ek.UnsupportedError):
        module, model = module.double(), model.double()

        def inputs():
            x, y, flag = recipe.inputs()
            return x.double(), y.double(), flag

    expected = observe(model, inputs())
    assert_close(observe(module, inputs()), expected, recipe)
    if not recipe.uses(["nonzero"]):  # The meta device cannot run it.
        results = module.to("meta")(*(tensor.to("meta") for tensor in inputs()))
        assert [(y.is_meta, y.shape) for y in results] == [(True, y.shape) for y in expected[0]]
    torch.testing.assert_close(original.state_dict(), recipe.model().state_dict(), rtol=0, atol=0)


def scaled_mean(self, x):
    """It has its sizes and its dtype built in wherever they are not dynamic."""
    return x.sum(1) / x.shape[1] + x.shape[0] + x.element_size()


axes = st.none() | st.tuples(st.integers(1, 3), st.integers(4, 6))
exports = st.tuples(axes, axes, st.integers(3, 4), st.sampled_from([torch.float32, torch.float64]))


def allows(export, x):
    *limits, size, dtype = export
    ranges = (each or (size, size) for each in limits)
    return x.dtype is dtype and all(a <= n <= b for n, (a, b) in zip(x.shape, ranges, strict=True))


@examples(15)
@given(exports, exports, st.sampled_from([lambda module: module, *COPIES.values()]))
def test_a_stale_contract_accepts_what_both_programs_do(old, new, duplicate):
    def export(*options):
        *limits, size, dtype = options
        shapes = [a and Dim(name, min=a[0], max=a[1]) for name, a in zip("nm", limits, strict=True)]
        return exported(scaled_mean, torch.ones(size, size, dtype=dtype), shapes=[shapes])

    stale = ek.InputContract.from_json(ek.InputContract.from_program(export(*old)).to_json())
    module = duplicate(ek.checked_module(export(*new), stale))
    for rows in range(1, 8):
        for columns in range(1, 8):
            x = torch.ones(rows, columns, dtype=old[-1])
            try:
                assert_same(module(x), scaled_mean(None, x))
                assert allows(old, x)
                assert allows(new, x)
            except ek.InputError as error:
                assert not (allows(old, x) and allows(new, x))
                assert ("ignore=" in str(error)) == allows(old, x)
