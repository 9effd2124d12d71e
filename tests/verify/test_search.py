"""The sizes that `verify` tries and the conditions that it draws, against known truths."""

import itertools
import math
from dataclasses import replace
from operator import mul

import pytest
from hypothesis import given
from hypothesis import strategies as st

from exportkit._contract.plan import Plan, ranges_of
from exportkit._contract.spec import Dimension, NamedArgument, Spec, TensorLeaf
from exportkit._symbolic.expressions import Condition, holds, render
from exportkit._symbolic.parse import parse
from exportkit._verify.checks import RunFailure
from exportkit._verify.explore import Budget, Exploration
from exportkit._verify.narrow import narrowed_spec, separating_conditions
from tests.support.properties import examples


def spec_of(dims, *conditions):
    return Spec(
        (NamedArgument("x", False, TensorLeaf("float32", "cpu", "strided", tuple(dims))),),
        dims=tuple(Dimension(name, 0, None) for name in dims),
        conditions=tuple(Condition(parse(text)) for text in conditions),
    )


def accepts(spec, sizes):
    in_range = all(low <= sizes[dim] <= high for dim, (low, high) in ranges_of(spec).items())
    return in_range and all(holds(condition.expr, sizes) for condition in spec.conditions)


def explore(spec, truth, example):
    """The conditions drawn for a program that is right where `truth` holds, and the trials."""

    def failure_at(sizes):
        assert accepts(spec, sizes)
        return None if eval(truth, {}, sizes) else RunFailure(None, None, "wrong")

    exploration = Exploration(Plan(spec), Budget(600, 1, 5000), failure_at, lambda sizes: 0)
    exploration.run(example)
    trials = exploration.trials.values()
    agreed = [trial.sizes for trial in trials if not trial.failure]
    failed = [trial.sizes for trial in trials if trial.failure]
    return separating_conditions(agreed, failed, example), trials


@examples(50)
@given(st.integers(1, 5), st.integers(6, 600), st.sampled_from([1, 2, 8]))
def test_limits_are_exact(low, high, step):
    spec = spec_of("n", f"n % {step} == 0")
    truth = f"{low * step} <= n < {(high + 1) * step}"
    tests, trials = explore(spec, truth, {"n": 6 * step})
    assert ranges_of(narrowed_spec(spec, tests)) == {"n": (low * step, high * step)}
    assert len(trials) < 50


@pytest.mark.parametrize("example", [{"a": 4, "b": 6}, {"a": 5, "b": 5}], ids=str)
@pytest.mark.parametrize(
    "truth",
    [
        "a <= 20 and b <= 31",
        "a + b <= 37",
        "a * b <= 37",
        "a <= b",
        "a != 1",
        "a != 1 or b != 1",
        "a >= 1 and b >= 2",
        "a <= 7 or a >= 19",
    ],
)
def test_the_narrowed_contract_is_the_truth(truth, example):
    tests, _ = explore(spec_of("ab"), truth, example)
    spec = narrowed_spec(spec_of("ab"), tests)
    for a, b in itertools.product(range(41), repeat=2):
        sizes = {"a": a, "b": b}
        assert accepts(spec, sizes) == eval(truth, {}, sizes), (sizes, set(map(render, tests)))


@examples(100)
@given(st.dictionaries(st.tuples(*[st.integers(0, 4)] * 3), st.booleans(), min_size=1))
def test_any_verdicts_are_told_apart(verdicts):
    points = [(dict(zip("abc", point, strict=True)), ok) for point, ok in verdicts.items()]
    agreed, failed = ([sizes for sizes, ok in points if ok is side] for side in (True, False))
    spec = narrowed_spec(
        spec_of("abc"), separating_conditions(agreed, failed, example=points[0][0])
    )
    assert [accepts(spec, sizes) for sizes, _ in points] == list(verdicts.values())


def test_a_budget_that_stops_only_dims_that_grow_together_is_reported():
    spec = replace(spec_of("ab"), dims=(Dimension("a", 0, 64), Dimension("b", 0, 64)))
    exploration = Exploration(
        Plan(spec), Budget(600, 1000, 5000), lambda sizes: None, lambda s: s["a"] * s["b"]
    )
    exploration.run({"a": 2, "b": 3})
    assert {(64, 3), (2, 64)} <= exploration.trials.keys()
    assert exploration.cut_short == {"a": "max_bytes", "b": "max_bytes"}


@examples(40)
@given(st.tuples(*[st.integers(2, 40)] * 4), st.integers(0, 2000), st.sampled_from([min, max, mul]))
def test_a_search_is_cut_short_exactly_if_the_budget_kept_it_from_a_size(numbers, room, cost):
    a, b, more_a, more_b = numbers
    spec = replace(
        spec_of("ab"), dims=(Dimension("a", 0, a + more_a), Dimension("b", 0, b + more_b))
    )

    def search(max_bytes):
        budget = Budget(math.inf, max_bytes, 5000)
        found = Exploration(Plan(spec), budget, lambda s: None, lambda s: cost(*s.values()))
        found.run({"a": a, "b": b})
        return found

    limited, free = search(room), search(math.inf)
    assert not free.cut_short
    assert bool(limited.cut_short) == bool(free.trials.keys() - limited.trials.keys())
