"""How a whole contract reads. Nothing here needs torch."""

from __future__ import annotations

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

from exportkit._contract.elements import describe_limit
from exportkit._contract.narrow import enforced, ranges_of
from exportkit._contract.rename import renamed
from exportkit._contract.spec import (
    FROM_DATA,
    Leaf,
    Spec,
    TensorLeaf,
    in_call_order,
    leaves,
    output_leaves,
    sizes_of,
)
from exportkit._contract.text import describe
from exportkit._symbolic.expressions import Condition, render, substitute, symbols
from exportkit._symbolic.intervals import describe_range
from exportkit._symbolic.simplify import simplified
from exportkit._text import because, listed

_Row: TypeAlias = tuple[str, ...]
"""A path, and what is said of it."""

_SHORTEST_RUN = 4
_NUMBER = re.compile(r"(?<!\d)(0|[1-9]\d{0,8})(?!\d)")


def summary(spec: Spec, remarks: Mapping[str, str] | None = None) -> str:
    """A table of the inputs and outputs, then the dims and limits. `remarks` go beside paths."""
    held = enforced(spec)
    ranges = ranges_of(held)
    shown = replace(
        held,
        conditions=tuple(simplified(held.conditions, ranges)),
        safe_conditions=() if spec.values else tuple(simplified(spec.safe_conditions, ranges)),
        elements=spec.elements,
    )
    shown = renamed(shown, _families(shown))
    inputs = leaves(in_call_order(shown))
    aliases = (
        f"{listed(alias.paths)} are {'one tensor' if alias.mutated else 'equal'}"
        for alias in spec.aliases
    )
    mutated = [(path, "an input") for path in spec.mutated_inputs or ()]
    mutated += [(name, "in the model") for name in spec.mutated_state]
    options = ["strict"] * spec.strict + ["checks values"] * spec.values
    sections = {
        "Inputs": _table(_row(*each, remarks or {}) for each in inputs) or ["none"],
        "Outputs": _outputs(shown),
        "Mutates": _table(mutated),
        "Dims": _dims(shown),
        "Conditions": [*_conditions(shown.conditions), *aliases],
        "Elements": _table(map(describe_limit, shown.elements)),
        "Safe conditions": _conditions(shown.safe_conditions),
        "Unproven": _counted(unproven_of(spec) if spec.values else spec.unproven or ()),
        "Options": options + [f"ignores {code}" for code in sorted(spec.ignore)],
    }
    return "\n".join("\n  ".join([title, *lines]) for title, lines in sections.items() if lines)


def unproven_of(spec: Spec) -> tuple[str, ...]:
    """A line for each op that the limits do not vouch for, or one that says nothing is known."""
    if spec.unproven is None:
        return ("every op: the contract was stored before limits were derived; make it again",)
    return spec.unproven


def _row(path: str, leaf: Leaf, remarks: Mapping[str, str]) -> _Row:
    place = ""
    if isinstance(leaf, TensorLeaf):
        place = leaf.device if leaf.layout == "strided" else f"{leaf.device}, {leaf.layout}"
    return path, describe(leaf), place, remarks.get(path, "")


def _outputs(spec: Spec) -> list[str]:
    if spec.outputs is None:
        return ["not known"]
    found = output_leaves(spec)
    from_data = (x for x in found if any(size == FROM_DATA for _, size in sizes_of(found[x])))
    remarks = dict.fromkeys(from_data, f"{FROM_DATA} depends on data")
    lines = _table(_row(*each, remarks) for each in found.items()) or ["none"]
    assumed = _conditions(simplified(spec.assumptions, ranges_of(spec)))
    return lines + [f"These shapes are only known if {listed(assumed)}."] * bool(assumed)


