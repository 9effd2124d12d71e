"""The least and greatest values that an expression can take, given the ranges of its symbols.

Bounds may be wider than the truth, never narrower. They say nothing about the sizes at which an
expression has no value. A condition is 0 or 1.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import reduce
from typing import TypeAlias

from exportkit._stored import stored
from exportkit._symbolic.expressions import FUNCTIONS, UNDEFINED, Expr, Op, evaluate, is_whole

Interval: TypeAlias = tuple[float, float]
"""Both ends are included. They are ints, or infinite."""

ASSUMED_MIN = 2
"""The least value that torch assumes for a dynamic size while it traces."""

ANY: Interval = (-math.inf, math.inf)
TRUE: Interval = (1, 1)
FALSE: Interval = (0, 0)
_EITHER: Interval = (0, 1)


def bounds(expr: Expr, ranges: Mapping[str, Interval]) -> Interval:
    low, high = _ends(expr, ranges)
    return _at_end(math.floor, low), _at_end(math.ceil, high)


def _ends(expr: Expr, ranges: Mapping[str, Interval]) -> Interval:
    """These ends may be floats. Rounding keeps the order of numbers, so they need no margin."""
    if isinstance(expr, str):
        return ranges.get(expr, ANY)
    if not isinstance(expr, Op):
        return expr, expr
    operands = [_ends(arg, ranges) for arg in expr.args]
    try:
        if expr.name in _FOLDS:
            return reduce(_FOLDS[expr.name], operands)
        if expr.name in _RULES and (expr.name not in ("//", "%") or is_whole(expr)):
            return _RULES[expr.name](*operands)
        if expr.name in _RISING:
            low, high = (_at_end(FUNCTIONS[expr.name], end) for end in operands[0])
            return low, high
        if all(low == high for low, high in operands):
            value = evaluate(Op(expr.name, tuple(low for low, _ in operands)), {})
            return value, value
    except UNDEFINED:
        pass
    return ANY


def _at_end(function: Callable[[float], float], end: float) -> float:
    return end if abs(end) == math.inf else function(end)


def finite(end: float) -> int | None:
    """The end of an interval as an int, or None if it is open."""
    return None if abs(end) == math.inf else int(end)


def product_of(left: Interval, right: Interval) -> Interval:
    corners = [a * b if a and b else 0 for a in left for b in right]
    return min(corners), max(corners)


def _divide(left: Interval, right: Interval) -> Interval:
    if right[0] <= 0 or left[0] < 0:
        return ANY
    return left[0] / right[1], left[1] / right[0]


def _floor_divide(left: Interval, right: Interval) -> Interval:
    if right[0] <= 0 or left[0] < 0:
        return ANY
    low = 0 if right[1] == math.inf else left[0] // right[1]
    return low, left[1] if left[1] == math.inf else left[1] // right[0]


def _modulo(left: Interval, right: Interval) -> Interval:
    if right[0] <= 0:
        return ANY
    period = right[0]
    if period == right[1] and left[0] // period == left[1] // period:  # NaN for an open end.
        return left[0] % period, left[1] % period
    return 0, right[1] - 1


def _less(left: Interval, right: Interval) -> Interval:
    if left[1] < right[0]:
        return TRUE
    return FALSE if left[0] >= right[1] else _EITHER


def _equal(left: Interval, right: Interval) -> Interval:
    if left[1] < right[0] or right[1] < left[0]:
        return FALSE
    return TRUE if left[0] == left[1] == right[0] == right[1] else _EITHER


def _negate(value: Interval) -> Interval:
    return _equal(value, FALSE)


def _truth(value: Interval) -> Interval:
    return _negate(_negate(value))


def _least(left: Interval, right: Interval) -> Interval:
    return min(left[0], right[0]), min(left[1], right[1])


def _greatest(left: Interval, right: Interval) -> Interval:
    return max(left[0], right[0]), max(left[1], right[1])


_FOLDS: dict[str, Callable[[Interval, Interval], Interval]] = {
    "+": lambda left, right: (left[0] + right[0], left[1] + right[1]),
    "*": product_of,
    "min": _least,
    "max": _greatest,
    "and": lambda left, right: _least(_truth(left), _truth(right)),
    "or": lambda left, right: _greatest(_truth(left), _truth(right)),
}
_RISING = ("float", "floor", "ceil", "trunc", "sqrt", "log2")
_RULES: dict[str, Callable[..., Interval]] = {
    "/": _divide,
    "//": _floor_divide,
    "%": _modulo,
    "not": _negate,
    "==": _equal,
    "!=": lambda left, right: _negate(_equal(left, right)),
    "<": _less,
    ">": lambda left, right: _less(right, left),
    "<=": lambda left, right: _negate(_less(right, left)),
    ">=": lambda left, right: _negate(_less(left, right)),
}


def describe_range(limits: Interval) -> str:
    low, high = limits
    if high == math.inf:
        return "any int" if low == -math.inf else f"at least {low}"
    if low == high:
        return str(low)
    return f"at most {high}" if low == -math.inf else f"between {low} and {high}"


@stored
@dataclass(frozen=True)
class DimRange:
    """The values that a dynamic dim may take, both ends included.

    Attributes:
        name: The name of the `Dim`, or torch's symbol (`s77`) for one that has none.
        min: None only for a dynamic int that has no lower bound.
        max: None when there is no upper bound.
    """

    name: str
    min: int | None
    max: int | None

    def __str__(self) -> str:
        low = -math.inf if self.min is None else self.min
        return f"{self.name}: {describe_range((low, math.inf if self.max is None else self.max))}"


def dim_range(name: str, limits: Interval) -> DimRange:
    return DimRange(name, *map(finite, limits))
