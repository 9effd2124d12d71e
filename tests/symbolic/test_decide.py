import itertools
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from exportkit._symbolic.decide import SizeRegion
from exportkit._symbolic.expressions import holds
from exportkit._symbolic.linear import Undecided, Work, solve_linear
from exportkit._symbolic.parse import parse
from tests.support.conditions import conditions, intervals, points
from tests.support.properties import examples


@examples(150)
@given(st.lists(st.tuples(*[st.integers(-9, 9)] * 3, st.integers(-30, 30)), max_size=5))
def test_the_linear_solver_agrees_with_brute_force(coefficients):
    keys = [("a",), ("b",), ("c",), ()]
    rows = [{k: n for k, n in zip(keys, row, strict=True) if n} for row in coefficients]
    rows += [{key: sign, (): 4} for key in keys[:3] for sign in (1, -1)]

    def meets(values):
        return all(sum(n * values.get(key, 0) for key, n in row.items()) >= 0 for row in rows)

    found = solve_linear(rows, Work(10**7))
    if found is None:
        grid = itertools.product(range(-4, 5), repeat=3)
        assert not any(meets(dict(zip(keys, (*point, 1), strict=True))) for point in grid)
    else:
        assert meets(found)


_ON_FLOATS = ["{} / {}", "0.1*{} - {}", "sqrt({}) + {}", "log2({} / {})", "({} / 2) % {}"]
operands = st.sampled_from(["a", "b", "c", "3"])
on_floats = st.builds(
    "{} {} {}".format,
    st.builds(str.format, st.sampled_from(_ON_FLOATS), operands, operands),
    st.sampled_from(["<=", ">", "!="]),
    operands | st.sampled_from(["0.5", "2", "2.5"]),
).map(parse)
tests_of_sizes = conditions("abc") | on_floats


@examples(100)
@given(st.tuples(*[intervals(-4)] * 3), st.lists(tests_of_sizes, max_size=3), tests_of_sizes)
def test_a_region_agrees_with_brute_force(limits, tests, goal):
    ranges = dict(zip("abc", limits, strict=True))
    inside = [sizes for sizes in points(ranges) if all(holds(test, sizes) for test in tests)]
    failing = [sizes for sizes in inside if not holds(goal, sizes)]
    region = SizeRegion(ranges, tests)
    assert region.point() in (inside or [None])
    assert region.counterexample(goal) in (failing or [None])
    if inside:
        assert region.implies(goal) == (not failing)


LARGE = {"a": (1, 1024), "b": (1, 131072), "c": (1, 4096)}


@pytest.mark.long
@pytest.mark.parametrize(
    ("known", "goal"),
    [
        ("b % 8 == 0", "b % 4 == 0"),
        ("b % 4 == 0 and b % 6 == 0", "b % 12 == 0"),
        ("b % 2 == 0 and c % 2 == 0", "b*c % 4 == 0"),
        ("b % (2*c) == 0", "b % c == 0"),
        ("b % a == 0 and c % b == 0", "c % a == 0"),
        ("b % c == 0", "c*(b // c) == b"),
        ("b % c == 0", "b >= c"),
        ("b*c % 97 == 0", "b % 97 == 0 or c % 97 == 0"),
        ("True", "(b*b + b) % 2 == 0"),
        ("True", "b*b % 4 != 3"),
        ("True", "((b + 1)//2)*((c + 1)//2) == ((b - 1)//2 + 1)*((c - 1)//2 + 1)"),
        ("True", "(b//2//2)*(c//2//3) == (b//4)*(c//6)"),
        ("True", "ceil(b / 3) == (b + 2)//3"),
        ("True", "trunc(0.5*float(b)) == b//2"),
        ("True", "(a*b + a*c) // (b + c) == a"),
        ("a*b == 8191", "a == 1"),
        ("a*b <= 8192", "a*b <= 8193"),
        ("a*b <= 8191 and a >= 2", "a*b <= 8190"),
        ("a*b*c <= 1000000", "b*c <= 1000000"),
        ("a*(b + c) <= 65536", "a*b < 65536"),
        ("b + c <= 4096", "b*c <= 2048*2048"),
        ("b <= c", "a*b <= a*c"),
        ("b <= c", "b*b <= c*c"),
        ("c*(b + c) <= 1000000", "c < 1000"),
        ("b*c >= 100000 and b <= c", "b + c >= 633"),
        ("a + b <= c and c % 8 == 0", "min(a, b) <= c // 2"),
        ("log2(c) <= 6", "c <= 64"),
    ],
)
def test_what_real_programs_need_is_proved_at_large_sizes(known, goal):
    assert SizeRegion(LARGE, [parse(known)]).counterexample(parse(goal)) is None


@pytest.mark.parametrize(
    ("known", "goal", "smallest"),
    [
        ("True", "b <= 512", (1, 513, 1)),
        ("b % 4 == 0", "b % 8 == 0", (1, 4, 1)),
        ("a <= 16", "a*b <= 8192", (16, 513, 1)),
        ("a*b == 8189", "a == 1", (19, 431, 1)),
        ("b % 4096 == 0", "b != 126976", (1, 126976, 1)),
        ("b + c <= 4096", "b*c < 2048*2048", (1, 2048, 2048)),
        ("b % 1009 == 3", "b % 127 != 5", (1, 36327, 1)),
    ],
)
def test_a_rare_counterexample_is_found_and_is_small(known, goal, smallest):
    found = SizeRegion(LARGE, [parse(known)]).counterexample(parse(goal))
    assert tuple(found.values()) == smallest


def test_sums_and_remainders_need_no_bounds():
    region = SizeRegion(
        dict.fromkeys("ab", (0, math.inf)), [parse("(a + b) % 6 == 0 and a % 3 == 0")]
    )
    assert region.implies(parse("b % 3 == 0"))
    assert region.counterexample(parse("a < 10**12")) is not None


def test_a_factor_of_both_sides_cancels_without_bounds():
    region = SizeRegion({"a": (1, math.inf), "b": (8, math.inf)}, [])
    assert region.implies(parse("a % ((b // 4)*a) != 0"))


def test_a_question_that_is_too_hard_is_not_answered():
    region = SizeRegion(dict.fromkeys("abc", (1, math.inf)), [], Work(100_000))
    fermat = parse("a*a*a + b*b*b != c*c*c")
    assert not region.implies(fermat)
    with pytest.raises(Undecided):
        region.counterexample(fermat)
    assert region.implies(parse("a + b >= 2"))


@pytest.mark.parametrize("tests", ["a == b and a != b", "a < b < c < a"])
@pytest.mark.parametrize("limits", [(1, 64), (-math.inf, math.inf)])
def test_dims_that_cancel_each_other(tests, limits):
    ranges = dict.fromkeys("abc", limits)
    assert SizeRegion(ranges, [parse(tests)]).point() is None
    found = SizeRegion(ranges, [parse("a <= b")]).counterexample(parse("a == b"))
    assert found["a"] < found["b"]
