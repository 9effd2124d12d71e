"""A copy that `checked_module` makes for strides changes no result and no write."""

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch import nn

import exportkit as ek
from tests.contract.support import error_text, every_finish, exported, laid_out
from tests.guards.support import Subclass
from tests.support.programs import assert_same, module_of
from tests.support.properties import examples


def transposed():
    return torch.arange(6.0).view(3, 2).t()


def through_input(self, x):
    return x.reshape(-1).add_(1).sum() + x.sum()


def through_a_result(self, x):
    y = x * 2
    y.flatten()[1] = 9
    return y


def inside_a_block(self, x):
    with torch.no_grad():
        y = x.reshape(-1)
    return y.mul_(2) + 0


def by_address(self, x):
    with torch.autocast("cpu"):
        return (x * 2).as_strided((2,), (1,)) + 0


def after_contiguous(self, x):
    return x.contiguous().view(-1).add_(1) + 0


def through_out(self, x):
    flat = x.reshape(-1)
    return torch.mul(flat.sin(), 2, out=flat).sum()


def through_what_was_a_copy(self, x):
    return x.t().reshape(-1).mul_(2) + 0


@torch.no_grad()
def all_in_a_block(self, x):
    return x.reshape(-1).add_(1).sum()


@pytest.mark.long
@every_finish
@pytest.mark.parametrize(
    "forward",
    [
        through_out,
        through_what_was_a_copy,
        all_in_a_block,
        through_input,
        through_a_result,
        inside_a_block,
        by_address,
        after_contiguous,
    ],
)
def test_a_copy_that_would_change_the_result_is_refused(forward, finish):
    module = ek.checked_module(finish(exported(forward, torch.ones(2, 3))))
    x = transposed()
    with pytest.raises(ek.InputError, match=r"pass a clone with the strides \(3, 1\)") as error:
        module(x)
    assert [violation.code for violation in error.value.violations] == ["layout"]
    assert_same(x, transposed())
    x, y = transposed().contiguous(), transposed().contiguous()
    assert_same((module(x), x), (forward(None, y), y))


def write_then_reshape(self, x):
    x += 1
    return x.reshape(-1) * 2


def reshape_a_temporary(self, x):
    return (x * 2).reshape(-1).relu_() + 1


def write_what_was_reshaped(self, x):
    y = x * 2
    y += 1
    total = torch.zeros(6)
    total += y.reshape(-1)
    return total


def read_then_write(self, x):
    total = x.contiguous().view(-1).cumsum(0)
    x.mul_(2)
    return total


@every_finish
@pytest.mark.parametrize(
    "forward", [write_then_reshape, reshape_a_temporary, write_what_was_reshaped, read_then_write]
)
def test_a_write_that_does_not_pass_through_the_reshape_is_accepted(forward, finish):
    module = ek.checked_module(finish(exported(forward, torch.ones(2, 3))))
    x, y = transposed(), transposed()
    assert_same((module(x), x), (forward(None, y), y))


@every_finish
def test_gaps_that_leave_the_reshape_a_view_are_accepted(finish):
    module = ek.checked_module(finish(exported(through_input, torch.ones(2, 3))))
    ours, theirs = torch.ones(2, 6), torch.ones(2, 6)
    assert_same((module(ours[:, ::2]), ours), (through_input(None, theirs[:, ::2]), theirs))


def test_a_write_to_the_result_of_a_linear_layer_compiles_for_other_strides():
    model, x = nn.Sequential(nn.Linear(3, 3), nn.ReLU(inplace=True)), torch.randn(2, 2, 3)
    module = ek.checked_module(torch.export.export(model, (x,)).run_decompositions())
    compiled = torch.compile(module, backend="eager", fullgraph=True)
    assert_same(compiled(x.transpose(0, 1)), model(x.transpose(0, 1)))


def test_a_call_that_lies_as_a_sliced_example_did_is_not_copied():
    module = ek.checked_module(exported(through_input, torch.ones(2, 5)[:, :3]))
    x = torch.ones(2, 5)[:, :3]
    assert_same((module(x), x), (torch.tensor(18.0), torch.ones(2, 3)))


