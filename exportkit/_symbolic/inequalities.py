"""Proving that one size is at most another, and writing that as a simple condition if it is not so.

Both work on the difference of the two sides, as a polynomial. They are quick enough to run for
every op of a graph. A proof is always right, but a true inequality may find none; `decide.py` tries
harder.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping

from exportkit._symbolic.expressions import Expr, Op, apply, conjuncts, is_whole
from exportkit._symbolic.intervals import ANY, FALSE, TRUE, Interval, bounds
from exportkit._symbolic.polynomials import Terms, combined, difference, expression_of, terms_of

_MAX_SPLITS = 6


def add(*operands: Expr) -> Expr:
    """The sum, with like terms combined."""
    return expression_of(combined(*((1, terms_of(operand)) for operand in operands)))


def subtract(left: Expr, right: Expr) -> Expr:
    return expression_of(difference(left, right))


def multiply(left: Expr, right: Expr) -> Expr:
    return expression_of(terms_of(apply("*", left, right)))


def equal(left: Expr, right: Expr) -> Expr:
    """The test `left == right`, without the terms that both sides have."""
    gap = difference(left, right).items()
    sides = ({atoms: n * sign for atoms, n in gap if n * sign > 0} for sign in (1, -1))
    return apply("==", *map(expression_of, sides))


def join(name: str, tests: Iterable[Expr]) -> Expr:
    """The `and` or the `or` of some tests, without repeats and without constants."""
    deciding = name == "or"
    nested = (test.args if isinstance(test, Op) and test.name == name else [test] for test in tests)
    parts = [part for group in nested for part in group]
    if any(part is deciding for part in parts):
        return deciding
    kept = tuple(dict.fromkeys(part for part in parts if not isinstance(part, bool)))
    return Op(name, kept) if len(kept) > 1 else kept[0] if kept else not deciding


def within(name: str, limits: Interval) -> Expr:
    """The test of whether a symbol lies in a range."""
    ends = zip((">=", "<="), limits, strict=True)
    return join("and", (apply(sign, name, int(end)) for sign, end in ends if abs(end) < math.inf))


class Prover:
    """Reasons about whole numbers whose symbols lie in these ranges and meet these conditions."""

    def __init__(self, ranges: Mapping[str, Interval], conditions: Iterable[Expr] = ()) -> None:
        self.ranges = dict(ranges)
        self._conditions = [part for test in conditions for part in conjuncts(test)]
        self._facts: list[Terms] = []
        self._known: dict[tuple[Expr, Expr], bool] = {}
        for test in self._conditions:
            for low, high in _inequalities(test):
                self._learn(low, high)

    def given(self, conditions: Iterable[Expr]) -> Prover:
        """A prover that knows these conditions too."""
        return Prover(self.ranges, [*self._conditions, *conditions])

    def at_most(self, left: Expr, right: Expr) -> bool:
        """Whether `left <= right` is proved."""
        if not isinstance(left, str | Op) and not isinstance(right, str | Op):
            return left <= right
        if (left, right) not in self._known:
            whole = is_whole(left) and is_whole(right)
            self._known[left, right] = whole and self._proves(difference(right, left), _MAX_SPLITS)
        return self._known[left, right]

    def proves(self, test: Expr) -> bool:
        """Whether a condition is proved to hold."""
        if test in self._conditions or bounds(test, self.ranges) == TRUE:
            return True
        match test:
            case Op("and", parts):
                return all(map(self.proves, parts))
            case Op("or", parts):
                return any(map(self.proves, parts))
        pairs = list(_inequalities(test))
        return bool(pairs) and all(self.at_most(*pair) for pair in pairs)

    def least(self, left: Expr, right: Expr) -> Expr:
        if self.at_most(left, right):
            return left
        return right if self.at_most(right, left) else apply("min", left, right)

    def greatest(self, left: Expr, right: Expr) -> Expr:
        if self.at_most(right, left):
            return left
        return right if self.at_most(left, right) else apply("max", left, right)

    def condition(self, left: Expr, right: Expr) -> Expr:
        """A test that holds exactly when `left <= right`: `n <= 38` for `n + 1 <= 39`."""
        return self._condition(difference(right, left), _MAX_SPLITS)

    def _learn(self, low: Expr, high: Expr) -> None:
        fact = difference(high, low)
        match solved(fact):
            case Op("<=" | ">=" as relation, (str(name), int(limit))):
                least, most = self.ranges.get(name, ANY)
                is_upper = relation == "<="
                self.ranges[name] = (
                    (least, min(most, limit)) if is_upper else (max(least, limit), most)
                )
            case _:
                self._facts.append(fact)

    def _proves(self, terms: Terms, splits: int) -> bool:
        """Whether the polynomial is never negative."""
        if self._is_evident(terms) or any(
            self._is_evident(combined((1, terms), (-1, fact)))
            for fact in self._facts
            if not (fact.keys() - {()}).isdisjoint(terms)
        ):
            return True
        if not splits:
            return False
        if cases := _cases(terms):
            name, parts = cases
            results = (self._proves(part, splits - 1) for part in parts)
            return all(results) if name == "and" else any(results)
        undivided = _undivided(terms)
        return undivided is not None and self._proves(undivided, splits - 1)

    def _is_evident(self, terms: Terms) -> bool:
        if bounds(expression_of(terms), self.ranges)[0] >= 0:
            return True
        if all(len(atoms) < 2 for atoms in terms):
            return False
        # `n*m - n` has no negative coefficient once each atom is counted from its least value.
        lows = {atom: bounds(atom, self.ranges)[0] for atoms in terms for atom in atoms}
        if -math.inf in lows.values():
            return False
        products = (
            apply("*", factor, *(apply("+", atom, int(lows[atom])) for atom in atoms))
            for atoms, factor in terms.items()
        )
        shifted = combined(*((1, terms_of(product)) for product in products))
        return all(factor >= 0 and set(atoms) <= lows.keys() for atoms, factor in shifted.items())

    def _condition(self, terms: Terms, splits: int) -> Expr:
        if self._proves(terms, splits):
            return True
        if self._proves(combined((-1, terms), (-1, {(): 1})), splits):
            return False
        if splits and (cases := _cases(terms)):
            return join(cases[0], [self._condition(part, splits - 1) for part in cases[1]])
        if splits and (undivided := _undivided(terms)) is not None:
            return self._condition(undivided, splits - 1)
        test = solved(terms)
        return False if bounds(test, self.ranges) == FALSE else test


def _inequalities(test: Expr) -> Iterator[tuple[Expr, Expr]]:
    """The pairs `low <= high` that together say what a comparison of whole numbers does."""
    match test:
        case Op("<=" | "<" | ">=" | ">" | "==" as name, sides) if all(map(is_whole, sides)):
            low, high = reversed(sides) if name[0] == ">" else sides
            yield (low if name[-1] == "=" else apply("+", low, 1)), high
            if name == "==":
                yield high, low


def _cases(terms: Terms) -> tuple[str, list[Terms]] | None:
    """The polynomials with each operand in place of a `min` or `max`.

    The original is not negative if all of them are not (`"and"`), or if one is not (`"or"`).
    """
    found = []
    for atoms, factor in terms.items():
        match atoms:
            case (Op("min" | "max" as name, operands),):
                rest = combined((1, terms), (-factor, {atoms: 1}))
                parts = [combined((1, rest), (factor, terms_of(operand))) for operand in operands]
                found.append(("and" if (name == "min") == (factor > 0) else "or", parts))
    return min(found, key=lambda each: each[0], default=None)


def _undivided(terms: Terms) -> Terms | None:
    """A polynomial with one `//` fewer, which is negative exactly where this one is."""
    for atoms, factor in terms.items():
        match atoms:
            case (Op("//", (dividend, int(divisor))),) if divisor > 0:
                rest = combined((1, terms), (-factor, {atoms: 1}))
                if rest.keys() <= {()}:
                    rest = {(): rest.get((), 0) // abs(factor)}
                elif abs(factor) != 1:
                    continue
                if factor > 0:
                    return combined((divisor, rest), (1, terms_of(dividend)))
                return combined((divisor, rest), (-1, terms_of(dividend)), (divisor - 1, {(): 1}))
    return None


def solved(terms: Terms) -> Expr:
    """`terms >= 0`, with no common factor and no minus sign before an atom."""
    varying = {atoms: factor for atoms, factor in terms.items() if atoms}
    common = math.gcd(*varying.values()) or 1
    constant = terms.get((), 0) // common
    left = {atoms: -factor // common for atoms, factor in varying.items() if factor < 0}
    right = {atoms: factor // common for atoms, factor in varying.items() if factor > 0}
    if not left:
        return apply(">=", expression_of(right), -constant)
    return apply("<=", expression_of(left), expression_of({**right, (): constant}))