def _dims(spec: Spec) -> list[str]:
    ranges, counts = ranges_of(spec), Counter(dim.name for dim in spec.dims)
    rows = {}
    for dim in spec.dims:
        low, separator, high = describe_range(ranges[dim.name]).partition(" and ")
        if separator and dim.min_reason != dim.max_reason:  # Each reason follows its own end.
            rows[dim.name] = f"{low}{because(dim.min_reason)} and {high}{because(dim.max_reason)}"
        else:
            reasons = dict.fromkeys(filter(None, (dim.min_reason, dim.max_reason)))
            rows[dim.name] = low + separator + high + because(listed(reasons))
        if counts[dim.name] > 1:
            rows[dim.name] += f"; {counts[dim.name]} dims that may differ, one for each number"
    return _aligned(list(rows.items()))


def _conditions(conditions: Iterable[Condition]) -> list[str]:
    """A condition that each layer of a run repeats is shown once, with its first reason."""
    reasons: dict[str, str] = {}
    for each in conditions:
        reasons.setdefault(render(each.expr), each.reason)
    return [test + because(reason) for test, reason in reasons.items()]


def _counted(lines: Sequence[str]) -> list[str]:
    return [line if n == 1 else f"{line} ({n} ops)" for line, n in Counter(lines).items()]


def _families(spec: Spec) -> dict[str, str]:
    """One name, such as `s24[i]`, for dims that do the same job in each of a run of inputs.

    `Dim.DYNAMIC` gives every layer of a cache its own length, and its rows would not fold.
    """
    jobs: dict[str, list[Hashable]] = {
        dim.name: [replace(dim, name="", example=None)] for dim in spec.dims
    }
    for path, leaf in (*leaves(spec.arguments), *output_leaves(spec).items()):
        for axis, size in sizes_of(leaf):
            for dim in filter(jobs.__contains__, symbols(size)):
                jobs[dim].append((_without_number(path), axis, substitute(size, {dim: ""})))
    tests = [each.expr for each in (*spec.conditions, *spec.safe_conditions, *spec.assumptions)]
    for expr in tests + [end for x in spec.elements for end in (x.min, x.max) if end]:
        for dim in symbols(expr):
            jobs[dim].append(render(substitute(expr, {dim: ""})))
    alike = defaultdict(list)
    for dim, job in jobs.items():
        if len(set(job)) == len(job):  # A dim that two inputs of a run share keeps its name.
            alike[frozenset(job)].append(dim)
    families = (dims for dims in alike.values() if len(dims) >= _SHORTEST_RUN)
    return {dim: f"{dims[0]}[i]" for dims in families for dim in dims}


def _without_number(path: str) -> str:
    """The path without the number that counts its run: an input's first, or all of an output's."""
    return _NUMBER.sub("", path, count=0 if path.startswith("output") else 1)


def _table(rows: Iterable[_Row]) -> list[str]:
    """The rows in columns. Those that differ only by a number in the path become `cache[0..29]`."""
    split = [(tuple(_NUMBER.split(path)), tuple(rest)) for path, *rest in rows]
    places = range(1, max((len(parts) for parts, _ in split), default=0), 2)
    # A short run folds only in rows that already have a folded one, so it may need a second pass.
    for place in (*places, *places):
        split = _folded(split, place)
    return _aligned([("".join(parts), *rest) for parts, rest in split])


def _folded(rows: list[tuple[_Row, _Row]], place: int) -> list[tuple[_Row, _Row]]:
    """Fold the runs of one number. Each path is split in its texts and its numbers."""
    alike: dict[Hashable, list[tuple[int, int]]] = defaultdict(list)
    for index, (parts, rest) in enumerate(rows):
        if place < len(parts) and parts[place].isdecimal():
            alike[parts[:place], parts[place + 1 :], rest].append((int(parts[place]), index))
    kept = dict(enumerate(rows))
    for numbered in alike.values():
        for _, group in itertools.groupby(enumerate(numbered), lambda x: x[1][0] - x[0]):
            (first, start), *others = (each for _, each in group)
            parts, rest = rows[start]
            if len(others) >= (1 if ".." in "".join(parts) else _SHORTEST_RUN - 1):
                span = f"{first}..{others[-1][0]}"
                kept[start] = (*parts[:place], span, *parts[place + 1 :]), rest
                for _, index in others:
                    del kept[index]
    return list(kept.values())


def _aligned(rows: Sequence[_Row]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
