"""A checked module refuses the calls that would crash on an index, and runs all others."""

import copy
import itertools
import pickle

import pytest
import torch
from torch import nn
from torch._higher_order_ops import map as map_over
from torch._higher_order_ops import while_loop
from torch.export import Dim

import exportkit as ek
from tests.contract.support import COPIES, error_text, every_finish
from tests.limits.support import Counting, Judge, Tagger, contract_of, ends, ids_of, lookup
from tests.support.programs import assert_same, module_of

BAD = torch.tensor([[3, 10], [0, 0]])


def refusal(module, *args, **kwargs):
    with pytest.raises(ek.InputError) as error:
        module(*args, **kwargs)
    return error.value


@pytest.mark.parametrize("ids", [torch.tensor([[50]]), ids_of(1, 13)], ids=["element", "size"])
def test_a_handler_for_the_crash_still_catches_it(ids):
    error = refusal(ek.checked_module(Tagger().exported()), ids)
    for each in (error, pickle.loads(pickle.dumps(error))):
        assert isinstance(each, IndexError)
        assert isinstance(each, RuntimeError)
        assert (str(each), each.violations[0].path) == (str(error), "ids")


def test_other_refusals_are_no_index_errors():
    error = refusal(ek.checked_module(Tagger().exported()), ids_of(65, 2))
    assert not isinstance(error, IndexError | RuntimeError)


def test_a_call_in_another_spelling():
    model = Tagger()
    module, ids = ek.checked_module(model.exported()), ids_of(2, 5)
    assert_same(module(ids=ids), model(ids))
    assert "element [0, 0] is 50" in error_text(module, ids=torch.tensor([[50]]))


@every_finish
def test_a_long_call_with_enough_padding_runs(finish):
    model = Counting()
    module, ids = ek.checked_module(finish(model.exported())), ids_of(2, 30)
    assert error_text(module, ids).endswith(
        "leads to the index 12 for embedding in positions, but that must be between 0 and 11 "
        "(the rows of positions.weight)"
    )
    ids[:, 9:] = 1
    assert_same(module(ids), model(ids))


@pytest.mark.long
@every_finish
def test_a_bad_index_in_a_branch_that_is_not_taken(finish):
    def forward(self, ids, flag):
        taken, other = (lambda i: self.table(i).sum()), (lambda i: i.float().sum())
        return torch.cond(flag, taken, other, (ids,))

    program = finish(lookup(forward, torch.tensor(True)))
    module = ek.checked_module(program)
    assert ends(contract_of(program), "ids") == (0, 9)
    assert module(BAD, torch.tensor(False)) == 13
    assert "element [0, 1] is 10" in error_text(module, BAD, torch.tensor(True))


@pytest.mark.long
@every_finish
def test_a_branch_that_a_size_picks(finish):
    def forward(self, ids):
        def short(ids):
            return self.table(torch.arange(ids.shape[1])).sum()

        return torch.cond(ids.shape[1] < 15, short, lambda ids: ids.float().sum(), (ids,))

    program = finish(lookup(forward))
    module, contract = ek.checked_module(program), contract_of(program)
    for n in (2, 10, 11, 14, 15, 40):
        ids = ids_of(2, n)
        assert bool(contract.violations(ids)) == (10 < n < 15)
        if 10 < n < 15:
            refusal(module, ids)
        else:
            assert_same(module(ids), program.module()(ids))


def test_a_map():
    program = lookup(lambda self, ids: map_over(lambda row: self.table(row), ids))
    assert ends(contract_of(program), "ids") == (0, 9)
    assert "element [0, 1] is 10" in error_text(ek.checked_module(program), BAD)


def test_a_loop_that_carries_its_index():
    def forward(self, ids):
        def body(step, total):
            return step + 1, total + self.table(step).sum()

        start = torch.tensor(0), torch.tensor(0.0)
        return while_loop(lambda step, _: step < ids.max(), body, start)[1]

    with torch.no_grad():
        program = lookup(forward)
        module = ek.checked_module(program)
        assert contract_of(program).unproven
        assert_same(module(BAD), program.module()(BAD))
        assert "leads to the index 10" in error_text(module, BAD + 1)


def test_a_block_without_grad():
    def forward(self, ids):
        with torch.no_grad():
            return self.table(ids)

    program = lookup(forward)
    assert ends(contract_of(program), "ids") == (0, 9)
    assert "element [0, 1] is 10" in error_text(ek.checked_module(program), BAD)


def test_an_unproven_op_tests_its_index():
    program = lookup(lambda self, ids: self.table(ids ^ 3))
    module = ek.checked_module(program)
    assert_same(module(BAD), program.module()(BAD))
    assert error_text(module, BAD - 2).endswith(
        "ids: leads to the index 11 for embedding in table, but that must be between 0 and 9 "
        "(the rows of table.weight)"
    )


