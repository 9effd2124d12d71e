"""One case of the search in `decide.py`, and what follows from it without splitting it."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace

from exportkit._symbolic.constraints import Choice, Constraints
from exportkit._symbolic.intervals import Interval
from exportkit._symbolic.linear import Values, Work, tightened
from exportkit._symbolic.polynomials import (
    ONE,
    Monomial,
    Terms,
    cofactor,
    combined,
    monomial_bounds,
    polynomial_bounds,
    replaced,
)

_MAX_ROUNDS = 4
"""How often the rows narrow the box. `a < b < a` would go on until the box is empty."""


@dataclass
class SearchCase:
    """A part of the sizes that are searched.

    Attributes:
        box: The range of each variable.
        rows: Polynomials that must not be negative.
        choices: Those that the case has not made yet.
        solved: Each variable that is gone from the rows, with what took its place.
    """

    box: dict[str, Interval]
    rows: list[Terms] = field(default_factory=list)
    choices: tuple[Choice, ...] = ()
    solved: tuple[tuple[str, Terms], ...] = ()

    def given(self, constraints: Constraints, made: Choice | None = None) -> SearchCase:
        """A new case that has these constraints too, in place of the choice that they came from."""
        rows = [each for each in constraints if not isinstance(each, Choice)]
        for variable, value in self.solved:
            rows = [replaced(row, variable, value) for row in rows]
        new = (each for each in constraints if isinstance(each, Choice))
        choices = (*new, *(each for each in self.choices if each is not made))
        return replace(self, box=dict(self.box), rows=self.rows + rows, choices=choices)

    def simplify_(self, kept: Collection[str], work: Work) -> bool:
        """Narrow the box and solve for variables other than `kept`. False if the case is empty."""
        while system := tightened(
            [*self.rows, *filter(None, map(self._cancelled, self.rows))], work
        ):
            self.rows, equations = system
            if not self._narrow_box(work):
                return False
            definitions = (*self._fixed(), *self._defined(equations, kept))
            self.rows = [row for row in self.rows if polynomial_bounds(row, self.box)[0] < 0]
            if not definitions:
                return True
            self.replace_(*definitions[0])
        return False

    def replace_(self, variable: str, value: Terms) -> None:
        """Put a polynomial in the place of a variable, and hold it to that variable's range."""
        rows = (*self.rows, *_rows_within((variable,), self.box))
        self.rows = [replaced(row, variable, value) for row in rows]
        self.solved += ((variable, value),)

    def products(self) -> list[Monomial]:
        return list(dict.fromkeys(atoms for row in self.rows for atoms in row if len(atoms) > 1))

    def linear_rows(self) -> Iterator[Terms]:
        """The rows, and linear bounds on the products in them, for the linear solver."""
        yield from self.rows
        monomials = dict.fromkeys(atoms for row in self.rows for atoms in row if atoms)
        monomials |= dict.fromkeys((atom,) for atoms in list(monomials) for atom in atoms)
        for atoms in monomials:
            yield from _rows_within(atoms, self.box)
        for atoms in (atoms for atoms in monomials if len(atoms) > 1):
            for part in monomials:  # `a*b*c` lies between two multiples of `a*b`.
                if (rest := cofactor(atoms, part)) and monomial_bounds(part, self.box)[0] >= 0:
                    yield from _rows_between(atoms, monomial_bounds(rest, self.box), part)

    def point(self, values: Values) -> dict[str, int]:
        """The value of every variable, given a solution of the linear rows."""
        solved_for = {atom for row in self.rows for atoms in row for atom in atoms if values}
        point = {
            variable: values.get(
                (variable,), 0 if variable in solved_for else int(min(max(low, 1), high))
            )
            for variable, (low, high) in self.box.items()
        }
        for variable, value in reversed(self.solved):
            point[variable] = value_at(value, point)
        return point

    def _narrow_box(self, work: Work) -> bool:
        for _ in range(_MAX_ROUNDS):
            before = dict(self.box)
            for row in self.rows:
                work.spend(4 * len(row))
                highs = {x: monomial_bounds(x, self.box, factor)[1] for x, factor in row.items()}
                if sum(highs.values()) < 0:
                    return False
                for atoms in filter(None, row):
                    rest = sum(high for other, high in highs.items() if other != atoms)
                    if rest < math.inf and not self._bound(atoms, row[atoms], -int(rest)):
                        return False
            if before == self.box:
                break
        return True

    def _bound(self, atoms: Monomial, factor: int, least: int) -> bool:
        """Narrow the box to where `factor*atoms >= least`. False if nothing is left."""
        for index, variable in enumerate(map(str, atoms)):
            slopes = monomial_bounds(atoms[:index] + atoms[index + 1 :], self.box, factor)
            low, high = self.box[variable]
            if slopes[0] > 0:
                low = max(low, _least_multiplier(slopes, least))
            elif slopes[1] < 0:
                high = min(high, -_least_multiplier((-slopes[1], -slopes[0]), least))
            if low > high:
                return False
            self.box[variable] = low, high
        return True

    def _fixed(self) -> Iterator[tuple[str, Terms]]:
        for variable in dict.fromkeys(str(x) for row in self.rows for atoms in row for x in atoms):
            low, high = self.box[variable]
            if low == high:
                yield variable, {(): int(low)}

    def _defined(
        self, equations: list[Terms], kept: Collection[str]
    ) -> Iterator[tuple[str, Terms]]:
        """The variables that an equation gives in terms of others, such as `b` for `b == a*q`."""
        for equation in equations:
            for atoms, factor in equation.items():
                if len(atoms) == 1 == abs(factor) and atoms[0] not in kept:
                    value = combined((1, {atoms: 1}), (-factor, equation))
                    if not any(atoms[0] in others for others in value):
                        yield str(atoms[0]), value

    def _cancelled(self, row: Terms) -> Terms | None:
        """The row divided by the variables in all its terms: `a*b > a*c` gives `b > c`."""
        constant, varying = row.get((), 0), list(filter(None, row))
        common: Monomial = ()
        for atom in varying[0] if len(varying) > 1 else ():
            is_shared = all(cofactor(atoms, (*common, atom)) is not None for atoms in varying)
            if is_shared and self.box[str(atom)][0] >= (0 if constant < 0 else 1):
                common = (*common, atom)
        if not common:
            return None
        low, high = monomial_bounds(common, self.box)
        quotient = {cofactor(atoms, common) or (): row[atoms] for atoms in varying}
        return combined((1, quotient), (-_least_multiplier((max(low, 1), high), -constant), ONE))


def value_at(terms: Terms, point: dict[str, int]) -> int:
    products = (math.prod(point[str(atom)] for atom in atoms) for atoms in terms)
    return sum(factor * product for factor, product in zip(terms.values(), products, strict=True))


def _least_multiplier(slopes: Interval, least: int) -> int:
    """The least `x` for which `slope*x >= least` with one of these positive slopes."""
    slope = slopes[1] if least > 0 else slopes[0]
    return 1 if slope == math.inf else -(-least // max(int(slope), 1))


def _rows_within(atoms: Monomial, box: dict[str, Interval]) -> Iterator[Terms]:
    return _rows_between(atoms, monomial_bounds(atoms, box), ())


def _rows_between(atoms: Monomial, limits: Interval, unit: Monomial) -> Iterator[Terms]:
    """The rows for `low*unit <= atoms <= high*unit`."""
    for sign, end in zip((1, -1), limits, strict=True):
        if abs(end) < math.inf:
            yield {atoms: sign, unit: -sign * int(end)} if end else {atoms: sign}
