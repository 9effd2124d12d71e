"""Sizes, ranges and guards, from each of the places where torch records them."""

import functools
import itertools

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from torch.export import Dim

import exportkit as ek
from exportkit._contract.contract import checker_of
from exportkit._contract.spec import CODES
from tests.contract.support import (
    DYNAMIC,
    FORMS,
    codes,
    contract_in,
    contract_of,
    error_text,
    every_form,
    exported,
    from_archive,
    problems,
    vectors,
)
from tests.support.programs import module_of, reloaded
from tests.support.properties import examples

ROWS = {0: DYNAMIC}


def double(self, a):
    return a * 2


def total(self, a, b):
    return a.sum() + b.sum()


@every_form
def test_derived_sizes(form):
    d = Dim("d", min=1, max=20)
    contract = contract_in(form, total, *vectors(8, 13), shapes=[{0: 2 * d}, {0: 3 * d + 1}])
    for a, b in itertools.product(range(44), [0, 1, 4, 7, 13, 61, 64]):
        valid = any((a, b) == (2 * n, 3 * n + 1) for n in range(1, 21))
        assert (codes(contract, *vectors(a, b)) == []) == valid
    assert problems(contract, *vectors(7, 13)) == [("size", "a")]
    assert problems(contract, *vectors(42, 64)) == [("range", "a")]


def test_messages_for_derived_sizes():
    d = Dim("d", max=20)
    contract = contract_of(total, *vectors(8, 13), shapes=[{0: 2 * d}, {0: 3 * d + 1}])
    messages = [contract.violations(*vectors(*s))[0].message for s in [(7, 13), (8, 10), (42, 64)]]
    assert messages == [
        "axis 0 is 7, but it must be 2*d for a whole number d",
        "axis 0 is 10, but 3*d + 1 is 13, as d is 4 (from axis 0 of a)",
        "axis 0 is 42, which is 2*d with d = 21, but d must be between 0 and 20",
    ]


@pytest.mark.parametrize(("slope", "offset"), [(1, -1), (2, -3)])
def test_a_dim_less_a_constant_keeps_its_name_and_bounds(slope, offset):
    shapes = [{0: slope * Dim("n", min=3, max=9) + offset}]
    program = ek.export(module_of(double), (torch.ones(slope * 5 + offset),), dynamic_shapes=shapes)
    for contract in (ek.InputContract.from_program(program), from_archive(program)):
        assert contract.dims == {"n": ek.DimRange("n", 3, 9)}
        accepted = [size for size in range(20) if not codes(contract, *vectors(size))]
        assert accepted == [slope * n + offset for n in range(3, 10)]


def test_the_largest_possible_size_is_no_bound():
    def forward(self, a, b):
        found = a.nonzero()[:, 0]
        torch._check(found.shape[0] == b.shape[0])
        return found + b

    contract = contract_of(forward, *vectors(4, 4), shapes=[ROWS, ROWS])
    assert [dim.max for dim in contract.dims.values()] == [None, None]


def test_a_derived_size_keeps_a_lower_bound_that_was_asked_for():
    contract = contract_of(double, *vectors(8), shapes=[{0: 2 * Dim("d", min=2)}])
    assert codes(contract, *vectors(2)) == ["range"]
    assert codes(contract, *vectors(4)) == []


@every_form
def test_a_product_of_sizes_relaxes_with_its_factors(form):
    shapes = [{0: DYNAMIC, 1: DYNAMIC}, ROWS]
    contract = contract_in(
        form, lambda self, x, z: x.flatten() + z, *vectors((3, 4), 12), shapes=shapes
    )
    for rows, columns, length in itertools.product(range(4), range(4), range(10)):
        valid = rows * columns == length > 0
        assert (codes(contract, *vectors((rows, columns), length)) == []) == valid
    assert problems(contract, *vectors((3, 4), 11)) == [("size", "z")]


@every_form
def test_a_product_keeps_its_own_upper_bound(form):
    shapes = [{0: DYNAMIC, 1: DYNAMIC}, ROWS]

    def forward(self, x, z):
        return x.flatten() + z if z.shape[0] <= 20 else z

    contract = contract_in(form, forward, *vectors((3, 4), 12), shapes=shapes)
    assert codes(contract, *vectors((4, 5), 20)) == []
    assert codes(contract, *vectors((3, 7), 21)) in (["range"], ["guard"])


def branches(self, a, b):
    n, m = a.shape[0], b.shape[0]
    return a.sum() + b.sum() if n % 4 == 0 and m != 5 and n < m else a.sum()