class Writer(Counting):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, ids, total):
        self.calls.add_(1)
        total.add_(1)
        return super().forward(ids)


@every_finish
@pytest.mark.parametrize("ids", [torch.full((2, 3), 50), ids_of(2, 20)], ids=["certain", "safe"])
def test_a_refusal_changes_nothing(finish, ids):
    shapes = [{1: Dim("seq")}, None]
    program = ek.export(Writer(), (ids_of(2, 3), torch.zeros(())), dynamic_shapes=shapes)
    module, total = ek.checked_module(finish(program)), torch.zeros(())
    refusal(module, ids, total)
    assert (module.calls, total) == (0, 0)
    module(ids_of(2, 3), total)
    assert (module.calls, total) == (1, 1)


def test_an_empty_batch_has_no_bad_index():
    def forward(self, ids):
        return self.table(torch.arange(ids.shape[1]).expand(ids.shape[0], -1))

    model = module_of(forward, table=nn.Embedding(10, 2))
    axes = {0: Dim("batch", min=0), 1: Dim("seq")}
    module = ek.checked_module(ek.export(model, (ids_of(2, 3),), dynamic_shapes=[axes]))
    assert module(ids_of(0, 11)).shape == (0, 11, 2)
    refusal(module, ids_of(1, 11))


def test_a_table_that_has_grown_takes_the_new_ids():
    module = ek.checked_module(lookup(lambda self, ids: self.table(ids)))
    module.table.weight = nn.Parameter(torch.ones(11, 2))
    assert module(BAD).sum() == 8
    assert "11" in error_text(module, BAD + 1)


@pytest.mark.parametrize("copied", COPIES.values(), ids=COPIES)
def test_a_copy_refuses_the_same_calls(copied):
    model = Counting()
    module = copied(ek.checked_module(model.exported()))
    assert "is 50" in error_text(module, torch.tensor([[50]]))
    assert "leads to the index 12" in error_text(module, ids_of(1, 12))
    assert_same(module(ones := torch.ones(1, 20, dtype=torch.int64)), model(ones))


def test_a_module_that_is_cast_or_moved():
    module = ek.checked_module(Tagger().exported())
    assert "is 50" in error_text(copy.deepcopy(module).double(), torch.tensor([[50]]))
    assert module.to("meta")(torch.full((2, 3), 50, device="meta")).shape == (2, 3, 2)


def test_a_module_can_be_traced_and_mapped():
    model, ids = Tagger(), ids_of(2, 5)
    module = ek.checked_module(model.exported())
    assert_same(torch.compile(module, backend="eager", fullgraph=True)(ids), model(ids))
    assert_same(torch.export.export(module, (ids,)).module()(ids), model(ids))
    static = ek.checked_module(ek.export(model, (ids[:1],)))
    assert_same(torch.vmap(static)(ids[:, None]), model(ids)[:, None])


def test_ignoring_elements_leaves_the_crash_to_torch():
    program = Tagger().exported()
    module = ek.checked_module(program, ek.InputContract.from_program(program, ignore="element"))
    with pytest.raises(IndexError, match="index out of range in self"):
        module(torch.tensor([[50]]))


def test_a_contract_with_values_holds_the_module_to_its_safe_conditions():
    program, padded = Counting().exported(), torch.ones(1, 20, dtype=torch.int64)
    assert ek.checked_module(program, contract_of(program))(padded).shape == (1, 20, 2)
    assert "seq must be between 1 and 9" in error_text(
        ek.checked_module(program, contract_of(program, values=True)), padded
    )


def judged(forward, *example, shapes=None, form=lambda program: program, **attributes):
    model = module_of(forward, table=nn.Embedding(10, 2), **attributes)
    return Judge(
        model,
        form(ek.export(model, (), dict(zip("xy", example, strict=False)), dynamic_shapes=shapes)),
    )


@every_finish
@pytest.mark.parametrize(("index", "least"), [(0, 1), (1, 2), (-2, 2)])
def test_a_fixed_index_on_a_dynamic_axis(index, least, finish):
    shapes = {"x": {0: Dim("batch", min=0), 1: Dim("n", min=0)}}
    judge = judged(lambda self, x: x[:, index], torch.ones(3, 3), shapes=shapes, form=finish)
    for batch, n in itertools.product((0, 2), range(3)):
        assert judge.runs(x=torch.ones(batch, n)) == (n >= least)


def test_gather_needs_as_many_rows_as_its_index():
    index = torch.zeros(2, 2, dtype=torch.int64)
    shapes = {"x": {0: Dim.DYNAMIC}, "y": None}
    judge = judged(lambda self, x, y: x.gather(1, y), torch.ones(3, 4), index, shapes=shapes)
    assert [judge.runs(x=torch.ones(n, 4), y=index) for n in (1, 2)] == [False, True]


