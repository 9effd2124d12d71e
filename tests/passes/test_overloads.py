"""Passes tell the overloads of an op apart, and keep what each reads and writes."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import exportkit as ek
from tests.passes.freezing import ops, passed, with_statistics
from tests.support.programs import module_of

aten = torch.ops.aten
WRITERS = {
    "scale": lambda m, x, out: torch.mul(m.linear(x), m.gain, out=out),
    "shift": lambda m, x, out: torch.sub(m.linear(x), 1, out=out),
    "times one": lambda m, x, out: torch.div(x.exp(), 1, out=out),
    "clone": lambda m, x, out: aten.clone.out(x.exp(), out=out),
    "product": lambda m, x, out: torch.matmul(x, m.linear.weight, out=out) * m.gain,
    "product and bias": lambda m, x, out: torch.addmm(m.gain, x, m.linear.weight, out=out) + 1,
    "constants": lambda m, x, out: torch.add(m.linear.weight, 1, out=out) + x,
    "twice": lambda m, x, out: torch.sin(x, out=out).neg_() + torch.sin(x, out=out),
    "relu": lambda m, x, out: functional.max_pool1d(aten.relu.out(x.neg(), out=out), 2),
}


@pytest.mark.long
@pytest.mark.parametrize("writer", WRITERS)
def test_an_out_argument_is_written_as_in_eager(writer):
    model = module_of(WRITERS[writer], linear=nn.Linear(3, 3), gain=nn.Buffer(torch.rand(3)))
    passed(ek.freeze, model.requires_grad_(False), torch.randn(3, 3), torch.zeros(3, 3))


def test_an_out_argument_ends_a_channels_last_region():
    def forward(self, x):
        first, second = self.first(x), self.second(x)
        torch.add(first, 1, out=second)
        return second.view(-1)

    model = module_of(forward, first=nn.Conv2d(3, 4, 1), second=nn.Conv2d(3, 4, 1))
    x = torch.randn(2, 3, 4, 4)
    passed(lambda p: ek.freeze(p, channels_last=True), model.requires_grad_(False), x)


def test_division_that_rounds_is_no_scale():
    def forward(self, x):
        return torch.div(self.linear(x), 0.25, rounding_mode="floor")

    assert ops(passed(ek.freeze, module_of(forward, linear=nn.Linear(3, 3)), torch.ones(3)))["div"]


@pytest.mark.parametrize("op", [torch.cudnn_batch_norm, torch.miopen_batch_norm])
def test_a_batch_norm_of_a_gpu_library_is_folded_with_its_own_epsilon(op):
    def forward(self, x):
        norm = self.norm
        state = (norm.weight, norm.bias, norm.running_mean, norm.running_var)
        return op(self.conv(x), *state, False, 0.1, norm.eps)[0]

    model = with_statistics(
        module_of(forward, conv=nn.Conv2d(3, 4, 3), norm=nn.BatchNorm2d(4, 0.5))
    )
    x = torch.randn(2, 3, 5, 5)
    folded = ek.fold_batch_norm(torch.export.export(model, (x,)))
    torch.testing.assert_close(folded.module()(x), model.norm(model.conv(x)))
