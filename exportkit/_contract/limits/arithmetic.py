"""The bounds of a result, from those of its operands.

The bounds of integers are formulas in the dims. Those of floats are plain numbers, rounded outward,
and a float that may be NaN or infinite has none.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, TypeAlias

from exportkit._contract.limits.flow import is_from_data
from exportkit._contract.limits.ops import INTEGERS
from exportkit._contract.limits.ramps import Ramp
from exportkit._symbolic.expressions import Expr, Op, apply, holds, is_number, is_whole
from exportkit._symbolic.inequalities import Prover, add, multiply, subtract
from exportkit._symbolic.intervals import ASSUMED_MIN, bounds

# A floating dtype -> the relative error that we allow for one op, and its largest value.
_FLOATS = {
    "float16": (2**-9, 65_504),
    "bfloat16": (2**-6, 3e38),
    "float32": (2**-20, 3e38),
    "float64": (2**-48, 1e300),
}
_MAX_OPERATIONS = 24

_Pair: TypeAlias = tuple[float, float]


@dataclass(frozen=True)
class Bounds:
    """What is known of the elements of a term. None of it says anything about an empty tensor.

    Attributes:
        reached: Whether some element is `low`, and some element is `high`.
        ramp: Where each value lies, if they are that regular.
        ascending: Whether the first element is `low`, and none is less than the one before it.
        premises: Conditions on sizes without which all this may be wrong, as an op would overflow.
    """

    low: Expr
    high: Expr
    reached: bool = False
    ramp: Ramp | None = None
    ascending: bool = False
    premises: frozenset[Expr] = frozenset()

    @classmethod
    def of_ramp(cls, ramp: Ramp) -> Bounds:
        ascending = len(ramp.steps) == 1 and ramp.steps[0] >= 0
        return cls(*ramp.ends(), reached=True, ramp=ramp, ascending=ascending)

    @classmethod
    def of_number(cls, number: Expr) -> Bounds:
        return cls(number, number, reached=True, ascending=True)

    @property
    def constant(self) -> Expr | None:
        """The value of all the elements, if they have one."""
        return self.low if self.low == self.high else None


def any_value(dtype: str) -> Bounds | None:
    if dtype == "bool":
        return Bounds(0, 1)
    return Bounds(*INTEGERS[dtype]) if dtype in INTEGERS else None


class IntervalArithmetic:
    """Works out bounds for the sizes that a prover allows."""

    def __init__(self, prover: Prover) -> None:
        self._prover = prover
        self._small = {
            dim: int(min(max(a, ASSUMED_MIN), b)) for dim, (a, b) in prover.ranges.items()
        }

    def cast(self, given: Bounds | None, dtype: str) -> Bounds | None:
        """The bounds after conversion to `dtype`, which may round or wrap around."""
        if given is None or (dtype not in INTEGERS and dtype not in _FLOATS):
            return any_value(dtype)
        if dtype in _FLOATS:
            return _rounded(self._numbers(given), dtype, given.premises)
        is_long = _operations(given.low) + _operations(given.high) > _MAX_OPERATIONS
        if is_long or not (is_whole(given.low) and is_whole(given.high)):
            low, high = self._numbers(given)
            if not math.isfinite(high - low):
                return any_value(dtype)
            given = Bounds(math.trunc(low), math.trunc(high), premises=given.premises)
        least, most = INTEGERS[dtype]
        tests = {self._condition(least, given.low), self._condition(given.high, most)} - {True}
        # What overflows even at small sizes, as `ids + arange(n)` may, is no matter of sizes.
        if any(is_from_data(test) or not holds(test, self._small) for test in tests):
            return any_value(dtype)
        return replace(given, premises=given.premises | tests) if tests else given

    def hull(self, parts: Sequence[Bounds]) -> Bounds:
        low = reduce(self._prover.least, (part.low for part in parts))
        return Bounds(low, reduce(self._prover.greatest, (part.high for part in parts)))

    def integers(self, op: str, shape: tuple[Expr, ...], *operands: Bounds) -> Bounds | None:
        """The result before it wraps around, or None if nothing is known of it."""
        found = self._integers(op, shape, operands)
        if found is None or found.ramp is None or found.ramp.shape == shape:
            return found
        return replace(found, ramp=found.ramp.broadcast(shape), ascending=False)

    def _integers(
        self, op: str, shape: tuple[Expr, ...], operands: Sequence[Bounds]
    ) -> Bounds | None:
        match op, operands:
            case "add", (left, right):
                return _sum(left, right, shape)
            case "mul", (left, right):
                return self._product(left, right)
            case "minimum" | "maximum", (left, right):
                pick = self._prover.least if op == "minimum" else self._prover.greatest
                ends = pick(left.low, right.low), pick(left.high, right.high)
                return Bounds(*ends, reached=_is_reached(left, right))
            case "floor" | "ceil" | "round" | "trunc", (only,):
                return only
            case "abs", (only,):
                return self._magnitude(only)
            case "sign", _:
                return Bounds(-1, 1)
            case "bitwise_and", _:
                masks = [each.high for each in operands if self._prover.at_most(0, each.low)]
                return Bounds(0, reduce(self._prover.least, masks)) if masks else None
            case _, (left, right) if self._prover.at_most(0, right.low):
                return self._division(op, left, right)
        return None

    def floats(self, op: str, dtype: str, *operands: Bounds) -> Bounds | None:
        function = _FLOAT_RULES.get(op)
        try:
            ends = function(*map(self._numbers, operands)) if function else None
        except (ArithmeticError, ValueError):
            return None
        # The result of a logarithm is small where its error is not.
        slack = _FLOATS[dtype][0] if op.startswith("log") else 0
        return ends and _rounded((ends[0] - slack, ends[1] + slack), dtype, frozenset())

    def _condition(self, left: Expr, right: Expr) -> Expr:
        return self._prover.at_most(left, right) or self._prover.condition(left, right)

    def _numbers(self, given: Bounds) -> tuple[Any, Any]:
        low, high = (
            (end, end) if is_number(end) else bounds(end, self._prover.ranges)
            for end in (given.low, given.high)
        )
        return low[0], high[1]

    def _product(self, left: Bounds, right: Bounds) -> Bounds | None:
        at_most = self._prover.at_most
        for scaled, factor in ((left, right.constant), (right, left.constant)):
            if isinstance(factor, int) and scaled.ramp:
                return Bounds.of_ramp(scaled.ramp.scaled(factor))
            if factor is not None and (at_most(0, factor) or at_most(factor, 0)):
                ends = [multiply(end, factor) for end in (scaled.low, scaled.high)]
                low, high = ends if at_most(0, factor) else reversed(ends)
                return Bounds(low, high, reached=scaled.reached)
        if at_most(0, left.low) and at_most(0, right.low):
            return Bounds(multiply(left.low, right.low), multiply(left.high, right.high))
        corners = [multiply(a, b) for a in (left.low, left.high) for b in (right.low, right.high)]
        return self.hull([Bounds.of_number(corner) for corner in corners])

    def _magnitude(self, given: Bounds) -> Bounds:
        if self._prover.at_most(0, given.low):
            return given
        low = self._prover.greatest(0, subtract(0, given.high))
        low = low if self._prover.at_most(given.high, 0) else 0
        return Bounds(low, self._prover.greatest(subtract(0, given.low), given.high))

    def _division(self, op: str, left: Bounds, right: Bounds) -> Bounds | None:
        """The divisor is not negative. If it is 0, the op raises or has no defined result."""
        is_natural = self._prover.at_most(0, left.low)
        if op in ("remainder", "fmod"):
            last = subtract(right.high, 1)
            if is_natural and self._prover.at_most(add(left.high, 1), right.low):
                return left
            if is_natural:
                return Bounds(0, self._prover.least(left.high, last))
            return Bounds(0 if op == "remainder" else subtract(0, last), last)
        if op not in ("floor_divide", "trunc_divide"):
            return None
        divisor = right.constant
        if isinstance(divisor, int) and divisor > 0 and (is_natural or op == "floor_divide"):
            low, high = (apply("//", end, divisor) for end in (left.low, left.high))
            return Bounds(low, high, reached=left.reached)
        return self.hull([left, Bounds.of_number(0)])


def _sum(left: Bounds, right: Bounds, shape: tuple[Expr, ...]) -> Bounds:
    first, second = (
        each.ramp or (None if each.constant is None else Ramp(each.constant, (), ()))
        for each in (left, right)
    )
    if first and second and (ramp := first.plus(second, shape)):
        return Bounds.of_ramp(ramp)
    ends = add(left.low, right.low), add(left.high, right.high)
    return Bounds(*ends, reached=_is_reached(left, right))


def _is_reached(left: Bounds, right: Bounds) -> bool:
    """Whether an op that rises with both operands reaches the bounds that theirs give."""
    has_constant = left.constant is not None or right.constant is not None
    return has_constant and all(each.reached or each.constant is not None for each in (left, right))


def _rounded(ends: _Pair, dtype: str, premises: frozenset[Expr]) -> Bounds | None:
    error, largest = _FLOATS[dtype]
    if not (-largest < ends[0] and ends[1] < largest):
        return None
    # Numbers below the dtype's smallest normal one have a fixed error, or are flushed to 0.
    tiny = 4 / largest
    low, high = (
        end + sign * (abs(end) * error + tiny * bool(end))
        for sign, end in zip((-1, 1), ends, strict=True)
    )
    return Bounds(float(low), float(high), premises=premises)


def _operations(expr: Expr) -> int:
    return 1 + sum(map(_operations, expr.args)) if isinstance(expr, Op) else 0


def _corners(left: _Pair, right: _Pair) -> _Pair:
    products = [a * b for a in left for b in right]
    return min(products), max(products)


def _quotients(left: _Pair, right: _Pair) -> _Pair | None:
    return None if right[0] <= 0 <= right[1] else _corners(left, (1 / right[0], 1 / right[1]))


def _rising(function: Callable[..., float]) -> Callable[..., _Pair]:
    return lambda *pairs: (function(*(p[0] for p in pairs)), function(*(p[1] for p in pairs)))


_FLOAT_RULES: dict[str, Callable[..., _Pair | None]] = {
    "add": _rising(lambda left, right: left + right),
    "mul": _corners,
    "div": _quotients,
    "minimum": _rising(min),
    "maximum": _rising(max),
    "abs": lambda pair: (max(0, pair[0], -pair[1]), max(-pair[0], pair[1])),
    "sign": lambda pair: (-1, 1),
    "round": lambda pair: (math.floor(pair[0]), math.ceil(pair[1])),
    **{op: _rising(getattr(math, op)) for op in ("floor", "ceil", "trunc", "sqrt", "log", "log2")},
}