def test_a_column_of_an_input_that_is_squeezed():
    shapes = {"x": {0: Dim.DYNAMIC}}
    judge = judged(lambda self, x: self.table(x.squeeze()[1]), ids_of(2, 3), shapes=shapes)
    assert not judge.runs(x=torch.tensor([[1, 99, 1]]))


def test_ids_in_the_upper_half_of_uint64():
    judge = judged(lambda self, x: self.table(x.long()), torch.ones(2, dtype=torch.uint64))
    assert judge.runs(x=torch.tensor([0, 9], dtype=torch.uint64))
    ids = torch.tensor([1, 2**63 + 5], dtype=torch.uint64)
    assert not judge.runs(x=ids)
    assert judge.contract.violations(x=ids)[0].actual == 2**63 + 5


@every_finish
def test_one_hot_in_a_block_without_grad(finish):
    def forward(self, x):
        with torch.no_grad():
            return nn.functional.one_hot(x, 5)

    judge = judged(forward, ids_of(3), form=finish)
    assert [judge.runs(x=torch.tensor([1, 2, n])) for n in (-1, 4, 5)] == [False, True, False]


def test_positions_that_a_product_has_broadcast():
    def forward(self, x):
        grid = torch.arange(3)[:, None] * 5 + torch.arange(x.shape[0])
        return self.table((grid[:1] * torch.ones(3, 1, dtype=torch.int64))[1])

    judge = judged(forward, torch.ones(3), shapes={"x": {0: Dim.DYNAMIC}})
    assert [judge.runs(x=torch.ones(n)) for n in (8, 10, 11)] == [True, True, False]


@every_finish
def test_ids_that_a_masked_write_replaces(finish):
    def forward(self, x):
        ids = x.clone()
        ids[ids > 9] = 0
        return self.table(ids)

    judge = judged(forward, ids_of(2), form=finish)
    assert ends(judge.contract, "x") == (0, None)
    assert [judge.runs(x=torch.tensor([1, n])) for n in (-1, 99)] == [False, True]


def test_indices_without_a_bag_never_reach_the_kernel():
    """torch would write past the end of its result, so the stock program is not tried."""
    bag = nn.EmbeddingBag(10, 2, mode="max", include_last_offset=True)
    example, shapes = (ids_of(4), torch.tensor([0, 2, 4])), [{0: Dim.DYNAMIC}] * 2
    program = ek.export(bag, example, dynamic_shapes=shapes)
    lax = contract_of(program, ignore=["range"])  # torch assumes at least two bags.
    module = ek.checked_module(program, lax)
    assert module(ids_of(4), torch.tensor([0, 4])).shape == (1, 2)
    assert "the bags of embedding_bag" in error_text(module, ids_of(4), torch.tensor([0]))


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: torch.searchsorted(torch.arange(3), x, sorter=x),
        lambda self, x: x.repeat_interleave(x, output_size=3),
        lambda self, x: x.masked_scatter(x > 1, x[:1]),
        lambda self, x: torch.ops.quantized.embedding_bag_byte_rowwise_offsets(
            self.packed, x, torch.zeros(1, dtype=torch.int64)
        ),
    ],
    ids=["sorter", "output_size", "masked_scatter", "quantized"],
)
def test_an_op_without_a_rule_is_not_vouched_for(forward):
    packed = torch.ops.quantized.embedding_bag_byte_prepack(torch.ones(10, 4))
    program = ek.export(module_of(forward, packed=packed), (torch.ones(3, dtype=torch.int64),))
    (line,) = contract_of(program).unproven
    assert line.endswith("its indices are not analysed")


def test_where_sizes_are_ignored_each_op_tests_its_own_table():
    program = ek.export(module_of(lambda self, x, j: x[j]), (torch.ones(5), ids_of(2)))
    module = ek.checked_module(program, ek.InputContract.from_program(program, ignore=["size"]))
    assert module(torch.arange(20.0), torch.tensor([1, 15])).tolist() == [1, 15]
    assert "the index 4" in error_text(module, torch.ones(2), torch.tensor([1, 4]))


def test_a_write_to_one_input_may_bring_another_into_range():
    def forward(self, ids, other):
        other.clamp_(0, 9)
        return self.table(ids)

    module, ids = ek.checked_module(lookup(forward, ids_of(2, 6))), ids_of(2, 6) + 50
    assert module(ids, ids).shape == (2, 6, 2)


def test_an_index_inside_vmap_is_tested():
    program = lookup(lambda self, ids: torch.vmap(lambda row: self.table.weight[row])(ids))
    assert "the index 32" in error_text(ek.checked_module(program), torch.full((2, 3), 32))
