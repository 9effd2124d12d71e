"""How specs and refusals read. Nothing here needs torch."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping, Sequence

from exportkit._errors import Violation
from exportkit._inputs.expressions import render
from exportkit._inputs.intervals import Interval
from exportkit._inputs.plan import ranges_of
from exportkit._inputs.spec import (
    Constant,
    Container,
    Node,
    Number,
    Object,
    Spec,
    Tensor,
    in_call_order,
    leaves,
)

MAX_SHOWN = 12
"""The most problems that the text of an error shows, and the most items that a message lists."""

_SHORT_KINDS = {"float": "f", "bfloat": "bf", "int": "i", "uint": "u", "complex": "c"}


def short_dtype(dtype: str) -> str:
    """`f32` for `float32`, `bf16` for `bfloat16`, `bool` for `bool`."""
    kind, rest = re.fullmatch(r"(\D*)(.*)", dtype, re.DOTALL).groups()  # type: ignore[union-attr]
    return _SHORT_KINDS.get(kind, kind) + rest


def tensor_type(dtype: str, sizes: Iterable[object]) -> str:
    return f"{short_dtype(dtype)}[{', '.join(map(str, sizes))}]"


def short_type(name: str) -> str:
    return name.rpartition(".")[2]


def describe(node: Node) -> str:
    """What the program takes at this place: `f32[batch, 8]`, `int n`, `None`, `list of 3`."""
    match node:
        case Tensor():
            return tensor_type(node.dtype, map(render, node.shape))
        case Number():
            return node.type if node.size is None else f"int {render(node.size)}"
        case Constant():
            return clipped(str(node))
        case Container(kind="sequence" | "mapping"):
            return f"{short_type(node.type)} of {len(node.children)}"
        case Container() | Object():
            return short_type(node.type)


def describe_range(limits: Interval) -> str:
    low, high = limits
    if high == math.inf:
        return "any int" if low == -math.inf else f"at least {low}"
    if low == high:
        return str(low)
    return f"at most {high}" if low == -math.inf else f"between {low} and {high}"


def clipped(text: str, length: int = 80) -> str:
    return text if len(text) <= length else f"{text[: length - 3]}..."


def listed(items: Sequence[str]) -> str:
    """`a, b and c`, cut short if there are many."""
    if len(items) > MAX_SHOWN:
        items = [*items[:MAX_SHOWN], f"{len(items) - MAX_SHOWN:,} more"]
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {plural or f'{noun}s'}"


def report(violations: Sequence[Violation], headings: Mapping[str, str]) -> str:
    """The text of an `InputError`. A heading sums up the input at a path."""
    lines = [f"{counted(len(violations), 'problem')} with the inputs", ""]
    previous = None
    for violation in violations[:MAX_SHOWN]:
        heading = headings.get(violation.path)
        if heading and violation.path != previous:
            lines.append(f"  {violation.path}: {heading}")
        lines.append(f"    {violation.message}" if heading else f"  {violation}")
        previous = violation.path
    if len(violations) > MAX_SHOWN:
        lines.append(f"  ... and {len(violations) - MAX_SHOWN:,} more; .violations has them all")
    return "\n".join(lines)


def summary(spec: Spec, remarks: Mapping[str, str] | None = None) -> str:
    """A table of the inputs, then the dims and conditions. `remarks` go beside their paths."""
    inputs = [
        (path, describe(leaf), _placement(leaf), (remarks or {}).get(path, ""))
        for path, leaf in leaves(in_call_order(spec))
    ]
    dims = [(name, describe_range(limits)) for name, limits in ranges_of(spec).items()]
    conditions = [render(condition.expr) for condition in spec.conditions]
    conditions += [
        f"{listed(alias.paths)} are {'one tensor' if alias.mutated else 'equal'}"
        for alias in spec.aliases
    ]
    options = ["strict"] * spec.strict + [f"ignores {code}" for code in sorted(spec.ignore)]
    sections = {
        "Inputs": _aligned(inputs) or ["none"],
        "Dims": _aligned(dims),
        "Conditions": conditions,
        "Options": options,
    }
    return "\n".join("\n  ".join([title, *lines]) for title, lines in sections.items() if lines)


def _placement(leaf: Node) -> str:
    if not isinstance(leaf, Tensor):
        return ""
    return leaf.device if leaf.layout == "strided" else f"{leaf.device}, {leaf.layout}"


def _aligned(rows: Sequence[tuple[str, ...]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
