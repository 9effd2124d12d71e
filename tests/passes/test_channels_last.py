from functools import partial

import pytest
import torch
from torch import nn

import exportkit as ek
from tests.passes.freezing import ops, passed
from tests.support.generated import Recipe, Step, assert_same_calls
from tests.support.programs import module_of

IMAGE = torch.linspace(-1, 1, 96).view(2, 3, 4, 4)
FORCED = partial(ek.freeze, channels_last=True)


def conv():
    return nn.Conv2d(3, 3, 3, padding=1)


def converted(program):
    return [name for name, v in program.constants.items() if v.ndim == 4 and not v.is_contiguous()]


@pytest.mark.parametrize(
    ("option", "expected"),
    [(None, ["0.weight", "2.weight"]), (True, ["0.weight", "2.weight", "4.weight"]), (False, [])],
)
def test_a_lone_convolution_is_converted_only_by_force(option, expected):
    model = nn.Sequential(conv(), nn.ReLU(inplace=True), conv(), nn.Softmax(-1), conv())
    assert converted(passed(partial(ek.freeze, channels_last=option), model, IMAGE)) == expected


def test_outputs_views_and_random_ops_get_the_strides_that_they_had():
    def forward(self, x):
        y = self.conv(x).relu()
        pooled = nn.functional.adaptive_avg_pool2d(y, 1)
        return pooled, y.view(-1), y.as_strided((5,), (3,)).sin(), nn.functional.dropout(y)

    frozen = passed(FORCED, module_of(forward, conv=conv()), IMAGE)
    assert converted(frozen) == ["conv.weight"]
    assert frozen.module()(IMAGE)[0].stride() == (3, 1, 1, 1)
    (relu,) = frozen.graph.find_nodes(op="call_function", target=torch.ops.aten.relu.default)
    assert relu.meta["val"].is_contiguous(memory_format=torch.channels_last)


def test_a_result_that_is_written_through_a_view_keeps_its_layout():
    def forward(self, x):
        y = self.conv(x)
        y.view(-1)[::2].zero_()
        return y + 1

    assert converted(passed(FORCED, module_of(forward, conv=conv()), IMAGE)) == []


def test_a_model_that_is_given_channels_last_images_gets_no_copies():
    image = IMAGE.contiguous(memory_format=torch.channels_last)
    frozen = passed(FORCED, nn.Sequential(conv(), conv()), image)
    assert ops(frozen) == {"conv2d": 2}
    assert converted(frozen) == ["0.weight", "1.weight"]


def test_convolutions_in_an_autocast_block():
    recipe = Recipe((Step("autocast conv"),), dims="batch")
    frozen = ek.freeze(recipe.export(), channels_last=True)
    assert frozen.constants["steps.0.conv.weight"].stride(1) == 1
    assert_same_calls(frozen.module(), recipe.model(), recipe)


def test_convolutions_inside_vmap_keep_their_layout():
    layers = nn.Sequential(nn.Conv2d(2, 2, 2), nn.ReLU(), nn.Conv2d(2, 2, 2))
    model = module_of(lambda self, x: torch.vmap(self.layers)(x), layers=layers)
    x = torch.randn(2, 2, 2, 4, 4)
    frozen = ek.freeze(torch.export.export(model, (x,)), channels_last=True)
    torch.testing.assert_close(frozen.module()(x), model(x))
