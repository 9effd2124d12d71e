"""Narrowing declared dims, one guard at a time, until the model's code accepts them.

As in torch's `Dim`, each size has the *form* `slope * root + offset`, where the *root* is an
integer that varies within a range. The example's sizes always stay among those that are allowed.
"""

from __future__ import annotations

import bisect
from collections.abc import Sequence
from dataclasses import dataclass, replace

import sympy

from exportkit._torch.shapes.declared_dims import DeclaredAxis, always_holds

_SMALLEST = 2  # torch traces as if every dynamic size is at least this.
_LARGEST = 2**62


@dataclass(frozen=True)
class Root:
    """An integer that varies from `low` to `high`, or without limit if `high` is None."""

    name: str | None
    low: int
    high: int | None
    example: int
    loose: bool = False
    """Whether it must also meet a condition that no `Dim` can state, such as `n % 3 != 0`."""


@dataclass(frozen=True)
class Form:
    """The size `slope * root + offset`, or just `offset` when there is no root."""

    root: Root | None
    slope: int
    offset: int

    @property
    def bounds(self) -> tuple[int, int | None]:
        low, high = (self.root.low, self.root.high) if self.root else (0, 0)
        largest = None if high is None else self.slope * high + self.offset
        return max(self.slope * low + self.offset, 0), largest


