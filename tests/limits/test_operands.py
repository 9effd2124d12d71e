"""Sizes that must agree, though torch records no guard, against eager PyTorch."""

import itertools
from contextlib import nullcontext

import pytest
import torch
from torch.export import Dim
from torch.nn import functional

import exportkit as ek
from tests.contract.support import error_text, exported
from tests.limits.support import contract_of, crashes, every_form
from tests.support.programs import module_of


def assigned(x, index, values):
    return x.clone().index_put_(index, values)


def attention(query, key, value):
    return functional.scaled_dot_product_attention(query, key, value)


# Each input is a dtype and a shape. `a`, `b` and `c` are dims, and are 3 in the example.
CASES = {
    "rows": (lambda x, i, v: assigned(x, (i,), v), "f5a ib fc3"),
    "columns": (lambda x, i, v: torch.ops.aten.index_put(x, [None, i], v), "fa5 ib f3c"),
    "apart": (lambda x, i, v: torch.ops.aten.index_put(x, [None, i, None, i], v), "f42a2 ib fc43"),
    "two indices": (lambda i, j, v: assigned(torch.ones(4, 4), (i, j), v), "ia ib fc"),
    "mask": (lambda x, m, v: assigned(x, (m,), v), "fa3 mb fc"),
    "index_add": (lambda x, i, v: x.index_add(0, i, v), "f5a i2 f2b"),
    "index_reduce": (lambda x, i, v: x.index_reduce(-1, i, v, "amax"), "fa5 ib f3c"),
    "put": (lambda x, i, v: x.put(i, v), "f5 ia2 f2b"),
    "bincount": (lambda i, w: i.bincount(w), "ia fb"),
    "masked_select": (lambda x, m: x.masked_select(m), "f2a mb"),
    "slice_scatter": (lambda x, v: x.slice_scatter(v, 1, 0, 2), "fa4 fb2"),
    "select_scatter": (lambda x, v: x.select_scatter(v, 0, 0), "f2a fb"),
    "diagonal_scatter": (lambda x, v: x.diagonal_scatter(v), "fab fc"),
    "multinomial": (lambda x: x.multinomial(3), "f2a"),
    "loss": (lambda x, i: functional.cross_entropy(x, i), "f24a2 i2b2"),
}
_DTYPES = {"f": torch.float32, "i": torch.int64, "m": torch.bool}


def call_at(inputs, sizes):
    return [
        torch.ones([sizes[x] if x in sizes else int(x) for x in shape], dtype=_DTYPES[dtype])
        for dtype, *shape in inputs.split()
    ]


def program_of(function, inputs):
    shapes = [
        [Dim.AUTO if x in "abc" else Dim.STATIC for x in shape] for _, *shape in inputs.split()
    ]
    example = call_at(inputs, dict.fromkeys("abc", 3))
    return exported(lambda self, xs: function(*xs), example, shapes=[shapes])


@pytest.mark.filterwarnings("ignore:index_reduce")
@pytest.mark.parametrize(("function", "inputs"), CASES.values(), ids=CASES)
def test_a_call_is_accepted_exactly_if_eager_runs_it(function, inputs):
    contract = contract_of(program_of(function, inputs))
    for sizes in itertools.product((1, 2, 3, 4), repeat=3):
        call = call_at(inputs, dict(zip("abc", sizes, strict=True)))
        assert bool(contract.violations(call)) == crashes(function, call), sizes


def test_only_a_checked_module_broadcasts_a_dynamic_size():
    function, inputs = CASES["rows"]
    program, call = program_of(function, inputs), call_at(inputs, {"a": 3, "b": 2, "c": 1})
    assert torch.equal(ek.checked_module(program)(call), function(*call))
    gate = ek.InputContract.from_program(program, values=True)
    assert "the operands of index_put" in error_text(gate.check, call)


def test_attention_needs_a_value_for_each_key():
    """The fused kernel for the CPU does not compare the two, and reads past the end of the keys."""
    inputs = "f2244 f22a4 f22b4"
    contract = contract_of(program_of(attention, inputs))
    assert not contract.violations(call_at(inputs, {"a": 5, "b": 5}))
    assert contract.violations(call_at(inputs, {"a": 2, "b": 5}))


def test_a_branch_that_is_not_taken_needs_nothing():
    def function(x, i, v):
        return torch.cond(x.shape[1] > 2, lambda: assigned(x, (i,), v), lambda: x + 1)

    contract = contract_of(program_of(function, "f5a ib fc1"), values=True)
    assert not contract.violations(call_at("f5a ib fc1", {"a": 2, "b": 2, "c": 4}))
    assert contract.violations(call_at("f5a ib fc1", {"a": 3, "b": 2, "c": 4}))


def test_take_along_dim_wraps_every_index_and_so_has_no_limit():
    function, call = lambda x, i: x.take_along_dim(i, 0), [torch.ones(2), torch.tensor([-7, 7])]
    contract = contract_of(program_of(function, "f2 i2"), values=True)
    assert not contract.violations(call)
    assert function(*call).shape == (2,)


def test_a_stored_scalar_is_read_from_an_archive_too():
    model = module_of(lambda self, ids: self.table[ids + self.shift], table=torch.ones(9))
    model.shift = torch.nn.Buffer(torch.tensor(2))
    contract = contract_of(ek.export(model, (torch.zeros(3, dtype=torch.int64),)))
    assert contract.inputs["ids"].max_value == 6 and not contract.unproven


@pytest.mark.parametrize(("values", "is_proven"), [((), True), ((1,), True), ((3,), False)])
def test_the_number_of_values_for_a_mask_is_unproven_unless_it_broadcasts(values, is_proven):
    model = module_of(lambda self, x, mask, v: assigned(x, (mask,), v))
    args = torch.ones(4), torch.tensor([True, False, True, True]), torch.ones(values)
    contract = ek.InputContract.from_program(ek.export(model, args))
    assert ["depends on data" in line for line in contract.unproven] == [True] * (not is_proven)
    with nullcontext() if is_proven else pytest.raises(RuntimeError, match="shape mismatch"):
        model(args[0], torch.ones(4, dtype=torch.bool), args[2])


@every_form
@pytest.mark.parametrize("is_changed", [False, True])
def test_values_that_the_same_mask_picked_are_proven(form, is_changed):
    def forward(self, x, mask):
        mask = mask.clone()
        picked = x[mask] * 2
        if is_changed:
            mask[:2].logical_not_()
        return assigned(x, (mask,), picked)

    args = torch.ones(4, 2), torch.tensor([True, False, True, True])
    contract = contract_of(form(ek.export(module_of(forward), args)))
    assert bool(contract.unproven) == is_changed
