"""Finding the simplest formula that gives a size of a result in every call that was seen."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterator, Mapping, Sequence

Series = Sequence[int]
"""The value of one quantity, such as `x.shape[0]`, in each call."""

_OPERATORS = {"+": operator.add, "*": operator.mul, "-": operator.sub, "//": operator.floordiv}


def formula(target: Series, known: Mapping[str, Series], *, probed: bool) -> str | None:
    """Python source for `target` in terms of `known`, or None if no formula is supported.

    A single value fits many formulas, so anything but a plain name needs evidence. Either the size
    changed with the inputs, or it stayed the same although the op was `probed` with other inputs.
    Where several formulas fit, the one that uses the earlier entries of `known` wins.
    """
    target = list(target)
    if name := next((name for name, series in known.items() if list(series) == target), None):
        return name
    if len(set(target)) == 1:
        # A size that is always 0 may come from a filter that other data would pass.
        return str(target[0]) if probed and target[0] else None
    candidates = itertools.chain(_of_one(target, known), _of_two(known))
    return next((text for text, series in candidates if series == target), None)


def _of_one(target: Series, known: Mapping[str, Series]) -> Iterator[tuple[str, list[int]]]:
    """Candidates such as `2 * a + 1` and `a // 4`, each with its value in every call."""
    for name, series in known.items():
        pairs = sorted(set(zip(series, target, strict=True)))
        (low, at_low), (high, at_high) = pairs[0], pairs[-1]
        if len(set(series)) < 3:  # A line fits any two points.
            continue
        slope = (at_high - at_low) // (high - low)
        offset = at_low - slope * low
        yield linear(slope, name, offset), [slope * n + offset for n in series]
        if at_high > 0:
            for k in range(max(2, high // (at_high + 1)), high // max(at_high - 1, 1) + 1):
                yield f"{name} // {k}", [n // k for n in series]
                yield f"({name} + {k - 1}) // {k}", [(n + k - 1) // k for n in series]


def _of_two(known: Mapping[str, Series]) -> Iterator[tuple[str, list[int]]]:
    """Candidates such as `a * b`, each with its value in every call."""
    for sign, function in _OPERATORS.items():
        for (a, left), (b, right) in itertools.product(known.items(), repeat=2):
            if sign != "//" or all(right):
                yield f"{a} {sign} {b}", list(map(function, left, right))


def linear(slope: int, name: str, offset: int) -> str:
    text = name if slope == 1 else f"{slope} * {name}"
    return f"{text} {'+' if offset > 0 else '-'} {abs(offset)}" if offset else text
