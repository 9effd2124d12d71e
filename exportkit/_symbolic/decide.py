"""Deciding whether any sizes meet some conditions, with a proof if none do.

The conditions become polynomials (`constraints.py`). If the linear solver finds no values for
those, there are none. If its values are no real solution, because it missed a choice or got a
product wrong, the case is split in smaller ones. Without products that ends after the choices are
made. With them it ends if the dims are bounded, though perhaps not within the work that is allowed.

A condition on floats has no polynomial. Its dims are split until interval bounds settle it.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress

from exportkit._symbolic.cases import SearchCase, value_at
from exportkit._symbolic.constraints import (
    Choice,
    Constraints,
    NoConstraints,
    Translator,
    with_value,
)
from exportkit._symbolic.expressions import Expr, conjuncts, holds, symbols
from exportkit._symbolic.intervals import ANY, FALSE, TRUE, Interval, bounds
from exportkit._symbolic.linear import Undecided, Values, Work, solve_linear
from exportkit._symbolic.search import Sizes, tied_groups

_THOROUGH = 20_000_000
"""The steps that all the questions to one `SizeRegion` may take. A million take about a second."""

_LEAST_STEPS = 20_000
"""What a question may still take when earlier ones have used up the allowance."""

_STEPS_TO_SHRINK = 200_000
_STEPS_PER_LINEAR_SOLUTION = 5_000


class SizeRegion:
    """The sizes that lie in some ranges and meet some conditions.

    A question raises `Undecided` if it can neither find sizes nor prove that there are none.
    """

    def __init__(
        self, ranges: Mapping[str, Interval], tests: Iterable[Expr], work: Work | None = None
    ) -> None:
        self.ranges = ranges
        self.tests = dict.fromkeys(part for test in tests for part in conjuncts(test))
        self._work = work or Work(_THOROUGH)
        self._work.spent += len(ranges) + 5 * len(self.tests)
        self._groups = tied_groups(list(self.tests), symbols, ranges)
        self._points: dict[int, Sizes | None] = {}

    def given(self, *tests: Expr) -> SizeRegion:
        """The part of the region that meets these too. It shares this one's allowance of work."""
        return SizeRegion(self.ranges, [*self.tests, *tests], self._work)

    def with_dim(self, name: str, limits: Interval) -> SizeRegion:
        return SizeRegion({**self.ranges, name: limits}, self.tests, self._work)

    def point(self, dims: Iterable[str] | None = None) -> Sizes | None:
        """Small sizes in the region, or None. With `dims`, only those and the dims tied to them."""
        return self._completed({}) if dims is None else self._question(dims).smallest()

    def is_empty(self) -> bool:
        """Whether it is proved that no sizes lie in it. This never raises `Undecided`."""
        with suppress(Undecided):
            return self._question(self.ranges).any() is None
        return False

    def counterexample(self, test: Expr) -> Sizes | None:
        """Small sizes in the region at which a test does not hold, or None if it always does."""
        found = None if self._states(test) else self._question(symbols(test), test).smallest()
        return None if found is None else self._completed(found)

    def implies(self, test: Expr) -> bool:
        """Whether a test is proved to hold throughout. This never raises `Undecided`."""
        with suppress(Undecided):
            return self._states(test) or self._question(symbols(test), test).any() is None
        return False

    def _states(self, test: Expr) -> bool:
        return test is True or test in self.tests

    def _question(self, dims: Iterable[str], failing: Expr = False) -> _Question:
        """The search for sizes that fail a test, among these dims and those tied to them."""
        wanted = set(dims)
        near = [group for group in self._groups if not group[0] or wanted.intersection(group[0])]
        ranges = {dim: self.ranges[dim] for tied, _ in near for dim in tied}
        outcomes = [(failing, False), *((test, True) for _, tests in near for test in tests)]
        return _Question(ranges, outcomes, self._work)

    def _completed(self, found: Sizes) -> Sizes | None:
        """These sizes of some groups of dims, with sizes for all the other groups."""
        for index, (dims, tests) in enumerate(self._groups):
            if dims and dims[0] in found:
                continue
            if index not in self._points:
                ranges, outcomes = {x: self.ranges[x] for x in dims}, [(x, True) for x in tests]
                self._points[index] = _Question(ranges, outcomes, self._work).smallest()
            if (point := self._points[index]) is None:
                return None
            found = {**found, **point}
        return {dim: found[dim] for dim in self.ranges}