@every_form
def test_branches_on_sizes(form):
    contract = contract_in(form, branches, *vectors(4, 9), shapes=[ROWS, ROWS])
    for n, m in itertools.product(range(1, 14), repeat=2):
        valid = n % 4 == 0 and m != 5 and n < m
        assert (codes(contract, *vectors(n, m)) == []) == valid
    assert problems(contract, *vectors(6, 9)) == [("guard", "a")]


def test_a_guard_says_where_its_sizes_came_from():
    program = exported(branches, *vectors(4, 9), shapes=[ROWS, ROWS])
    contract = ek.InputContract.from_program(program)
    n, m = contract.dims
    assert error_text(contract.check, *vectors(8, 7)).endswith(
        f"the program needs {n} < {m}, but {n} is 8 (from axis 0 of a) "
        f"and {m} is 7 (from axis 0 of b)"
    )


def test_guards_hold_without_example_inputs():
    program = exported(branches, *vectors(4, 9), shapes=[ROWS, ROWS])
    program.example_inputs = None
    assert codes(ek.InputContract.from_program(program), *vectors(6, 9)) == ["guard"]


@every_form
def test_guards_on_nested_variadic_and_int_inputs(form):
    def forward(self, batch, *rest, n):
        first, second = batch["image"][0], rest[0]
        return first + n if first.shape[0] < second.shape[0] and n % 2 == 0 else second

    contract = contract_in(
        form,
        forward,
        {"image": vectors(3)},
        *vectors(5),
        kwargs={"n": 4},
        shapes={"batch": {"image": [ROWS]}, "rest": (ROWS,), "n": DYNAMIC},
    )
    assert codes(contract, {"image": vectors(4)}, *vectors(9), n=0) == []
    assert problems(contract, {"image": vectors(9)}, *vectors(4), n=3) == [
        ("guard", "rest_0"),
        ("guard", "n"),
    ]


@pytest.mark.parametrize("form", ["live", "strict", "loaded"])
def test_a_sliced_example_binds_no_caller(form):
    contract = contract_in(form, double, torch.ones(4, 10)[:, :7], shapes=[[DYNAMIC, DYNAMIC]])
    assert codes(contract, torch.ones(3, 5)) == []
    assert codes(contract, torch.ones(3, 10)) == []


@pytest.mark.parametrize("hint", [Dim.AUTO, Dim.DYNAMIC])
def test_the_assumed_bound_admits_one_unless_strict(hint):
    program = exported(double, *vectors(3), shapes=[{0: hint}])
    contract = ek.InputContract.from_program(program)
    strict = ek.InputContract.from_program(program, strict=True)
    assert [codes(contract, *vectors(n)) for n in range(3)] == [["range"], [], []]
    assert [codes(strict, *vectors(n)) for n in range(3)] == [["range"], ["range"], []]


@pytest.mark.parametrize("form", ["live", "strict", "decomposed"])
@pytest.mark.parametrize("least", [0, 1, 2, 3])
def test_a_named_bound_is_kept(form, least):
    contract = contract_in(form, double, *vectors(5), shapes=[{0: Dim("b", min=least)}])
    assert contract.dims == {"b": ek.DimRange("b", least, None)}
    assert [n for n in range(5) if not codes(contract, *vectors(n))] == list(range(least, 5))


def test_a_range_names_its_dim():
    contract = contract_of(double, *vectors(5), shapes=[{0: Dim("tokens", max=9)}])
    assert contract.violations(*vectors(10)) == (
        ek.Violation(
            "range",
            "a",
            0,
            ek.DimRange("tokens", 0, 9),
            10,
            "axis 0 is 10, but tokens must be between 0 and 9",
        ),
    )


@pytest.mark.parametrize("name", ["max", "Tensor", "args", "v0", "größe"])
def test_a_dim_name_is_never_code(name):
    contract = contract_of(double, *vectors(5), shapes=[{0: Dim(name, max=9)}])
    assert list(contract.dims) == [name]
    assert [codes(contract, *vectors(n)) for n in (9, 10)] == [[], ["range"]]


@pytest.mark.parametrize("finish", [lambda program: program, reloaded])
def test_conditions_on_values_stay_in_the_graph(finish):
    def forward(self, x):
        count = x.sum().item()
        torch._check(count >= 3)
        torch._check(count <= x.shape[0])
        return torch.zeros(count)

    program = exported(forward, torch.ones(5, dtype=torch.int64), shapes=[ROWS])
    contract = ek.InputContract.from_program(finish(program))
    zeros = torch.zeros(4, dtype=torch.int64)
    assert len(contract.dims) == 1
    assert codes(contract, zeros) == []
    with pytest.raises(RuntimeError, match="assertion failed"):
        ek.checked_module(program)(zeros)


