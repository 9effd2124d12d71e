import copy

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional

import exportkit as ek
from tests.passes.freezing import checked, held, ops, passed
from tests.support.programs import assert_sound, module_of

X = torch.linspace(-1, 2, 6).view(3, 2)
DYNAMIC = [{0: Dim.DYNAMIC}]


@pytest.mark.parametrize("decompose", [False, True])
def test_no_ops_dead_code_and_unused_weights_go(decompose):
    def forward(self, x):
        self.unused(x).exp()
        y = functional.dropout(x.sin(), training=False).float().clone() * 1
        y = y.t().transpose(0, 1).view(-1).view(x.shape).expand(x.shape)
        return self.used(y[:, 0:2] / 1)

    model = module_of(forward, used=nn.Linear(2, 2), unused=nn.Linear(2, 2))
    pruned = passed(
        ek.prune, model, X, decompose=decompose, dynamic_shapes=DYNAMIC, others=[(X[:1],)]
    )
    assert set(ops(pruned)) == {"sin", *(("permute", "addmm") if decompose else ("linear",))}
    assert list(pruned.state_dict) == list(held(pruned)) == ["used.weight", "used.bias"]


def test_what_does_nothing_only_from_size_two_up_stays():
    def forward(self, x):
        return x[:2].expand(2, 2).sin(), x[-2:].reshape(2, -1).sin()

    pruned = passed(ek.prune, module_of(forward), X, dynamic_shapes=DYNAMIC, others=[(X[:1],)])
    assert (ops(pruned)["expand"], ops(pruned)["reshape"]) == (1, 1)


def test_a_shape_that_is_wrong_at_size_one_is_followed_into_and_out_of_a_block():
    def forward(self, x):
        first = x[:2]
        with torch.no_grad():
            inside = first.expand(2, 2).sin()
        y = x.cos()
        with torch.no_grad():
            last, z = y[-2:].sin(), y.sin()
        return inside, last.expand(2, 2).sin(), z

    options = {"dynamic_shapes": DYNAMIC, "others": [(X[:1],)], "sound": False}
    assert ops(passed(ek.prune, module_of(forward), X, **options))["expand"] == 2


def test_copies_that_autograd_needs_stay():
    def forward(self, x):
        with torch.no_grad():
            scale = x.sin().view(-1).clone()
        fixed = x.cos().view(-1).clone().detach_()
        return scale.mul_(x.view(-1)) + fixed, x.exp() * x.exp().detach_()

    model = module_of(forward)
    frozen = ek.freeze(torch.export.export(model, (X,))).module()
    x = X.clone().requires_grad_()
    actual, expected = (
        torch.autograd.grad([y.sum() for y in run(x)], x) for run in (frozen, model)
    )
    torch.testing.assert_close(actual, expected)


def test_copies_that_matter_stay():
    def forward(self, x):
        y = x.sin()
        kept = y.clone()
        y.add_(1)
        z = x.cos()
        view = z.view(3, 2)
        view.t_()
        return kept * 2, y, y * 1, x.clone().view(-1).sin(), z + 2, (x * -0.0 + 0).reciprocal()

    program = torch.export.export(module_of(forward), (X,))
    gaps = torch.randn(3, 4)[:, :2]
    assert passed(ek.prune, module_of(forward), X).module()(gaps)[3].shape == (6,)
    assert ops(ek.prune(program)) == ops(program)


def test_an_output_does_not_become_the_buffer_that_it_equals():
    def forward(self, x):
        self.last.copy_(y := x.sin())
        return y.view(3, 2)

    model = module_of(forward, last=nn.Buffer(torch.zeros(3, 2)))
    program = torch.export.export(model, (X,)).run_decompositions()
    checked(ek.prune, program, copy.deepcopy(program.module()), [(X,)])


def test_randomness_and_gradients_are_kept():
    def forward(self, x):
        y = functional.dropout(x, 0.5, training=True)
        torch.rand(3)
        return y * self.w.detach() + self.w

    pruned = passed(ek.prune, module_of(forward, w=nn.Parameter(torch.ones(2))), X)
    pruned.module()(X).sum().backward()
    assert pruned.state_dict["w"].grad.tolist() == [3, 3]


def test_assertions_about_data_and_inputs_stay():
    def forward(self, x):
        count = x.long().sum().item()
        torch._check(count == 2)
        torch._check(x.shape[0] % 3 == 0)
        return x.nonzero().float() + count

    options = {"dynamic_shapes": DYNAMIC, "prefer_deferred_runtime_asserts_over_guards": True}
    program = torch.export.export(module_of(forward), (X,), **options)
    pruned = ek.prune(program)
    assert_sound(pruned, like=program)
    assert ops(pruned)["_assert_scalar"] == ops(program)["_assert_scalar"] - 1  # A size is >= 0.
    assert ops(pruned)["_assert_tensor_metadata"] == 1
    with pytest.raises(RuntimeError, match="Runtime assertion failed"):
        pruned.module()(X * 5)
    with pytest.raises(RuntimeError, match="dtype mismatch"):
        pruned.module()(X.double())
    contract = ek.InputContract.from_program(pruned)
    assert contract.to_json() == ek.InputContract.from_program(program).to_json()
    assert [violation.code for violation in contract.violations(torch.ones(4, 2))] == ["guard"]
