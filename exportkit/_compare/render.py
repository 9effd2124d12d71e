"""A comparison as terminal text and as a page."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING

from exportkit._templates import filled_template
from exportkit._text import MAX_SHOWN, counted, table

if TYPE_CHECKING:
    from exportkit._compare.result import Comparison, ComparisonRow

_ROWS_BEFORE, _ROWS_AFTER, _WORST_ROWS = 3, 2, 5


def headline(result: Comparison) -> str:
    if result.culprit is not None:
        return f"the culprit is {_place(result.culprit)}"
    return "the two agree" if result.ok else "the results differ, but no op stands out"


def row_text(row: ComparisonRow) -> str:
    return f"{_place(row)}: error {_number(row.error)}, own error {_number(row.own_error)}"


def comparison_text(result: Comparison) -> str:
    parts = [f"Compared {counted(len(result.rows), 'value')}: {headline(result)}."]
    if not result.ok:
        lines = [
            [">" * (row is result.culprit), row.name, row.module, *_numbers(row)]
            for row in _rows_to_show(result)
        ]
        parts.append(table([["", "node", "module", "error", "own error"], *lines], numbers=2))
    parts.append("\n".join(_differences(result)))
    parts += [textwrap.fill(note, 96, break_long_words=False) for note in result.notes]
    return "\n\n".join(filter(None, parts))


def _differences(result: Comparison) -> list[str]:
    if not result.ok and not result.differences:
        return ["The results of this call agree all the same."]
    hidden = len(result.differences) - MAX_SHOWN
    return [*result.differences[:MAX_SHOWN], *([f"and {hidden:,} more"] if hidden > 0 else [])]


def _rows_to_show(result: Comparison) -> Sequence[ComparisonRow]:
    """The rows around the culprit, or else those with the largest own errors."""
    if result.culprit is None:
        return sorted(result.rows, key=lambda row: -(row.own_error or 0))[:_WORST_ROWS]
    at = result.rows.index(result.culprit)
    return result.rows[max(at - _ROWS_BEFORE, 0) : at + _ROWS_AFTER + 1]


def _place(row: ComparisonRow) -> str:
    return f"{row.name} ({row.op})" + (f" in {row.module}" if row.module else "")


def _number(error: float | None) -> str:
    return "unknown" if error is None else f"{error:.1e}" if error else "0"


def _numbers(row: ComparisonRow) -> tuple[str, str]:
    return _number(row.error), _number(row.own_error)


class _Plot:
    """Depth on a linear axis and error on a logarithmic one, with a line each for 0 and infinity.

    Positions are in the units of the page's `viewBox`.
    """

    left, right, top, bottom = 56, 890, 14, 330

    def __init__(self, rows: Sequence[ComparisonRow]) -> None:
        errors = [error for row in rows for error in (row.error, row.own_error) if error]
        powers = [math.log10(error) for error in errors if math.isfinite(error)] or [-7, 0]
        self._low, self._high = math.floor(min(powers)) - 1, math.ceil(max(powers)) + 1
        self._deepest = max((row.depth for row in rows), default=1)
        decades = range(self._low + 1, self._high, (self._high - self._low) // 12 + 1)
        self.errors = {"0": 0.0, **{f"1e{power}": 10.0**power for power in decades}, "∞": math.inf}
        step = 10 ** max(math.floor(math.log10(self._deepest / 2)), 0)
        self.depths = range(0, self._deepest + 1, step)

    def x(self, depth: int) -> float:
        return round(self.left + (self.right - self.left - 10) * depth / self._deepest, 1)

    def y(self, error: float) -> float:
        power = min(math.log10(error), self._high) if error else self._low
        share = (power - self._low) / (self._high - self._low)
        return round(self.bottom - (self.bottom - self.top) * share, 1)


def page(result: Comparison) -> str:
    return filled_template(
        __package__,
        "page.html",
        number=_number,
        result=result,
        headline=headline(result),
        differences=_differences(result),
        plot=_Plot(result.rows),
    )
