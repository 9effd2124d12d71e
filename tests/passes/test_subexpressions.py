import torch

import exportkit as ek
from tests.passes.freezing import ops, passed
from tests.support.programs import assert_same, module_of

X = torch.linspace(-1, 2, 4)


def merged(forward, *args):
    return ops(passed(ek.eliminate_common_subexpressions, module_of(forward), *args))


def test_repeats_merge_however_they_are_spelled_and_inside_branches():
    def forward(self, x):
        y = x.sin().sort()[0] * x.sin().sort(dim=-1)[0]
        return torch.cond(x.sum() > 0, lambda y: y.exp() + y.exp(), lambda y: -y, (y,))

    found = merged(forward, X)
    assert (found["sin"], found["sort"], found["exp"]) == (1, 1, 1)


def test_numbers_that_python_holds_equal_stay_apart():
    def forward(self, x, n):
        return (
            1 / (x * 0.0) - 1 / (x * -0.0),
            (n + 1) * (n + 1.0),
            n + torch.rand(4) - torch.rand(4),
        )

    assert merged(forward, X, torch.arange(4))["rand"] == 2


def test_writes_keep_results_apart():
    def forward(self, x):
        before = x.sin()
        x[0].add_(1)
        after, again = x.sin(), x.sin()
        first, second = x.cos(), x.cos()
        second.view(2, 2).zero_()
        return before + after * again + first + second

    found = merged(forward, X)
    assert (found["sin"], found["cos"]) == (2, 2)


def test_outputs_and_operands_of_control_flow_do_not_come_to_share_memory():
    def forward(self, x):
        inner = x.sin() + 1
        chosen = torch.cond(x.sum() > 0, torch.add, torch.sub, (x.cos(), x.cos()))
        flat = [x.view(2, 2).t().reshape(4) for _ in range(2)]
        return x.sin(), x.sin()[1:], inner, chosen, flat

    found = merged(forward, X)
    assert (found["sin"], found["cos"], found["reshape"]) == (2, 2, 2)


def test_sizes_that_come_from_data_keep_their_source():
    def forward(self, x):
        mask = x < 1
        mask.nonzero()
        return x[x > 0].sum() + x[x > 0].cos().sum(), mask.nonzero()

    assert ops(passed(ek.freeze, module_of(forward), X))["index"] == 2


def test_a_caller_may_pass_one_tensor_twice():
    def forward(self, x, y):
        before = y.sin()
        x.add_(1)
        return y.sin() - before

    program = passed(ek.eliminate_common_subexpressions, module_of(forward), X, X + 1)
    both = X.clone()
    assert_same(program.module()(both, both), (X + 1).sin() - X.sin())
