"""Replacing a pattern with an equal function leaves a program doing what its model does."""

import math
from dataclasses import replace

import torch
from hypothesis import event, example, given
from hypothesis import strategies as st
from torch.nn import functional

import exportkit as ek
from tests.program.snapshots import snapshot
from tests.support.generated import Recipe, Step, assert_same_calls, recipes, steps
from tests.support.programs import assert_sound
from tests.support.properties import examples
from tests.support.sources import FORMS, IN_DEPTH, decomposes_faithfully, program_of
from tests.support.steps import CONTROL_FLOW, OUT_WRITES, RANDOM, VIEWS, WRITES


def transposed(value):
    """The same elements with other strides."""
    return value.transpose(0, -1).clone(memory_format=torch.contiguous_format).transpose(0, -1)


# For some steps of a recipe, a pattern that the step has, and an equal function.
RULES = {
    "add": (lambda a, b: (a + b) / 2, lambda a, b: transposed(a / 2 + b / 2)),
    "times one": (lambda x: x * 1, lambda x: x),
    "clone": (lambda x: x.clone(), lambda x: x),
    "transpose twice": (lambda x: x.transpose(1, 3).permute(0, 3, 2, 1), lambda x: x.clone()),
    "reshape": (lambda x, shape: x.reshape(-1).view(shape), lambda x, shape: x.reshape(shape)),
    "sort": (lambda x: x.sort(-1).values, lambda x: -(-x).sort(-1, descending=True).values),
    "scale": (
        lambda x, w, b, gain, shift: functional.linear(x, w, b) * gain - shift,
        lambda x, w, b, gain, shift: functional.linear(x, w * gain[:, None], b * gain - shift),
    ),
    "scale_": (
        lambda x, w, b, gain: functional.linear(x, w, b).mul_(gain),
        lambda x, w, b, gain: gain * functional.linear(x, w, b),
    ),
    "noise": (lambda x: x + torch.rand_like(x), lambda x: torch.rand_like(x) + x),
    "cond": (lambda x, gain: x * gain.exp(), lambda x, gain: x / (-gain).exp()),
    "while": (lambda x: x.tanh(), lambda x: 2 * (2 * x).sigmoid() - 1),
    "map": (lambda x: x.sqrt(), lambda x: x ** torch.tensor(0.5)),
    "no_grad": (
        lambda x, w, b: functional.linear(x, w, b),
        lambda x, w, b: x @ w.t() + (0 if b is None else b),
    ),
    "autocast": (lambda x, w: x @ w.t(), lambda x, w: functional.linear(x, w)),
}
# This one spans two steps, so that any others can come between its ops.
SPANNING = (lambda x: x.sin().relu(), lambda x: (x - math.pi / 2).cos().clamp(min=0))
EFFECTS = [*WRITES, *OUT_WRITES, *VIEWS, *RANDOM, *CONTROL_FLOW]


@st.composite
def planted_recipes(draw):
    recipe = draw(recipes([*RULES, *RULES, *EFFECTS], size=(2, 4)) | recipes(size=(1, 3)))
    between = draw(st.lists(steps(WRITES) | steps(EFFECTS), max_size=2))
    planted = [Step("sin", draw(st.integers(0, 4))), *between, Step("relu", len(between))]
    at = draw(st.integers(0, len(recipe.steps)))
    return replace(recipe, steps=(*recipe.steps[:at], *planted, *recipe.steps[at:]))


def chain(*names, **options):
    return Recipe(
        tuple(Step(*name) if isinstance(name, tuple) else Step(name) for name in names), **options
    )


@examples(2)
@given(recipe=planted_recipes(), form=FORMS, in_depth=IN_DEPTH)
@example(chain("sin", ("halve_", 1), ("relu", 1), "clone", "add_", taps=(2,)), "exported", False)
@example(chain("cond", "autocast", "noise", dims="batch"), "exported", False)
@example(chain("map"), "decomposed", False)
def test_an_equal_replacement_changes_nothing(recipe, form, in_depth):
    program = result = program_of(recipe, form)
    before = snapshot(program)
    for name, (pattern, replacement) in {**RULES, "sin": SPANNING}.items():
        if recipe.uses({name}):
            text = str(result)
            result = ek.replace_pattern(result, pattern, replacement)
            event(f"{name}: {'kept' if str(result) == text else 'replaced'}")
    assert_same_calls(result.module(), recipe.model(), recipe)
    assert snapshot(program) == before
    if in_depth and decomposes_faithfully(recipe):
        assert_sound(result, like=program, atol=recipe.tolerance)
