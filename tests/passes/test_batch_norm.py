import pytest
import torch
from torch import nn

import exportkit as ek
from tests.passes.freezing import held, ops, passed, with_statistics
from tests.support.programs import module_of


class Each(nn.ModuleList):
    """Gives each module its own input."""

    def forward(self, *inputs):
        return [module(x) for module, x in zip(self, inputs, strict=True)]


def norms(program):
    return sum(count for name, count in ops(program).items() if "batch_norm" in name)


@pytest.mark.parametrize("decompose", [False, True])
def test_every_kind_of_layer_takes_its_batch_norm(decompose):
    normalized = nn.utils.parametrizations.weight_norm(nn.Conv1d(4, 6, 2))
    layers = [
        (nn.Linear(4, 6, bias=False), nn.BatchNorm1d(6), (2, 4)),
        (nn.Linear(4, 6), nn.BatchNorm1d(6, affine=False), (2, 4)),
        (normalized, nn.BatchNorm1d(6, eps=0.5), (2, 4, 3)),
        (nn.Conv2d(4, 6, 3, padding="same", groups=2), nn.BatchNorm2d(6), (2, 4, 3, 3)),
        (nn.ConvTranspose2d(4, 6, 2, groups=2, bias=False), nn.BatchNorm2d(6), (2, 4, 3, 3)),
        (nn.Conv3d(4, 6, 1), nn.BatchNorm3d(6), (1, 4, 2, 2, 2)),
    ]
    model = with_statistics(Each(nn.Sequential(layer, norm) for layer, norm, _ in layers))
    inputs = [torch.randn(shape) for _, _, shape in layers]
    folded = passed(ek.fold_batch_norm, model, *inputs, decompose=decompose)
    assert norms(folded) == 0
    assert {"4.0.weight", "4.0.bias"} <= set(folded.constants)
    assert not any("running" in name for name in held(folded))


def test_a_batch_norm_stays_where_folding_would_be_wrong():
    def forward(self, x, sequence):
        shared = self.linear(x)
        self.moving.running_mean.add_(1)
        return (
            self.norm(shared) + shared,
            self.norm(self.linear(sequence)),  # It normalizes another axis than the features.
            self.learning(self.linear(x)),
            self.batch(self.linear(x)),
            self.moving(self.linear(x)),
        )

    parts = {name: nn.BatchNorm1d(3) for name in ("norm", "learning", "moving")}
    batch = nn.BatchNorm1d(3, track_running_stats=False)
    model = with_statistics(module_of(forward, linear=nn.Linear(3, 3), batch=batch, **parts))
    model.learning.train()
    assert norms(passed(ek.freeze, model, torch.randn(4, 3), torch.randn(2, 3, 3))) == 5


def test_a_shared_layer_gets_weights_for_each_use_in_control_flow_too():
    def forward(self, x):
        def branch(norm):
            return lambda x: norm(self.linear(x))

        return torch.cond(x.sum() > 0, branch(self.a), branch(self.b), (x,)), self.linear(x)

    model = module_of(forward, linear=nn.Linear(3, 3), a=nn.BatchNorm1d(3), b=nn.BatchNorm1d(3))
    x = torch.rand(2, 3)
    folded = passed(ek.fold_batch_norm, with_statistics(model), x, others=[(-x,)])
    assert norms(folded) == 0
    assert folded.state_dict["linear.weight"] is model.linear.weight


def test_freeze_folds_chains_of_scales_and_shifts():
    def forward(self, x, image):
        y = torch.sub(self.scale * self.linear(x), self.scale, alpha=3) / 4
        z = self.norm(self.conv(image).mul_(2) + self.scale.view(3, 1, 1))
        return y, z, (x @ self.matrix) * self.scale

    model = module_of(
        forward,
        linear=nn.Linear(2, 3),
        conv=nn.Conv2d(2, 3, 1, bias=False),
        norm=nn.BatchNorm2d(3),
        scale=nn.Parameter(torch.randn(3)),
        matrix=nn.Parameter(torch.randn(2, 3)),
    )
    inputs = torch.randn(4, 2), torch.randn(1, 2, 3, 3)
    frozen = passed(ek.freeze, with_statistics(model), *inputs)
    assert ops(frozen).total() == 3


def test_scales_and_shifts_that_a_layer_cannot_hold_stay():
    def forward(self, x):
        a, b, c, d, e, tied = self.layers
        return (
            a(x) * self.rows,
            b(x) / 0,
            c(x) * self.rows.t().double(),
            torch.div(d(x), 0.3, rounding_mode="floor"),
            self.rows.t() - e(x),
            tied(x) * 2 + tied(x.cos()),
            x[None] @ self.matrix + 1,
        )

    layers = nn.ModuleList(nn.Linear(3, 3) for _ in range(6))
    rows, matrix = nn.Parameter(torch.randn(3, 1)), nn.Parameter(torch.randn(3, 3))
    model = module_of(forward, layers=layers, rows=rows, matrix=matrix)
    found = ops(passed(ek.freeze, model, torch.randn(3, 3)))
    assert [found[name] for name in ("mul", "div", "sub", "add")] == [3, 2, 1, 2]
