"""Putting the limits of many ops together, so that a contract states each only once."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from exportkit._contract.spec import ElementLimit, Stretch
from exportkit._symbolic.expressions import Condition, Expr
from exportkit._symbolic.inequalities import Prover, add


def without_implied(conditions: Iterable[Condition], prover: Prover) -> list[Condition]:
    """The conditions that neither the prover nor the others imply.

    Of equal ones, the one with a table's rows as its reason stays, since a user knows that table.
    """
    distinct: dict[Expr, Condition] = {}
    for condition in sorted(conditions, key=lambda each: not each.reason.startswith("the rows")):
        distinct.setdefault(condition.expr, condition)
    kept = list(distinct.values())
    for condition in reversed(list(kept)):
        if prover.given(each.expr for each in kept if each is not condition).proves(condition.expr):
            kept.remove(condition)
    return kept


class ElementLimits:
    """One limit for each input, and for each stretch of one, as narrow as all that were added."""

    def __init__(self, prover: Prover) -> None:
        self._prover = prover
        self._limits: dict[str, dict[Stretch | None, ElementLimit]] = {}

    def add(self, limits: Iterable[ElementLimit], even_if_empty: bool = False) -> bool:
        """Add all of the limits, or none of them if they would leave an element with no value."""
        changed: dict[str, dict[Stretch | None, ElementLimit]] = {}
        for limit in limits:
            own = changed.setdefault(limit.path, dict(self._limits.get(limit.path, {})))
            own[limit.stretch] = self._both(own.get(limit.stretch, limit), limit)
            others = own.values() if limit.stretch is None else [own.get(None, limit)]
            both = (self._both(own[limit.stretch], other) for other in others)
            if not even_if_empty and any(map(self._is_empty, both)):
                return False
        self._limits |= changed
        return True

    def limits(self, paths: Sequence[str]) -> tuple[ElementLimit, ...]:
        """The limits in the order of these paths, without those that a whole input's implies."""
        found: list[ElementLimit] = []
        for own in (self._limits[path] for path in paths if path in self._limits):
            whole = own.get(None)
            parts = (own[stretch] for stretch in sorted(filter(None, own), key=lambda s: s[:2]))
            found += [whole] if whole else []
            found += [part for part in parts if not whole or self._both(whole, part) != whole]
        return tuple(found)

    def _both(self, first: ElementLimit, second: ElementLimit) -> ElementLimit:
        """`first`, narrowed to what `second` allows too."""
        allowed = (
            each.ignore_index
            for each in (first, second)
            if self._allows(first, each.ignore_index) and self._allows(second, each.ignore_index)
        )
        both = replace(
            first, ignore_index=next(allowed, None), offsets=first.offsets or second.offsets
        )
        if second.min is not None:
            low = second.min if first.min is None else self._prover.greatest(first.min, second.min)
            if low != first.min:
                both = replace(both, min=low, min_reason=second.min_reason)
        if second.max is not None:
            high = second.max if first.max is None else self._prover.least(first.max, second.max)
            if high != first.max:
                both = replace(both, max=high, max_reason=second.max_reason)
        return both

    def _allows(self, limit: ElementLimit, value: int | None) -> bool:
        if value is None or value == limit.ignore_index:
            return value is not None
        is_above = limit.min is None or self._prover.at_most(limit.min, value)
        return is_above and (limit.max is None or self._prover.at_most(value, limit.max))

    def _is_empty(self, limit: ElementLimit) -> bool:
        if limit.offsets and limit.min is not None and self._prover.at_most(1, limit.min):
            return True
        if limit.min is None or limit.max is None:
            return False
        return self._prover.at_most(add(limit.max, 1), limit.min)
