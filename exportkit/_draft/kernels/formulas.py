"""The simplest formula that gives a size in every call that was seen."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterator, Mapping, Sequence

Column = Sequence[int]
"""A quantity's value in each call."""

_OPERATORS = {"+": operator.add, "*": operator.mul, "-": operator.sub, "//": operator.floordiv}


def formula(target: Column, known: Mapping[str, Column], *, probed: bool) -> str | None:
    """Python for `target` in terms of `known`, whose first entries are preferred.

    Anything but a plain name needs evidence, since one value fits many formulas: a size that
    moved with the inputs, or one that stayed the same though the inputs were `probed`.
    """
    target = list(target)
    if name := next((name for name, column in known.items() if list(column) == target), None):
        return name
    if len(set(target)) == 1:
        # A filter that let nothing through may let something through.
        return str(target[0]) if probed and target[0] else None
    candidates = itertools.chain(_of_one(target, known), _of_two(known))
    return next((text for text, column in candidates if column == target), None)


def _of_one(target: Column, known: Mapping[str, Column]) -> Iterator[tuple[str, list[int]]]:
    for name, column in known.items():
        pairs = sorted(set(zip(column, target, strict=True)))
        (low, at_low), (high, at_high) = pairs[0], pairs[-1]
        if len(set(column)) < 3:  # A line fits any two points.
            continue
        slope = (at_high - at_low) // (high - low)
        offset = at_low - slope * low
        yield linear(slope, name, offset), [slope * n + offset for n in column]
        if at_high > 0:
            for k in range(max(2, high // (at_high + 1)), high // max(at_high - 1, 1) + 1):
                yield f"{name} // {k}", [n // k for n in column]
                yield f"({name} + {k - 1}) // {k}", [(n + k - 1) // k for n in column]


def _of_two(known: Mapping[str, Column]) -> Iterator[tuple[str, list[int]]]:
    for sign, function in _OPERATORS.items():
        for (a, left), (b, right) in itertools.product(known.items(), repeat=2):
            if sign != "//" or all(right):
                yield f"{a} {sign} {b}", list(map(function, left, right))


def linear(slope: int, name: str, offset: int) -> str:
    text = name if slope == 1 else f"{slope} * {name}"
    return f"{text} {'+' if offset > 0 else '-'} {abs(offset)}" if offset else text
