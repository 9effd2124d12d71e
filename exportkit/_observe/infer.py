"""Working out from the sizes that were seen which axes vary, and how they depend on each other.

A *column* is the size of one axis, or the value of one int, in each call. It has None where a call
lacks that input.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

from exportkit._graph.names import Namespace, identifier

Column: TypeAlias = tuple[int | None, ...]
Place: TypeAlias = tuple[str, int | None]
"""A path and an axis, which is None for an int."""

_MIN_POINTS = 3
"""Some multiple or offset fits almost any two sizes, so it takes this many to believe in one."""


@dataclass
class Inference:
    """What was found.

    Attributes:
        formulas: The size of each place that varies. An int that follows no dim has None.
        dims: The value of each dim in each call.
    """

    formulas: dict[Place, str | None] = field(default_factory=dict)
    dims: dict[str, tuple[int, ...]] = field(default_factory=dict)


def infer(columns: Mapping[Place, Column], masks: set[str]) -> Inference:
    """Name the columns that vary by themselves, and write the others in those names.

    Where a call lacks a tensor and one of its axes varies by itself, that axis is taken to be 0.

    Args:
        masks: The paths of tensors that are not empty where they are lacking, so that their sizes
            must follow from the others.
    """
    found = Inference()
    names = Namespace(set())
    axes = {place: column for place, column in columns.items() if place[1] is not None}
    whole = {place: column for place, column in axes.items() if None not in column}
    partial = {place: column for place, column in axes.items() if place not in whole}
    # An axis of a cache is a dim of its own, unless it equals another in each call with a cache.
    for place, column in partial.items():
        is_new = _varies(column) and not any(_agree(column, other) for other in whole.values())
        if is_new and place[0] not in masks:
            whole[place] = tuple(size or 0 for size in column)
    # Smaller columns come first, so that the terms of a sum have names before the sum is met.
    for place, column in sorted(whole.items(), key=lambda item: sum(filter(None, item[1]))):
        if _varies(column):
            formula = _formula(column, found.dims)
            if formula is None:
                formula = names.claim(_name(place, place in partial, whole, partial))
                found.dims[formula] = tuple(size or 0 for size in column)
            found.formulas[place] = formula
    for place, column in columns.items():
        if place in whole:
            continue
        if _varies(column):
            found.formulas[place] = _formula(column, found.dims)
        elif place[1] == 0 and None in column and _agree(column, found.dims.get("batch", ())):
            found.formulas[place] = "batch"  # It varied only in calls that lack this tensor.
    return found


def _varies(column: Column) -> bool:
    return len(set(column) - {None}) > 1


def _agree(column: Column, other: Column) -> bool:
    """Whether `other` has these sizes wherever `column` has one."""
    pairs = zip(column, other, strict=False)
    return bool(other) and all(size is None or size == theirs for size, theirs in pairs)


def _formula(column: Column, dims: Mapping[str, tuple[int, ...]]) -> str | None:
    return next((text for text, sizes in _candidates(column, dims) if _agree(column, sizes)), None)


def _candidates(
    column: Column, dims: Mapping[str, tuple[int, ...]]
) -> Iterator[tuple[str, tuple[int, ...]]]:
    """Formulas with their values, the simplest first."""
    for count in (1, 2, 3):
        for terms in itertools.combinations(sorted(dims), count):
            yield "+".join(terms), tuple(map(sum, zip(*(dims[x] for x in terms), strict=True)))
    for name, values in dims.items():
        points = sorted({(x, y) for x, y in zip(values, column, strict=True) if y is not None})
        (x0, y0), (x1, y1) = points[0], points[-1]
        if x0 == x1 or (slope := (y1 - y0) // (x1 - x0)) < 1:
            continue
        offset = y0 - slope * x0
        if len(points) >= _MIN_POINTS + (slope > 1 and offset != 0):
            text = (name if slope == 1 else f"{slope}*{name}") + (f"{offset:+}" if offset else "")
            yield text, tuple(slope * x + offset for x in values)


def _name(
    place: Place, is_cache: bool, whole: Mapping[Place, Column], partial: Mapping[Place, Column]
) -> str:
    if is_cache:
        return "past"
    path, axis = next(other for other, column in whole.items() if column == whole[place])
    if axis == 0:
        return "batch"
    if axis == 1 and any(other in whole for other in partial):
        return "seq"
    words = [word for word in re.findall(r"\w+", path) if not word.isdigit()]
    return identifier(f"{words[-1] if words else 'size'}_{axis}")