def test_the_as_strided_of_a_decomposition_takes_any_strides_and_offset():
    program = exported(lambda self, x: x.diagonal() + 0, torch.ones(2, 3))
    table = torch._decomp.get_decompositions([torch.ops.aten.diagonal])
    program = program.run_decompositions(table)
    assert "as_strided" in program.graph_module.code
    for x in (transposed(), torch.randn(3, 3)[1:]):
        assert_same(ek.checked_module(program)(x), x.diagonal())


def test_a_change_of_shape_in_place_is_not_made_on_a_copy():
    module = ek.checked_module(exported(lambda self, x: x.t_() + 0, torch.ones(2, 2)))
    assert "has the strides (1, 2)" in error_text(module, torch.ones(2, 2).t())


@every_finish
@pytest.mark.parametrize("x", [torch.zeros(3).expand(2, 3), torch.zeros(4).unfold(0, 3, 1)])
def test_an_input_that_overlaps_itself_is_not_written(x, finish):
    module = ek.checked_module(finish(exported(write_then_reshape, torch.ones(2, 3))))
    assert "elements that the program writes share memory" in error_text(module, x)
    assert not x.any()


@every_finish
def test_an_input_that_is_a_view_of_mutated_state(finish):
    model = module_of(lambda self, x: (self.b.add_(1), x + 0)[1], b=nn.Buffer(torch.zeros(2, 2)))
    module = ek.checked_module(finish(torch.export.export(model, (torch.ones(2, 2),))))
    assert "shares memory with the module's b" in error_text(module, module.b.t())


MOVES = {
    "flat": lambda a, b: a.reshape(-1),
    "square": lambda a, b: a.reshape(2, 3, 2),
    "rows": lambda a, b: a.reshape(6, 2),
    "turn": lambda a, b: a.transpose(0, -1),
    "double": lambda a, b: a * 2,
    "add_": lambda a, b: a.add_(1),
    "set": lambda a, b: (a.__setitem__(0, 7), b)[1],
    "sum": lambda a, b: a + b.sum(),
    "strided": lambda a, b: a + b.as_strided((2,), (1,)).sum(),
}
moves = st.tuples(st.sampled_from(list(MOVES)), st.integers(0, 2), st.integers(0, 2))
layouts = st.tuples(st.permutations(range(3)), st.sampled_from([1, 2]))


@examples(30)
@given(st.lists(moves, min_size=2, max_size=5), layouts, st.lists(layouts, min_size=3, max_size=5))
@example([("flat", 0, 0), ("add_", 0, 0)], ([0, 1, 2], 1), [([2, 1, 0], 1), ([0, 1, 2], 2)])
def test_views_and_writes_give_eagers_result_or_a_layout_violation(steps, traced, calls):
    def forward(self, x):
        values = [x]
        for name, *distances in steps:
            values.append(MOVES[name](*(values[-1 - back % len(values)] for back in distances)))
        return [value * 1 for value in values]

    def tensor(order, step):
        return laid_out(torch.arange(12.0).view(2, 3, 2), order, step)

    module = ek.checked_module(exported(forward, tensor(traced[0], 1)))
    for layout in [(traced[0], 1), *calls]:
        ours, theirs = tensor(*layout), tensor(*layout)
        try:
            actual = module(ours)
        except ek.InputError as error:
            assert [violation.code for violation in error.violations] == ["layout"]
            assert list(layout) != [traced[0], 1]
            assert_same(ours, theirs)
        else:
            assert_same((actual, ours), (forward(None, theirs), theirs))


def test_shared_memory_is_seen_in_a_subclass_and_under_vmap():
    program = exported(lambda self, x, y: x.add_(1) + y, torch.zeros(2), torch.zeros(2))
    module = ek.checked_module(program.run_decompositions({}))
    x, batch = torch.zeros(2).as_subclass(Subclass), torch.zeros(3, 2)
    for function, shared in ((module, x), (torch.vmap(module), batch)):
        with pytest.raises(ek.InputError, match="shares memory"):
            function(shared, shared)
        assert function(shared, shared + 2).unique().tolist() == [3]
        assert shared.unique().tolist() == [1]