class DimSolver:
    """Keeps the form of each declared axis up to date as guards are added."""

    def __init__(self, axes: Sequence[DeclaredAxis]) -> None:
        self._roots: dict[sympy.Symbol, Root] = {}
        self._sizes: dict[DeclaredAxis, sympy.Expr] = {}
        for axis in axes:
            symbol = _symbol(axis.root or axis.label)
            example = (axis.size - axis.offset) // axis.slope
            self._roots.setdefault(symbol, Root(axis.root, axis.low, axis.high, example))
            self._sizes[axis] = axis.slope * symbol + axis.offset

    def form(self, axis: DeclaredAxis) -> Form:
        size = self._sizes[axis]
        if not size.free_symbols:
            return Form(None, 0, int(size))
        (symbol,) = size.free_symbols
        return Form(self._roots[symbol], int(size.coeff(symbol)), int(size.subs(symbol, 0)))

    def fix(self, axis: DeclaredAxis) -> None:
        """Allow only the example's size for this axis, and for those that share its root."""
        for symbol in self._sizes[axis].free_symbols:
            self._fix(symbol)

    def require(self, guard: sympy.Basic) -> None:
        """Narrow the dims so that a guard, which is written in the trace's symbols, holds."""
        for part in sympy.And.make_args(guard):
            sizes = {axis.symbol: size for axis, size in self._sizes.items()}
            if part.free_symbols <= sizes.keys():
                self._require(part.xreplace({s: sizes[s] for s in part.free_symbols}))

    def _require(self, condition: sympy.Basic) -> None:
        symbols = [symbol for symbol in self._roots if symbol in condition.free_symbols]
        if not symbols or always_holds(condition, {s: self._range(s) for s in symbols}):
            return
        if len(symbols) == 1 and not _remainders(condition):
            self._narrow(condition, *symbols)
        elif len(symbols) == 1:
            if not self._divide(condition, *symbols):
                self._loosen(symbols)
        elif isinstance(condition, sympy.Eq):
            if not self._tie(condition, symbols):
                self._loosen(symbols)
        elif isinstance(condition, sympy.Lt | sympy.Le | sympy.Gt | sympy.Ge):
            self._trim(condition, symbols)

    def _range(self, symbol: sympy.Symbol) -> tuple[int, int | None]:
        """The values of a root for which guards must hold.

        torch needs no guard to hold for the sizes 0 and 1. A root below 2 still counts if all its
        sizes are at least 2, as `5 * n` is when `n` is 1.
        """
        root = self._roots[symbol]
        sizes = [size for size in self._sizes.values() if symbol in size.free_symbols]
        least = _SMALLEST
        while least > 0 and all(size.subs(symbol, least - 1) >= _SMALLEST for size in sizes):
            least -= 1
        return min(max(root.low, least), root.example), root.high

    def _divide(self, condition: sympy.Basic, symbol: sympy.Symbol) -> bool:
        """Turn `n % 4 == 1` into `n = 4 * m + 1`, and say whether that was possible."""
        root = self._roots[symbol]
        # `n % 4 != 0` holds for three remainders, and keeping only one would lose most sizes.
        if any(condition.subs(symbol, root.example + n) is sympy.true for n in (-1, 1)):
            return False
        for step in _steps(condition, symbol):
            example, offset = divmod(root.example, step)
            part = _symbol(f"{symbol}/{step}")
            holds = condition.subs(symbol, step * part + offset) is sympy.true
            if holds and example >= _SMALLEST:
                self._roots[part] = Root(None, 0, None, example)
                self._substitute(symbol, part, step, offset)
                return True
        return False

    def _narrow(self, condition: sympy.Basic, symbol: sympy.Symbol) -> None:
        """Keep the widest range around the example in which the condition holds."""
        root, (low, high) = self._roots[symbol], self._range(symbol)

        def holds(start: int, end: int | None) -> bool:
            return always_holds(condition, {symbol: (start, end)})

        below = range(low, root.example)
        start = low + bisect.bisect(below, False, key=lambda n: holds(n, root.example))
        end = high
        if not holds(start, high):
            above = range(root.example + 1, (high or _LARGEST) + 1)
            end = root.example + bisect.bisect(above, False, key=lambda n: not holds(start, n))
        # Interval arithmetic cannot prove `n // 10 <= n` for all `n`, so its limits may be false.
        least = _true_limit(condition, symbol, start, low)
        most = end if end is None else _true_limit(condition, symbol, end, high or _LARGEST)
        if (least, most) != (start, end):
            self._loosen([symbol])
        self._limit(symbol, least, None if most == _LARGEST else most)

    def _trim(self, condition: sympy.Basic, symbols: Sequence[sympy.Symbol]) -> None:
        """For a guard such as `m < n`, drop the values of each root that can never pass.

        torch keeps the relation itself as a guard, and needs no declaration for it.
        """
        ranges = {symbol: self._range(symbol) for symbol in symbols}

        def fails(symbol: sympy.Symbol, start: int, end: int | None) -> bool:
            return always_holds(~condition, {**ranges, symbol: (start, end)})

        def remaining(symbol: sympy.Symbol) -> tuple[int, int | None]:
            (low, high), example = ranges[symbol], self._roots[symbol].example
            below, above = range(low, example), range(example + 1, (high or _LARGEST) + 1)
            start = low + bisect.bisect(below, False, key=lambda n: not fails(symbol, low, n))
            if not (above and fails(symbol, above[-1], high)):
                return start, high
            passing = bisect.bisect(above, False, key=lambda n: fails(symbol, n, high))
            return start, example + passing

        for symbol in symbols:
            self._limit(symbol, *remaining(symbol))

    def _limit(self, symbol: sympy.Symbol, start: int, end: int | None) -> None:
        root, (low, _) = self._roots[symbol], self._range(symbol)
        if start != end:
            self._roots[symbol] = replace(root, low=start if start > low else root.low, high=end)
        else:
            self._fix(symbol)

    def _tie(self, condition: sympy.Eq, symbols: Sequence[sympy.Symbol]) -> bool:
        """Turn `m == 2 * n + 1` into a form for one of the roots, and say whether that worked."""
        difference = sympy.expand(condition.lhs - condition.rhs)
        line = difference.as_poly(*symbols)
        if len(symbols) != 2 or line is None or line.total_degree() != 1 or not line.domain.is_ZZ:
            return False
        # Keep the root that has a name, or else the first one.
        pair = sorted(symbols, key=lambda symbol: self._roots[symbol].name is None)
        for kept, dropped in (pair, pair[::-1]):
            slope = -difference.coeff(kept) / difference.coeff(dropped)
            offset = self._roots[dropped].example - slope * self._roots[kept].example
            if slope.is_Integer and slope > 0:
                self._substitute(dropped, kept, int(slope), int(offset))
                return True
        return False

    def _substitute(self, old: sympy.Symbol, new: sympy.Symbol, slope: int, offset: int) -> None:
        """Replace `old` with `slope * new + offset`. `new` takes on its limits."""
        was, root = self._roots.pop(old), self._roots[new]
        low = max(root.low, -((offset - was.low) // slope))
        highs = [root.high, None if was.high is None else (was.high - offset) // slope]
        high = min((n for n in highs if n is not None), default=None)
        name = root.name or (was.name and f"{was.name}_over_{slope}")
        self._roots[new] = Root(name, low, high, root.example, root.loose or was.loose)
        self._replace(old, slope * new + offset)
        if high is not None and high <= max(low, _SMALLEST):
            self._fix(new)

    def _fix(self, symbol: sympy.Symbol) -> None:
        self._replace(symbol, sympy.Integer(self._roots.pop(symbol).example))

    def _loosen(self, symbols: Sequence[sympy.Symbol]) -> None:
        for symbol in symbols:
            self._roots[symbol] = replace(self._roots[symbol], loose=True)

    def _replace(self, symbol: sympy.Symbol, value: sympy.Expr) -> None:
        self._sizes = {
            axis: size.subs(symbol, value).expand() for axis, size in self._sizes.items()
        }


def _true_limit(condition: sympy.Basic, symbol: sympy.Symbol, proved: int, edge: int) -> int:
    """How far from `proved` towards `edge` the condition holds, judging by single values."""

    def fails(value: int) -> bool:
        return condition.subs(symbol, value) is not sympy.true

    values = range(proved, edge + 1) if proved <= edge else range(proved, edge - 1, -1)
    steps = (min(2**power, len(values) - 1) for power in range(len(values).bit_length() + 1))
    failing = next((step for step in steps if fails(values[step])), None)
    if failing is None:
        return edge
    return values[max(bisect.bisect(values[: failing + 1], False, key=fails) - 1, 0)]


def _symbol(name: str) -> sympy.Symbol:
    return sympy.Symbol(name, integer=True, nonnegative=True)


def _remainders(condition: sympy.Basic) -> list[sympy.Function]:
    return [f for f in condition.atoms(sympy.Function) if type(f).__name__.endswith("Mod")]


def _steps(condition: sympy.Basic, symbol: sympy.Symbol) -> list[int]:
    """For each remainder in a condition, how far `symbol` must move for it to repeat."""
    pairs = ((f.args[0].coeff(symbol), f.args[1]) for f in _remainders(condition))
    whole = (pair for pair in pairs if all(n.is_Integer and n for n in pair))
    return sorted(int(divisor / sympy.gcd(slope, divisor)) for slope, divisor in whole)
