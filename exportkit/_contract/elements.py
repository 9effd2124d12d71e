"""The values of an `ElementLimit`: at given sizes, and as a user is shown them."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from itertools import product, starmap
from typing import Any, TypeVar, cast

from exportkit._contract.spec import ElementLimit
from exportkit._errors import Violation
from exportkit._symbolic.expressions import UNDEFINED, Expr, apply, evaluate, render, symbols
from exportkit._symbolic.inequalities import Prover, join
from exportkit._symbolic.intervals import Interval, describe_range, finite
from exportkit._text import because, listed

_FAR = 2**62
_Array = TypeVar("_Array")


def range_at(limit: ElementLimit, sizes: Mapping[str, int]) -> Interval:
    low = -math.inf if limit.min is None else evaluate(limit.min, sizes)
    return low, math.inf if limit.max is None else evaluate(limit.max, sizes)


def is_overflow_bound(end: Expr | None) -> bool:
    """Whether an end is absent, or only keeps int64 from overflowing, as for `ids + 1`."""
    try:
        return end is None or abs(evaluate(end, dict.fromkeys(symbols(end), 1))) > _FAR
    except UNDEFINED:
        return False


def shown_ends(
    limits: Sequence[ElementLimit], ranges: Mapping[str, Interval]
) -> tuple[int | str | None, int | str | None]:
    """The least and the greatest value that all these limits allow, as numbers or formulas."""
    prover = Prover(ranges)

    def tightest(pick: Callable[[Expr, Expr], Expr], ends: list[Expr | None]) -> int | str | None:
        kept = [end for end in ends if end is not None and not is_overflow_bound(end)]
        if not kept:
            return None
        end = reduce(pick, kept)
        return end if isinstance(end, int) else render(end)

    low = tightest(prover.greatest, [limit.min for limit in limits])
    return low, tightest(prover.least, [limit.max for limit in limits])


def describe_limit(limit: ElementLimit) -> tuple[str, str]:
    """The elements that a limit is about, and the values that it allows."""
    low, high = shown_ends([limit], {})
    if low is None or high is None:
        allowed = f"at least {low}" if high is None else f"at most {high}"
        allowed = "any that do not overflow" if low is high else allowed
    else:
        allowed = f"between {low} and {high}"
    allowed += "" if limit.ignore_index is None else f", or {limit.ignore_index}"
    allowed += ", rising from 0" * limit.offsets
    where = limit.path
    if limit.stretch:
        axis, start, stop = limit.stretch
        span = (
            start
            if stop == (start + 1 or None)
            else f"{start or ''}:{'' if stop is None else stop}"
        )
        where += f"[{':, ' * axis}{span}]"
    reasons = dict.fromkeys(filter(None, (limit.min_reason, limit.max_reason)))
    return where, allowed + because(listed(reasons))


def stretch_of(array: _Array, limit: ElementLimit) -> _Array:
    """A view of the elements that a limit is about."""
    if limit.stretch is None:
        return array
    axis, start, stop = limit.stretch
    part: _Array = cast(Any, array)[(*[slice(None)] * axis, slice(start, stop))]
    return part


def can_both_hold(
    first: ElementLimit, second: ElementLimit, shape: Sequence[Expr], prover: Prover
) -> Expr:
    """The condition under which two limits on a tensor share a value, or share no element."""
    limits = (first, second)
    has_exception = any(limit.ignore_index is not None for limit in limits)
    if has_exception or first.min == second.min or first.max == second.max:
        return True
    ends = ((first.min, second.max), (second.min, first.max))
    shares_a_value = (prover.condition(a, b) for a, b in ends if a is not None and b is not None)
    starts: list[list[Expr]] = [[0] for _ in shape]
    stops = [[size] for size in shape]
    for axis, start, stop in filter(None, (limit.stretch for limit in limits)):
        for places, index in ((starts, start), (stops, stop)):
            if index is not None:
                places[axis].append(apply("+", shape[axis], index) if index < 0 else index)
    pairs = (pair for each in zip(stops, starts, strict=True) for pair in product(*each))
    return join("or", [join("and", shares_a_value), *starmap(prover.condition, pairs)])


def bad_element(
    limit: ElementLimit, ends: Interval, position: list[int], value: int, is_outside: bool
) -> Violation:
    """The violation for an element that lies outside the ends, or else breaks a rising order."""
    low, high = ends
    rule = "offsets must start at 0 and never decrease"
    if is_outside:
        rule = f"must be {describe_range((low, high))}"
        rule += "" if limit.ignore_index is None else f", or {limit.ignore_index}"
    reason = limit.min_reason if value < low else limit.max_reason
    subject = f"element {position} " if position else ""
    message = f"{subject}is {value}, but {rule}{because(reason)}"
    return Violation("element", limit.path, None, (finite(low), finite(high)), value, message)
