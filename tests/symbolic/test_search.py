"""The search for sizes, against brute force."""

import cProfile
import itertools
import math
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

import exportkit as ek
from exportkit._contract.plan import Plan
from exportkit._contract.spec import Dimension, NamedArgument, Spec, TensorLeaf
from exportkit._symbolic.expressions import Condition, render
from exportkit._symbolic.parse import parse
from tests.support.properties import examples


def search_of(conditions, **ranges):
    tensor = TensorLeaf("float32", "cpu", "strided", tuple(ranges))
    spec = Spec(
        (NamedArgument("x", False, tensor),),
        dims=tuple(Dimension(name, *limits) for name, limits in ranges.items()),
        conditions=tuple(Condition(parse(text)) for text in conditions),
    )
    return Plan(spec).search


def smallest(search, **pins):
    return search.pick(pins, lambda: 0, start=1)


def meets(conditions, sizes):
    try:
        return all(eval(text, {}, sizes) for text in conditions)
    except ZeroDivisionError:
        return False


dims = st.sampled_from("abc")
atoms = dims | st.integers(1, 7).map(str)
terms = dims | st.builds(
    "({} {} {})".format, dims, st.sampled_from(["+", "-", "*", "//", "%"]), atoms
)
sides = terms | st.builds("({} {} {})".format, terms, st.sampled_from(["+", "*", "%"]), atoms)
tests = st.builds(
    "{} {} {}".format, sides, st.sampled_from(["==", "!=", "<", "<=", ">", ">="]), atoms
)
systems = st.lists(tests | st.builds("{} or {}".format, tests, tests), max_size=3)
limits = st.tuples(st.integers(0, 3), st.integers(3, 9))
boxes = st.fixed_dictionaries(dict.fromkeys("abc", limits))


def solutions(conditions, box):
    # In normal form, as a contract holds them: `a // a` is 1 even where `a` is 0.
    conditions = [compile(render(parse(text)), "<condition>", "eval") for text in conditions]
    points = itertools.product(*(range(low, high + 1) for low, high in box.values()))
    every = (dict(zip(box, point, strict=True)) for point in points)
    return [sizes for sizes in every if meets(conditions, sizes)]


@examples(80)
@given(systems, boxes, st.dictionaries(dims, st.integers(0, 9), max_size=2), st.integers(0, 8))
def test_picks_a_solution_whenever_there_is_one(conditions, box, pins, steps):
    valid = [sizes for sizes in solutions(conditions, box) if pins.items() <= sizes.items()]
    search = search_of(conditions, **box)
    if valid:
        assert search.pick(pins, lambda: steps, start=1) in valid
    else:
        with pytest.raises(ek.InputError):
            search.pick(pins, lambda: steps, start=1)


@examples(50)
@given(systems, boxes, st.fixed_dictionaries(dict.fromkeys("abc", st.integers(0, 9))))
def test_nearest_keeps_valid_sizes_and_mends_others(conditions, box, wanted):
    valid, found = solutions(conditions, box), search_of(conditions, **box).nearest(wanted)
    assert found in (valid or [None])
    assert (found == wanted) == (wanted in valid)


@pytest.mark.parametrize(
    "conditions",
    [
        ["a % 4096 == 0"],
        ["a >= b", "b >= c", "c >= 100000"],
        ["a == 768*b*c"],
        ["a*b == 8633", "a > 1", "b > 1"],
        ["(a + 2*b + 2*c) % 4 == 0"],
        ["a*b*c % 64 == 0", "a < b", "b < c"],
        ["a % 7 == 3", "a % 11 == 5", "a % 13 == 7"],
        ["a*a + b*b == c*c"],
        ["math.ceil(a / 3) == 50"],
    ],
    ids=" and ".join,
)
def test_unbounded_dims(conditions):
    search = search_of(conditions, **dict.fromkeys("abc", (1, None)))
    for steps in (0, 3):
        sizes = search.pick({}, lambda steps=steps: steps, start=1)
        assert meets(conditions, {**sizes, "math": math})


def test_a_long_chain_under_a_tight_bound():
    names = [f"d{index}" for index in range(12)]
    chain = [f"{low} < {high}" for low, high in itertools.pairwise(names)]
    search = search_of(chain, **dict.fromkeys(names, (1, 12)))
    assert list(search.nearest(dict.fromkeys(names, 9)).values()) == list(range(1, 13))


@pytest.mark.parametrize("test", ["{} < {}", "{} > {}"])
def test_the_work_for_a_chain_is_at_most_quadratic(test):
    def calls(length):
        names = [f"d{index}" for index in range(length)]
        chain = [test.format(*pair) for pair in itertools.pairwise(names)]
        search = search_of(chain, **dict.fromkeys(names, (1, None)))
        with cProfile.Profile() as profile:
            sizes = search.pick({}, lambda: 2, start=1)
        assert meets(chain, sizes)
        return sum(entry.callcount for entry in profile.getstats())

    assert calls(32) < 5 * calls(16)


def test_the_first_wanted_dim_moves_least():
    search = search_of(["a < b"], a=(1, None), b=(1, None))
    assert search.nearest({"a": 500, "b": 7}) == {"a": 500, "b": 501}
    assert search.nearest({"b": 7, "a": 500}) == {"a": 6, "b": 7}


def test_steps_count_valid_sizes_and_stay_small():
    by_eight = search_of(["a % 8 == 0"], a=(1, None))
    assert [by_eight.pick({}, lambda n=n: n, start=1)["a"] for n in range(3)] == [8, 16, 24]
    assert search_of(["a % 1024 == 0"], a=(1, None)).pick({}, lambda: 8, start=1) == {"a": 1024}


@pytest.mark.parametrize(
    ("conditions", "pins", "message"),
    [
        (["a % 4 == 0"], {"a": 6}, "the program needs a % 4 == 0, but a is 6"),
        ([], {"b": 10}, "b is 10, but must be between 1 and 9"),
        ([], {"c": 1}, "the contract has no dim 'c'; its dims are a and b"),
        (
            ["a < b", "a != 3"],
            {"a": 9},
            "the program needs a < b, but that cannot hold when a is 9 and b is between 1 and 9",
        ),
        (["false"], {}, "the program needs False, but that never holds"),
        (
            ["(2*a + b) % 2 == 0"],
            {"b": 3},
            "the program needs (2*a + b) % 2 == 0, but no such sizes were found where a is at "
            "least 1 and b is 3; pin more dims with sizes=",
        ),
    ],
)
def test_refusals_name_the_condition(conditions, pins, message):
    with pytest.raises(ek.InputError) as error:
        smallest(search_of(conditions, a=(1, None), b=(1, 9)), **pins)
    assert str(error.value) == f"cannot sample these sizes: {message}"


def test_needs_no_torch():
    code = "import sys, exportkit._symbolic.search; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
