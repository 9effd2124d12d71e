import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from exportkit._symbolic.expressions import apply, evaluate, holds, render
from exportkit._symbolic.inequalities import Prover, add, multiply, subtract
from exportkit._symbolic.parse import parse
from tests.support.properties import examples

formulas = st.recursive(
    st.sampled_from("nm") | st.integers(-6, 9),
    lambda inner: (
        st.builds(apply, st.sampled_from(["+", "+", "*", "min", "max"]), inner, inner)
        | st.builds(apply, st.sampled_from(["//", "%"]), inner, st.integers(1, 4))
        | st.builds(lambda left, right: apply("+", left, apply("*", -1, right)), inner, inner)
    ),
    max_leaves=6,
)
intervals = st.builds(lambda low, width: (low, low + width), st.integers(-3, 3), st.integers(0, 8))
facts = st.builds(apply, st.sampled_from(["<=", "<", "==", "!=", ">"]), formulas, formulas)


@examples(400)
@given(formulas, formulas, intervals, intervals, st.lists(facts, max_size=2))
def test_the_prover_agrees_with_brute_force(left, right, n, m, conditions):
    prover = Prover({"n": n, "m": m}, conditions)
    condition, proved = prover.condition(left, right), prover.at_most(left, right)
    formulas = [f(left, right) for f in (add, subtract, multiply, prover.least, prover.greatest)]
    for point in itertools.product(range(n[0], n[1] + 1), range(m[0], m[1] + 1)):
        sizes = dict(zip("nm", point, strict=True))
        if all(holds(test, sizes) for test in conditions):
            a, b = evaluate(left, sizes), evaluate(right, sizes)
            assert holds(condition, sizes) == (a <= b)
            assert a <= b or not proved
            values = [evaluate(formula, sizes) for formula in formulas]
            assert values == [a + b, a - b, a * b, min(a, b), max(a, b)]


@pytest.mark.parametrize(
    ("left", "right", "simplest"),
    [
        ("n + 1", "39", "n <= 38"),
        ("2*n - 2", "78", "n <= 40"),
        ("(n - 1) // 4", "9", "n <= 40"),
        ("n - 1", "m - 1", "n <= m"),
        ("7", "m - 1", "m >= 8"),
        ("n + m - 1", "15", "m + n <= 16"),
        ("min(n, 50)", "9", "n <= 9"),
        ("min(n - 1, 9)", "9", "True"),
        ("n", "n*m", "True"),
        ("n // 2", "n", "True"),
        ("n + 1", "n", "False"),
    ],
)
def test_a_condition_is_written_simply(left, right, simplest):
    prover = Prover({"n": (0, 1000), "m": (1, 1000)})
    assert render(prover.condition(parse(left), parse(right))) == simplest
