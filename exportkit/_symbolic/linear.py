"""Solving linear inequalities in whole numbers, by the Omega test (Pugh, 1991).

A *row* is a polynomial that must not be negative. Here each monomial counts as a variable of its
own, so a solution may give `a*b` another value than the product of `a` and `b`.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import TypeAlias

from exportkit._symbolic.polynomials import ONE, Monomial, Terms, combined

Values: TypeAlias = dict[Monomial, int]
"""A solution. A variable that it leaves out is 0."""


class Undecided(Exception):
    """A question about sizes took more work than it was allowed."""


class Work:
    """An allowance of steps. It stands in for time, so that every machine gets the same answers."""

    def __init__(self, steps: int) -> None:
        self.allowed, self.spent = steps, 0

    def spend(self, steps: int) -> None:
        self.spent += steps
        if self.spent > self.allowed:
            raise Undecided


def tightened(rows: Iterable[Terms], work: Work) -> tuple[list[Terms], list[Terms]] | None:
    """The rows in lowest terms, and those of them that must be 0.

    Of rows that differ only in their constant, the strictest is kept. The result is None if a row,
    or a row and its opposite, cannot be met.
    """
    constants: dict[frozenset[tuple[Monomial, int]], int] = {}
    kept = {}
    for row in rows:
        work.spend(len(row) + 1)
        common = math.gcd(*(factor for atoms, factor in row.items() if atoms))
        if not common:
            if row.get((), 0) < 0:
                return None
            continue
        varying = {atoms: factor // common for atoms, factor in row.items() if atoms}
        key, constant = frozenset(varying.items()), row.get((), 0) // common
        if constant < constants.get(key, math.inf):
            constants[key], kept[key] = constant, {**varying, (): constant}
    equations = []
    for key, constant in constants.items():
        slack = constant + constants.get(frozenset((x, -factor) for x, factor in key), math.inf)
        if slack < 0:
            return None
        if slack == 0:
            equations.append(kept[key])
    return list(kept.values()), equations


def solve_linear(rows: Iterable[Terms], work: Work) -> Values | None:
    """Values near 1 that meet all the rows, or None if there are none."""
    if (system := tightened(rows, work)) is None:
        return None
    rows, equations = system
    if equations:
        return _solve_equation(equations[0], rows, work)
    return _eliminate(_easiest_variable(rows), rows, work) if rows else {(): 1}


def _solve_equation(equation: Terms, rows: list[Terms], work: Work) -> Values | None:
    """Change variables as Euclid's algorithm does until one has the coefficient 1, and drop it."""
    changes: list[tuple[Monomial, Terms]] = []
    while any(equation):
        variable = min(filter(None, equation), key=lambda each: abs(equation[each]))
        own = equation[variable]
        value = {key: -(factor // own) for key, factor in equation.items() if key != variable}
        if abs(own) > 1:
            value[variable] = 1
        work.spend(len(rows))
        equation, *rows = (_with_value(row, variable, value) for row in (equation, *rows))
        changes.append((variable, value))
    values = solve_linear(rows, work)
    if values is not None:
        for variable, value in reversed(changes):
            values[variable] = _value_of(value, values)
    return values


def _with_value(row: Terms, variable: Monomial, value: Terms) -> Terms:
    factor = row.get(variable)
    return combined((1, row), (-factor, {variable: 1}), (factor, value)) if factor else row


def _value_of(row: Terms, values: Values) -> int:
    return sum(factor * values.get(key, 0) for key, factor in row.items())


def _easiest_variable(rows: list[Terms]) -> Monomial:
    """One that can be eliminated exactly if there is any, and that adds the fewest rows."""
    sides: dict[Monomial, tuple[list[int], list[int]]] = {}
    for row in rows:
        for variable in filter(None, row):
            sides.setdefault(variable, ([], []))[row[variable] < 0].append(abs(row[variable]))

    def cost(variable: Monomial) -> tuple[int, int]:
        below, above = sides[variable]
        return min(max(below, default=1), max(above, default=1)), len(below) * len(above)

    return min(sides, key=cost)


def _eliminate(variable: Monomial, rows: list[Terms], work: Work) -> Values | None:
    """Solve for the other variables, such that a whole number lies between this one's bounds."""
    lower = [row for row in rows if row.get(variable, 0) > 0]
    upper = [row for row in rows if row.get(variable, 0) < 0]
    others = [row for row in rows if variable not in row]

    def shadow(is_dark: bool) -> Iterator[Terms]:
        """The rows without the variable, which say that each pair of its bounds leaves room.

        In the real shadow that room may hold only a fraction. In the dark one it has an integer.
        """
        yield from others
        for low in lower:
            for high in upper:
                a, b = low[variable], -high[variable]
                yield combined((b, low), (a, high), (-(a - 1) * (b - 1) * is_dark, ONE))

    for is_dark in (False, True):
        values = solve_linear(shadow(is_dark), work)
        if values is None and not is_dark:
            return None
        if values is not None and (value := _fitting(variable, lower, upper, values)) is not None:
            return {**values, variable: value}
    # Any solution outside the dark shadow lies close to one of the lower bounds.
    steepest = max(-row[variable] for row in upper)
    for low in lower:
        for gap in range((low[variable] * (steepest - 1) - steepest) // steepest + 1):
            on_line = [combined((sign, low), (-sign * gap, ONE)) for sign in (1, -1)]
            if (values := solve_linear([*rows, *on_line], work)) is not None:
                return values
    return None


def _fitting(
    variable: Monomial, lower: list[Terms], upper: list[Terms], values: Values
) -> int | None:
    least = max((-(_value_of(row, values) // row[variable]) for row in lower), default=-math.inf)
    most = min((_value_of(row, values) // -row[variable] for row in upper), default=math.inf)
    return int(min(max(least, 1), most)) if least <= most else None
