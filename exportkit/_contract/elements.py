"""The values of an `ElementLimit`: at given sizes, and as a user is shown them."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import reduce

from exportkit._contract.spec import ElementLimit
from exportkit._symbolic.expressions import UNDEFINED, Expr, evaluate, render, symbols
from exportkit._symbolic.inequalities import Prover
from exportkit._symbolic.intervals import Interval

_FAR = 2**62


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
