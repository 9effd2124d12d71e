"""Parsing, printing, bounding and solving, each against Python's own arithmetic."""

import itertools
import math

import pytest
import sympy
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._sympy import functions
from torch.utils._sympy.printers import PythonPrinter

import exportkit as ek
from exportkit._contract.read.conditions import Recorded, make_spec
from exportkit._contract.spec import NamedArgument, TensorLeaf
from exportkit._symbolic.expressions import FUNCTIONS, evaluate, holds, render
from exportkit._symbolic.intervals import bounds
from exportkit._symbolic.parse import parse
from exportkit._symbolic.solve import candidate, solve
from tests.support.properties import examples

numbers = st.recursive(
    st.sampled_from(["n", "m"]) | st.integers(-3, 6).map("({})".format),
    lambda inner: st.one_of(
        st.builds("({} {} {})".format, inner, st.sampled_from(["+", "-", "*", "//", "%"]), inner),
        st.builds("{}({}, {})".format, st.sampled_from(["min", "max"]), inner, inner),
        st.builds("(-{})".format, inner),
        st.builds("({}**2)".format, inner),
        st.builds("math.floor({} / 4)".format, inner),
    ),
    max_leaves=6,
)
comparisons = st.builds(
    "({} {} {})".format, numbers, st.sampled_from(["==", "!=", "<", "<=", ">", ">="]), numbers
)
tests = st.recursive(
    comparisons,
    lambda inner: (
        st.builds("({} {} {})".format, inner, st.sampled_from(["and", "or"]), inner)
        | st.builds("(not {})".format, inner)
        | st.builds("({} if {} else {})".format, inner, inner, inner)
    ),
    max_leaves=3,
)


@examples(120)
@given(numbers | tests)
def test_an_expression_means_what_python_says(text):
    try:
        expr = parse(text)
    except ek.UnsupportedError as error:
        assert "zero" in str(error)
        return
    assert parse(render(expr)) == expr
    low, high = bounds(expr, {"n": (1, 4), "m": (0, math.inf)})
    for n, m in itertools.product(range(1, 5), (0, 1, 2, 7)):
        sizes = {"n": n, "m": m}
        try:
            value = eval(text, {"math": math}, sizes)
        except ZeroDivisionError:
            continue
        assert evaluate(expr, sizes) == eval(render(expr), dict(FUNCTIONS), sizes) == value
        assert low <= value <= high


N, M = sympy.symbols("n m", integer=True, positive=True)
TORCH_EXPRESSIONS = [
    3 * N + 1,
    N**2 * M - M,
    sympy.floor(N / 3),
    sympy.Piecewise((N, N < M), (M + 1, True)),
    sympy.And(N < M, sympy.Ne(N, 5)) | (N > 7),
    functions.FloorDiv(N + 1, 2),
    functions.CeilDiv(N, 3),
    functions.Mod(N, M),
    functions.PythonMod(N - 5, 3),
    functions.ModularIndexing(N, 2, 3),
    functions.Max(3, N, M),
    functions.Min(3, N),
    functions.PowByNatural(2, N),
    functions.CeilToInt(functions.IntTrueDiv(N, M)),
    functions.TruncToInt(1.5 * functions.ToFloat(N)),
    functions.RoundToInt(functions.OpaqueUnaryFn_sqrt(functions.ToFloat(N))),
]


@pytest.mark.parametrize("expr", TORCH_EXPRESSIONS, ids=str)
def test_each_of_torch_s_spellings(expr):
    for text in (sympy.srepr(expr), PythonPrinter().doprint(expr)):
        for n, m in itertools.product(range(1, 10), repeat=2):
            assert evaluate(parse(text), {"n": n, "m": m}) == expr.subs({N: n, M: m})


def test_the_remainder_of_a_float_may_pass_the_last_whole_one():
    assert bounds(parse("(n / 2) % 4"), {"n": (1, 9)})[1] >= 3.5


def test_factors_cancel():
    assert parse("(256*n) % (16*n) == 0 and n*m == n*((m*n)//n)") is True


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("n" + " + n" * 10_000, "longer than"),
        ("n" + " // 2" * 60, "nested more than"),
        ("(" * 500 + "n" + ")" * 500, "nested"),
        ("10**10**10", "too large"),
        ("1 << 10**9", "too large"),
        ("1e999", "too large"),
        ("n.real", "not a known form"),
        ("'text'", "not a known form"),
        ("max(n)", "not a known function"),
        ("n\0", "null bytes"),
    ],
    ids=lambda value: value[:12],
)
def test_refusals(text, reason):
    with pytest.raises(ek.UnsupportedError, match=reason):
        parse(text)


def test_a_costly_power_is_false_at_once():
    assert not holds(parse("2**n > 0"), {"n": 10**12})


@given(st.integers(1, 5), st.integers(-5, 5), st.sampled_from(["d", "d*d", "d*m", "d*(d + 1)"]))
def test_solving_finds_the_dim(slope, offset, term):
    size = parse(f"{slope}*{term} + {offset}")
    for d in range(20):
        assert candidate(solve(size, "d"), evaluate(size, {"d": d, "m": 3}), {"m": 3}) == d


@pytest.mark.parametrize("size", ["d // 2", "d % 3", "max(d, 4)", "d*d - 5*d"])
def test_a_size_that_does_not_fix_its_dim(size):
    assert solve(parse(size), "d") is None


def test_a_chain_of_equalities_is_not_expanded_into_one_formula():
    names = [f"s{index}" for index in range(12)]
    argument = NamedArgument("x", False, TensorLeaf("float32", "cpu", "strided", tuple(names)))
    tests = [f"{after}*{after} + {after} == {name}" for name, after in itertools.pairwise(names)]
    spec, _ = make_spec((argument,), Recorded([], [], tests, {}, {}))
    assert max(len(render(size)) for size in spec.arguments[0].value.shape) < 20
    assert len(spec.dims) - len(spec.conditions) == 1
