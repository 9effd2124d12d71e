"""Randomness excuses what it explains, and nothing else."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._decomp import get_decompositions
from torch.export import Dim

import exportkit as ek
from tests.support.programs import module_of

X = torch.linspace(1, 2, 24).view(4, 3, 2)
ROWS = [{0: Dim("n", min=2, max=5)}]


def exported(forward, x=X, shapes=ROWS):
    return torch.export.export(module_of(forward), (x,), dynamic_shapes=shapes)


def in_place_on_a_transpose(self, x):
    return F.dropout((x * 2).transpose(1, 2), 0.3, inplace=True)


def after_an_unused_draw(self, x):
    F.dropout(x, 0.5)
    return F.dropout(x, 0.3) + torch.randn_like(x)


def after_dropping_everything(self, x):
    return F.dropout(x, 1.0) + torch.rand_like(x)


def in_a_branch(self, x):
    torch.rand_like(x)
    return torch.cond(x.sum() > 0, lambda x: F.dropout(x, 0.3), torch.sin, (x,))


def of_a_random_length(self, x):
    torch.rand(3)
    return x[torch.rand_like(x) > 0.5]


@pytest.mark.long
@pytest.mark.parametrize(
    "forward",
    [
        in_place_on_a_transpose,
        after_an_unused_draw,
        after_dropping_everything,
        in_a_branch,
        of_a_random_length,
    ],
)
def test_a_decomposition_that_draws_other_numbers_agrees_with_its_model_alone(forward):
    program = exported(forward).run_decompositions()
    result = ek.verify(module_of(forward), program)
    assert (result.mismatches, result.random_outputs) == ((), ("output",))
    assert not ek.verify(module_of(lambda s, x: forward(s, x) * 1.01), program).ok


def test_dropout_that_is_decomposed_into_uniform_numbers():
    def forward(self, x):
        return F.dropout(x, 0.3)

    table = get_decompositions([torch.ops.aten.native_dropout])
    program = exported(forward).run_decompositions().run_decompositions(table)
    assert "rand_like" in str(program.graph)
    assert ek.verify(module_of(forward), program).ok
    assert not ek.verify(module_of(lambda s, x: F.dropout(x, 0.31)), program).ok


def test_inference_mode():
    program = exported(after_an_unused_draw).run_decompositions()
    with torch.inference_mode():
        assert ek.verify(module_of(after_an_unused_draw), program).ok


@pytest.mark.parametrize(
    "other",
    [
        lambda s, x: x + torch.rand_like(x) - torch.rand_like(x) * 0.9,
        lambda s, x: x + (noise := torch.rand_like(x)) - noise,
        lambda s, x: x + torch.rand_like(x[:1]) - torch.rand_like(x[:1]),
        lambda s, x: x + torch.randn_like(x) * 6**-0.5,
        lambda s, x: x + 0,
    ],
    ids=["scaled", "one draw for two", "shared by the rows", "same variance", "none"],
)
def test_other_noise_is_a_mismatch(other):
    model = module_of(lambda s, x: x + torch.rand_like(x) - torch.rand_like(x))
    result = ek.verify(model, exported(other))
    assert len(result.mismatches) == len(result.tried)


def test_a_dropout_that_nearly_always_drops_the_error_does_not_hide_it():
    model, other = (nn.Sequential(nn.Linear(2, 1), nn.Dropout(0.999)) for _ in range(2))
    args = (torch.ones(2),)
    assert ek.verify(model, torch.export.export(model, args).run_decompositions()).ok
    assert not ek.verify(model, torch.export.export(other, args).run_decompositions()).ok


def test_a_number_that_python_drew_during_export_is_a_mismatch():
    def forward(self, x):
        return F.dropout(x, 0.5) + random.random()

    random.seed(0)
    assert not ek.verify(module_of(forward), exported(forward)).ok


def seeded(self, x):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(7)
        return F.dropout(x, 0.5)


def with_one_mask_twice(self, x):
    state = torch.get_rng_state()
    first = F.dropout(x, 0.5)
    torch.set_rng_state(state)
    return first + F.dropout(x, 0.5)


@pytest.mark.parametrize(
    ("forward", "traced"),
    [
        (seeded, lambda s, x: F.dropout(x, 0.5)),
        (with_one_mask_twice, lambda s, x: F.dropout(x, 0.5) + F.dropout(x, 0.5)),
    ],
)
def test_a_model_that_sets_the_generator_is_a_mismatch(forward, traced):
    result = ek.verify(module_of(forward), exported(traced))
    assert (result.ok, result.random_outputs) == (False, ())


def test_a_generator_that_the_model_shares_with_its_program_is_put_back():
    generator = torch.Generator().manual_seed(1)
    model = module_of(lambda s, x: x + torch.rand(2, generator=s.generator), generator=generator)
    program = torch.export.export(model, (X,), dynamic_shapes=ROWS)
    before = generator.get_state()
    assert ek.verify(model, program).ok
    assert generator.get_state().equal(before)


def test_a_generator_that_the_model_makes_anew_for_each_call_is_a_mismatch():
    def forward(self, x):
        return x + torch.rand(2, generator=torch.Generator().manual_seed(1))

    (mismatch,) = ek.verify(module_of(forward), exported(forward, shapes=None)).mismatches
    assert mismatch.message.startswith("in a second call")


def test_control_flow_can_still_be_exported_afterwards():
    assert ek.verify(module_of(in_a_branch), exported(in_a_branch).run_decompositions()).ok
    assert exported(in_a_branch).module()(-X).equal((-X).sin())


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("forward", [in_place_on_a_transpose, after_an_unused_draw])
def test_on_cuda(forward):
    program = exported(forward, X.cuda()).run_decompositions()
    assert ek.verify(module_of(forward), program).ok
    assert not ek.verify(module_of(lambda s, x: forward(s, x) * 1.01), program).ok
