"""No fold takes a weight out of the range in which its dtype is precise."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import exportkit as ek
from tests.passes.freezing import ops
from tests.support.programs import module_of
from tests.support.properties import examples


def scaled(weight, scale, dtype):
    model = module_of(
        lambda self, x: self.linear(x) * self.scale,
        linear=nn.Linear(2, 1, bias=False),
        scale=nn.Buffer(torch.tensor([scale], dtype=torch.float64)),
    ).to(dtype)
    model.linear.weight.data = torch.tensor([weight], dtype=torch.float64).to(dtype)
    return model, ek.freeze(torch.export.export(model, (torch.ones(1, 2, dtype=dtype),)))


@pytest.mark.parametrize(
    ("weight", "scale", "dtype", "folded"),
    [
        ([1.0, 1e-3], 1e-3, torch.float16, False),
        ([1e-4, 1e-4], 1e-4, torch.float16, False),
        ([1.0, 300.0], 300.0, torch.float16, False),
        ([1.0, 1e-20], 1e-20, torch.float32, False),
        ([1.0, 1e-3], 1e-3, torch.bfloat16, True),
        ([1.0, 0.0], 1e-3, torch.float16, True),
        ([1.0, 1e-3], 0.0, torch.float16, True),
        ([1.0, 1e-6], 2.0, torch.float16, True),
    ],
)
def test_a_scale_stays_where_the_weight_could_not_hold_it(weight, scale, dtype, folded):
    _, frozen = scaled(weight, scale, dtype)
    assert ("mul" not in ops(frozen)) == folded


def test_a_batch_norm_stays_where_the_weight_would_vanish():
    model = nn.Sequential(nn.Conv1d(1, 2, 1, bias=False), nn.BatchNorm1d(2)).eval().half()
    nn.init.constant_(model[0].weight, 1e-3)
    nn.init.constant_(model[1].weight, 1e-5)
    x = torch.full((1, 1, 2), 6e4).half()
    folded = ek.fold_batch_norm(torch.export.export(model, (x,)))
    torch.testing.assert_close(folded.module()(x), model(x), rtol=1e-3, atol=0)


def powers(low, high):
    return st.builds(lambda m, e: m * 2.0**e, st.sampled_from([1.3, -1.7]), st.integers(low, high))


@examples(25)
@given(powers(-14, 8), powers(-20, 8), powers(0, 14))
def test_a_frozen_half_model_is_as_precise_as_eager(weight, scale, value):
    model, frozen = scaled([weight, 1.0], scale, torch.float16)
    x = torch.tensor([[value, 0.0]]).half()
    exact = x[0, 0].double() * model.linear.weight[0, 0].double() * model.scale.double()
    eager_error, error = ((each(x).double() - exact).abs() for each in (model, frozen.module()))
    spacing = 2.0**-24  # Of the smallest numbers.
    assert error <= eager_error + 2e-3 * exact.abs() + spacing