@pytest.mark.parametrize(
    "guard",
    [
        "__import__('os').system('exit 1') == 0",
        "L['a'].sum() > 0",
        "L['other'].size()[0] == 3",
        "L['a'].size()[7] == 3",
        "G['limit'] > L['a'].size()[0]",
        "frobnicate(L['a'].size()[0]) == 3",
        "L['a'].size()[0] <",
        "9**9**9 > L['a'].size()[0]",
    ],
)
def test_a_condition_that_is_not_understood_is_refused(guard):
    program = exported(double, *vectors(3), shapes=[ROWS])
    program._guards_code.append(guard)
    with pytest.raises(ek.UnsupportedError, match="cannot understand the size condition"):
        ek.InputContract.from_program(program)


def test_a_size_that_is_known_only_through_the_example_s_base_is_still_checked():
    program = exported(double, *vectors(4), shapes=[ROWS])
    base = "L['a']._base.size()[0]"
    program._guards_code += [f"{base} % 2 == 0", f"{base} == L['a'].size()[0]"]
    assert codes(ek.InputContract.from_program(program), *vectors(3)) == ["guard"]


terms = st.recursive(
    st.sampled_from(["n", "m"]),
    lambda inner: st.one_of(
        st.builds("({} {} {})".format, inner, st.sampled_from("+-*"), inner),
        st.builds(
            "({} {} {})".format, inner, st.sampled_from(["+", "*", "//", "%"]), st.integers(2, 4)
        ),
        st.builds("torch.sym_max({}, {})".format, inner, st.integers(3, 6)),
    ),
    max_leaves=3,
)
comparisons = st.builds(
    "{} {} {}".format,
    terms,
    st.sampled_from(["==", "!=", "<", "<=", ">", ">="]),
    terms | st.integers(0, 12),
)


@examples(40)
@given(
    comparisons,
    st.integers(2, 8),
    st.integers(2, 8),
    st.sampled_from(["live", "loaded", "deferred"]),
)
def test_the_verdict_is_that_of_brute_force(condition, n, m, form):
    """A call is accepted exactly when eager takes the branch that was traced."""
    taken = eval(f"lambda n, m: {condition}", {"torch": torch})

    def forward(self, a, b):
        return a.sum() + b.sum() if taken(a.shape[0], b.shape[0]) else a.sum() - b.sum()

    options, finish = FORMS[form]
    try:
        program = finish(exported(forward, *vectors(n, m), shapes=[{0: Dim.AUTO}] * 2, **options))
    except Exception:  # torch cannot export or load every condition.
        assume(False)
    contract = ek.InputContract.from_program(program)
    for sizes in itertools.product(range(2, 10), repeat=2):
        assert (codes(contract, *vectors(*sizes)) == []) == (taken(*sizes) == taken(n, m))


@functools.cache
def program_with_every_kind_of_size():
    def forward(self, a, b, c, scale):
        return a.sum() + b.sum() + c.sum() * scale if a.shape[1] % 2 == 0 else None

    n = Dim("n", min=2, max=4)
    shapes = [{0: n, 1: Dim.AUTO}, {0: 2 * n}, {0: 3 * Dim("m", min=1, max=3)}, None]
    return exported(forward, torch.ones(3, 4), torch.ones(6, 2), torch.ones(6), 2, shapes=shapes)


@examples(100)
@given(st.sets(st.sampled_from(CODES), max_size=4), st.data())
def test_ignoring_codes_drops_their_violations_and_no_others(ignore, data):
    def usually(good, *bad):
        return data.draw(st.sampled_from([good] * 3 * len(bad) + list(bad)))

    rows = usually(3, 2, 5)
    call = (
        torch.ones(rows, usually(4, 3), dtype=usually(torch.float32, torch.int64)),
        torch.ones(usually((2 * rows, 2), (7, 2), (2 * rows, 3), (2 * rows,))),
        torch.ones(usually(6, 4, 12), device=usually("cpu", "meta")),
        usually(2, 3),
    )
    program = program_with_every_kind_of_size()
    everything = problems(ek.InputContract.from_program(program), *call)
    contract = ek.InputContract.from_program(program, ignore=ignore)
    assert problems(contract, *call) == [each for each in everything if each[0] not in ignore]


@pytest.mark.parametrize(("code", "rows", "other"), [("size", 3, 7), ("range", 5, 10)])
def test_a_tolerated_call_does_not_need_the_explainer(code, rows, other):
    contract = ek.InputContract.from_program(program_with_every_kind_of_size(), ignore=[code])
    call = (torch.ones(rows, 4), torch.ones(other, 2), torch.ones(6), 2)
    assert checker_of(contract).accept(call, {}) == call