class _Question:
    """The search for sizes at which each of some tests holds, or does not, as it is told."""

    def __init__(
        self, ranges: Mapping[str, Interval], outcomes: Sequence[tuple[Expr, bool]], work: Work
    ) -> None:
        self._ranges, self._outcomes, self._work = ranges, outcomes, work
        work.allowed = max(work.allowed, work.spent + _LEAST_STEPS)
        translator = Translator(ranges, work)
        self._constraints: Constraints = []
        self._untranslated: list[tuple[Expr, bool]] = []
        for test, outcome in outcomes:
            try:
                self._constraints += translator.outcome(test, outcome)
            except (NoConstraints, ArithmeticError, RecursionError):
                self._untranslated.append((with_value(test), outcome))
        self._constraints += translator.definitions
        self._box, self._period = translator.box, translator.period
        self._kept = dict.fromkeys(dim for test, _ in self._untranslated for dim in symbols(test))

    def any(self, within: Mapping[str, Interval] | None = None) -> Sizes | None:
        box = {**self._box, **(within or {})}
        if any(low > high for low, high in box.values()):
            return None
        pending = [iter([SearchCase(box).given(self._constraints)])]
        try:
            while pending:
                case = next(pending[-1], None)
                if case is None:
                    pending.pop()
                elif isinstance(outcome := self._examine(case), dict):
                    return outcome
                else:
                    pending.append(outcome)
        except (OverflowError, RecursionError):  # A bound has outgrown floats, or the stack.
            raise Undecided from None
        return None

    def smallest(self) -> Sizes | None:
        """Like `any`, but with sizes as near to 1 as a little more work can bring them."""
        if (best := self.any()) is None:
            return None
        shared, self._work, box = self._work, Work(_STEPS_TO_SHRINK), dict(self._ranges)
        with suppress(Undecided):
            for dim in box:
                positive = {**box, dim: (max(box[dim][0], 1), box[dim][1])}
                if found := best if best[dim] > 0 else self.any(positive):
                    best, box = found, positive
            for dims in (list(box), *([dim] for dim in box)):
                low, high = 1, max((abs(best[dim]) for dim in dims), default=1)
                while low < high:
                    middle = min((low + high) // 2, 4 * low)
                    if found := self.any(_capped(box, dims, middle)):
                        best, high = found, middle
                    else:
                        low = middle + 1
                box = _capped(box, dims, high)
        shared.spent += self._work.spent
        return best

    def _examine(self, case: SearchCase) -> Sizes | Iterator[SearchCase]:
        """Sizes in the case, or else the smaller cases in which any must lie."""
        self._work.spend(len(case.box) + len(case.solved) + 20)
        if not case.simplify_(self._kept, self._work) or self._is_refuted(case.box):
            return iter(())
        if (values := self._linear_solution(case)) is None:
            return iter(())
        point = case.point(values)
        sizes = {dim: point[dim] for dim in self._ranges}
        is_inside = all(case.box[dim][0] <= size <= case.box[dim][1] for dim, size in sizes.items())
        if is_inside and all(holds(test, sizes) == outcome for test, outcome in self._outcomes):
            return sizes
        missed = next((choice for choice in case.choices if not _meets([choice], point)), None)
        if missed is not None:
            return (case.given(option, made=missed) for option in missed.options)
        return self._split(case)

    def _is_refuted(self, box: dict[str, Interval]) -> bool:
        """Whether a test that has no constraints is sure to have the wrong outcome."""
        for test, outcome in self._untranslated:
            self._work.spend(50)
            if all(box[dim][0] == box[dim][1] for dim in symbols(test)):
                if holds(test, {dim: int(box[dim][0]) for dim in symbols(test)}) != outcome:
                    return True
            elif bounds(test, box) == (FALSE if outcome else TRUE):
                return True
        return False

    def _linear_solution(self, case: SearchCase) -> Values | None:
        """Where there are products to split, a solution that would take long is left out."""
        if not case.products():
            return solve_linear(case.linear_rows(), self._work)
        work = Work(_STEPS_PER_LINEAR_SOLUTION)
        try:
            return solve_linear(case.linear_rows(), work)
        except Undecided:
            return {}
        finally:
            self._work.spend(work.spent)

    def _split(self, case: SearchCase) -> Iterator[SearchCase]:
        """Split the range of a variable that the linear solver cannot follow."""
        widths = {variable: high - low for variable, (low, high) in case.box.items()}
        factors = [str(atom) for atoms in case.products() for atom in atoms]
        # A product is linear once one factor is fixed, but intervals need all their dims narrow.
        widest = sorted(self._kept, key=widths.__getitem__)[-1:]
        if not (candidates := list(filter(widths.get, [*factors, *widest]))):
            raise Undecided
        variable = min(candidates, key=widths.__getitem__)
        is_periodic = 1 < self._period < widths[variable] and variable not in self._kept
        if is_periodic and not variable.startswith("%"):
            # With `n = 8*k + 3`, a product that has `n` in it is simpler when divided by 8.
            for rest in range(self._period):
                smaller = case.given([])
                smaller.box[f"%{variable}"] = ANY
                smaller.replace_(variable, {(f"%{variable}",): self._period, (): rest})
                yield smaller
            return
        for half in _halves(case.box[variable]):
            smaller = case.given([])
            smaller.box[variable] = half
            yield smaller


def _meets(constraints: Constraints, point: dict[str, int]) -> bool:
    return all(
        any(_meets(option, point) for option in each.options)
        if isinstance(each, Choice)
        else value_at(each, point) >= 0
        for each in constraints
    )


def _halves(limits: Interval) -> tuple[Interval, Interval]:
    """Two parts of a range, the one nearer to 0 first. That is the shorter if the range is long."""
    low, high = limits
    if low < 0 <= high:
        return (0, high), (low, -1)
    if high < 0:
        (a, b), (c, d) = _halves((-high, -low))
        return (-b, -a), (-d, -c)
    middle = 2 * low + 8 if high == math.inf else min((low + high) // 2, 2 * low + 8)
    return (low, middle), (middle + 1, high)


def _capped(box: dict[str, Interval], dims: list[str], cap: int) -> dict[str, Interval]:
    return box | {dim: (max(box[dim][0], -cap), min(box[dim][1], cap)) for dim in dims}
