"""Narrowing a contract: finding simple conditions that refuse the sizes that failed.

Every size that agreed must meet them. A test is such a condition, as an expression over the dims.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from exportkit._contract.narrow import narrowed
from exportkit._contract.spec import Spec
from exportkit._symbolic.expressions import Condition, Expr, apply, evaluate, holds
from exportkit._symbolic.search import Sizes


def separating_conditions(
    agreed: Sequence[Sizes], failed: Sequence[Sizes], example: Sizes
) -> list[Expr]:
    """For each of `failed`, a condition that it breaks and that all of `agreed` meet."""
    if not agreed:
        return [False for _ in failed]
    ranges = [test for dim in example for test in _limits(dim, agreed)]
    chosen: list[Expr] = []
    # Failures that no bound on one dim explains come first, as their tests may cover the others.
    for sizes in sorted(failed, key=lambda sizes: bool(_broken(ranges, sizes))):
        if _broken(chosen, sizes):
            continue
        moved = [dim for dim in example if sizes[dim] != example[dim]]
        fitting = _broken(ranges, sizes) or [
            test
            for test in _broken(_candidates(sizes, moved, agreed), sizes)
            if all(holds(test, each) for each in agreed)
        ]
        chosen.append(max(fitting, key=lambda test: sum(not holds(test, each) for each in failed)))
    return [_broken(chosen, sizes)[0] for sizes in failed]


def narrowed_spec(spec: Spec, tests: Sequence[Expr]) -> Spec:
    """The spec with these conditions, which no longer ignores the codes that they have."""
    result = narrowed(spec, map(Condition, dict.fromkeys(tests)))
    changed = {"range": result.dims != spec.dims, "guard": result.conditions != spec.conditions}
    return replace(result, ignore=frozenset(code for code in spec.ignore if not changed.get(code)))


def _broken(tests: Iterable[Expr], sizes: Sizes) -> list[Expr]:
    return [test for test in tests if not holds(test, sizes)]


def _limits(measure: Expr, agreed: Sequence[Sizes]) -> tuple[Expr, Expr]:
    """The tightest lower and upper bounds on an expression that all of `agreed` meet."""
    values = [evaluate(measure, sizes) for sizes in agreed]
    return apply(">=", measure, min(values)), apply("<=", measure, max(values))


def _candidates(failed: Sizes, moved: list[str], agreed: Sequence[Sizes]) -> Iterator[Expr]:
    """Tests for a failure that no bound on one dim explains. Those that refuse least come first.

    Args:
        moved: The dims in which `failed` differs from the example.
    """
    for dim in moved:
        yield apply("!=", dim, failed[dim])
        below = max(sizes[dim] for sizes in agreed if sizes[dim] <= failed[dim])
        above = min(sizes[dim] for sizes in agreed if sizes[dim] >= failed[dim])
        yield apply("or", apply("<=", dim, below), apply(">=", dim, above))
    if len(moved) == 1:
        # Accept this size of the dim only with those sizes of the other dims at which it agreed.
        other_size = apply("!=", moved[0], failed[moved[0]])
        same = [sizes for sizes in agreed if not holds(other_size, sizes)]
        for dim in failed if same else ():
            yield from (apply("or", other_size, test) for test in _limits(dim, same))
    for dims in filter(None, (moved, list(failed))):
        tests = [apply("!=", dim, failed[dim]) for dim in dims]
        yield apply("or", *tests) if len(tests) > 1 else tests[0]
    pairs = [pair for pair in itertools.combinations(failed, 2) if not set(pair).isdisjoint(moved)]
    for first, second in pairs:
        yield from (apply(name, first, second) for name in ("!=", "<=", ">=", "<", ">"))
        yield from _limits(apply("+", first, apply("*", -1, second)), agreed)
    for dims in [*map(list, pairs), *([list(failed)] if len(failed) > 2 else [])]:
        for name in ("+", "*", "min"):
            yield from _limits(apply(name, *dims), agreed)
