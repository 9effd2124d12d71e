"""Generated ranges and conditions on sizes, which are small enough for brute force."""

import itertools

from hypothesis import strategies as st

from exportkit._symbolic.parse import parse


def intervals(lowest=0, widest=9):
    return st.builds(lambda a, n: (a, a + n), st.integers(lowest, 3), st.integers(0, widest))


def points(ranges):
    for point in itertools.product(*(range(low, high + 1) for low, high in ranges.values())):
        yield dict(zip(ranges, point, strict=True))


def formulas(dims):
    """As text. A divisor always has a dim or a positive number in it, so that the text parses."""
    dim, number = st.sampled_from(list(dims)), st.integers(1, 6).map(str)
    divisors = number | number | dim | st.builds("({} - {})".format, dim, number)
    forms = ["({} + {})", "({} - {})", "({}*{})", "({}*{})", "min({}, {})", "max({}, {})"]
    divisions = ["({} // {})", "({} % {})", "({} % {})", "ceil({} / {})", "trunc({} / {})"]
    rare = ["abs({})", "trunc(1.5*float({}))", "floor(sqrt(abs({})))"]
    return st.recursive(
        dim | dim | number,
        lambda inner: (
            st.builds(str.format, st.sampled_from(forms), inner, inner)
            | st.builds(str.format, st.sampled_from(forms), inner, dim)
            | st.builds(str.format, st.sampled_from(divisions), inner, divisors)
            | st.builds(str.format, st.sampled_from(rare), inner)
        ),
        max_leaves=4,
    )


def condition_texts(dims):
    relations = st.sampled_from(["<=", "<=", ">=", "!=", "==", "<", ">"])
    sides = formulas(dims), relations, formulas(dims) | st.integers(0, 24).map(str)
    compared = st.builds("{} {} {}".format, *sides)
    divisible = st.builds("{} % {} == 0".format, formulas(dims), st.integers(2, 4))
    simple = compared | divisible
    joined = st.sampled_from(["{} or {}", "{} and {}", "not ({} and {})"])
    return simple | simple | st.builds(str.format, joined, simple, simple)


def conditions(dims):
    return condition_texts(dims).map(parse)
