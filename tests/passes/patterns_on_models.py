"""Many kinds of pattern, and patterns in whole models. `make models` runs these slow tests."""

import pytest
from torch.nn import functional

import exportkit as ek
from tests.passes.patterns import CASES, assert_found, linear_gelu, rms_norm, rotate_half
from tests.support import models
from tests.support.programs import assert_same


def gated_layer(x, gate, up):
    return functional.silu(functional.linear(x, gate)) * functional.linear(x, up)


def convolution_norm(x, w, stride, padding, mean, variance, gain, b):
    y = functional.conv2d(x, w, None, stride, padding)
    return functional.batch_norm(y, mean, variance, gain, b)


def residual_norm(x, y, w, b, eps):
    return functional.layer_norm(x + y, w.shape, w, b, eps)


# How often each pattern occurs in a model with two layers.
COUNTS = {
    "bert": {linear_gelu: 2, residual_norm: 5},
    "llama": {rms_norm: 5, rotate_half: 4, gated_layer: 2},
    "resnet": {convolution_norm: 10},
}


@pytest.mark.parametrize("decompose", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_a_pattern_is_found_in_its_own_graph(name, decompose):
    assert_found(name, decompose)


@pytest.mark.parametrize("decompose", [False, True])
@pytest.mark.parametrize("name", COUNTS)
def test_every_occurrence_in_a_model_is_replaced(name, decompose):
    case = models.build(name)
    result = case.export().run_decompositions() if decompose else case.export()
    for pattern, count in COUNTS[name].items():
        found = []
        result = ek.replace_pattern(
            result, pattern, pattern, where=lambda nodes, found=found: found.append(nodes) or True
        )
        assert len(found) == count, pattern
    inputs = case.inputs(3, 5)
    assert_same(result.module()(**inputs), case.model(**inputs), rtol=1e-4, atol=1e-4)
