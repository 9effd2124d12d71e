"""The debugging tools leave every default random generator as it was."""

import random
import subprocess
import sys

import numpy
import pytest
import torch

import exportkit as ek
from tests.draft.support import model_of, new_op
from tests.support.programs import module_of

CUDA = pytest.param(
    "cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
)


def draw(device):
    return random.random(), numpy.random.rand(), torch.rand((), device=device).item()


def seed():
    random.seed(1), numpy.random.seed(1), torch.manual_seed(1)


def noisy(device):
    def forward(self, x):
        draw(device)
        return torch.dropout(x, 0.5, True).sin()

    return module_of(forward), (torch.ones(3, device=device),)


def use_verify(device):
    model, args = noisy(device)
    program = torch.export.export(module_of(lambda s, x: torch.dropout(x, 0.5, True).sin()), args)
    ek.verify(model, program)


def use_minify(device):
    program = torch.export.export(
        module_of(lambda s, x: torch.rand_like(x).sin()), noisy(device)[1]
    )
    ek.minify(program, lambda candidate, args: bool(draw(device)), progress=False)


def use_draft(device):
    ek.draft_export(*noisy(device))


@pytest.mark.parametrize("device", ["cpu", CUDA])
@pytest.mark.parametrize("use", [use_verify, use_minify, use_draft])
def test_the_next_numbers_are_those_that_were_due(use, device):
    seed()
    expected = draw(device)
    seed()
    use(device)
    assert draw(device) == expected


@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_probing_a_kernel_does_not_change_what_the_model_draws_next(device):
    op = new_op("(Tensor x) -> Tensor", lambda x: (draw(device), x.clone())[1])
    model = model_of(f"y = {op}(x)\nself.report()\nreturn y")
    seen = []
    model.report = lambda: seen.append((random.random(), numpy.random.rand()))
    seed()
    model(torch.ones(2))
    seed()
    assert ek.draft_export(model, (torch.ones(2),)).findings[0].kind == "missing_fake_kernel"
    assert len(seen) > 1 and len(set(seen)) == 1


# A device type cannot be unregistered, so this has a process of its own.
OTHER_DEVICE = """
import types, torch, exportkit as ek

generators, started = [torch.Generator().manual_seed(n) for n in (5, 6)], []
model = torch.nn.ReLU()
program = torch.export.export(model, (torch.ones(2),))

def draw(*_):
    started.append(True)
    return [torch.rand((), generator=each).item() for each in generators]

def get_rng_state(index):
    assert started, "asking would start the device"
    return generators[index].get_state()

torch.utils.rename_privateuse1_backend("abacus")
torch._register_device_module("abacus", types.SimpleNamespace(
    default_generators=generators,
    is_available=lambda: False,
    is_initialized=lambda: bool(started),
    device_count=lambda: 2,
    get_rng_state=get_rng_state,
    set_rng_state=lambda state, index: generators[index].set_state(state),
    manual_seed_all=lambda seed: [each.manual_seed(seed) for each in generators],
))
model.register_forward_pre_hook(lambda *_: draw() and None)
for use in (
    lambda: ek.minify(program, draw, progress=False),  # This one starts the device.
    lambda: ek.minify(program, draw, progress=False),
    lambda: ek.verify(model, program),
    lambda: ek.draft_export(model, (torch.ones(2),)),
):
    before = [each.get_state() for each in generators]
    use()
    print(all(torch.equal(a.get_state(), b) for a, b in zip(generators, before)))
    draw()
"""


@pytest.mark.long
def test_a_device_type_that_a_library_registers():
    output = subprocess.check_output([sys.executable, "-c", OTHER_DEVICE], text=True)
    assert output.split() == ["True"] * 4
