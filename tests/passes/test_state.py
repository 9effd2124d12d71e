"""The result of every pass has its own copy of mutated state, and keeps dynamic shapes."""

import pytest
import torch

import exportkit as ek
from tests.passes.freezing import PASSES, held
from tests.support.generated import Recipe, Step, assert_same_calls
from tests.support.programs import assert_sound, assert_true_types


@pytest.mark.parametrize("name", PASSES)
def test_a_mutated_parameter_is_copied_with_its_view(name):
    recipe = Recipe((Step("halve_", 4), Step("add", 3, 1), Step("linear")), tie="view")
    program = recipe.export()
    with torch.inference_mode():
        result = PASSES[name](program)
    assert_same_calls(result.module(), recipe.model(), recipe)
    assert_same_calls(program.module(), recipe.model(), recipe)
    weight = "steps.2.linear.weight"
    assert held(result)[weight].data_ptr() == held(program)[weight].data_ptr()


def test_channels_last_leaves_every_size_dynamic():
    recipe = Recipe((Step("pad"), Step("resize"), Step("pool")), dims="batch and height")
    program = recipe.export()
    guards = list(ek.detect_shape_env(program).guards)
    frozen = ek.freeze(program, channels_last=True)
    assert ek.detect_shape_env(program).guards == guards
    assert_true_types(frozen, recipe.inputs(5, 7))
    assert_sound(frozen, like=program)
    convolution = next(node for node in frozen.graph.nodes if node.name == "conv2d")
    assert convolution.meta["val"].stride(1) == 1
