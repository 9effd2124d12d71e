"""How specs and refusals read. Nothing here needs torch."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence

from exportkit._contract.elements import shown_ends
from exportkit._contract.narrow import enforced, ranges_of
from exportkit._contract.spec import (
    ConstantLeaf,
    ContainerNode,
    ElementLimit,
    NumberLeaf,
    ObjectLeaf,
    Spec,
    SpecNode,
    TensorLeaf,
    in_call_order,
    leaves,
)
from exportkit._errors import Violation
from exportkit._symbolic.expressions import Condition, render
from exportkit._symbolic.intervals import describe_range
from exportkit._text import MAX_SHOWN, because, clipped, counted, listed, short_type, tensor_type


def describe(node: SpecNode) -> str:
    """What the program takes at this place: `f32[batch, 8]`, `int n`, `None`, `list of 3`."""
    match node:
        case TensorLeaf():
            return tensor_type(node.dtype, map(render, node.shape))
        case NumberLeaf():
            return node.type if node.size is None else f"int {render(node.size)}"
        case ConstantLeaf():
            return clipped(str(node))
        case ContainerNode(kind="sequence" | "mapping"):
            return f"{short_type(node.type)} of {len(node.children)}"
        case ContainerNode() | ObjectLeaf():
            return short_type(node.type)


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
    """A table of the inputs, then the dims and limits. `remarks` go beside their paths."""
    inputs = [
        (path, describe(leaf), _placement(leaf), (remarks or {}).get(path, ""))
        for path, leaf in leaves(in_call_order(spec))
    ]
    held = enforced(spec)
    ranges = ranges_of(held)
    dims = [
        (dim.name, describe_range(ranges[dim.name]) + _reasons(dim.min_reason, dim.max_reason))
        for dim in held.dims
    ]
    conditions = list(map(_condition, held.conditions))
    conditions += [
        f"{listed(alias.paths)} are {'one tensor' if alias.mutated else 'equal'}"
        for alias in spec.aliases
    ]
    options = ["strict"] * spec.strict + ["checks values"] * spec.values
    options += [f"ignores {code}" for code in sorted(spec.ignore)]
    sections = {
        "Inputs": _aligned(inputs) or ["none"],
        "Dims": _aligned(dims),
        "Conditions": conditions,
        "Elements": _aligned(list(map(_elements, spec.elements))),
        "Safe conditions": [] if spec.values else list(map(_condition, spec.safe_conditions)),
        "Unproven": _folded(unproven_of(spec) if spec.values else spec.unproven or ()),
        "Options": options,
    }
    return "\n".join("\n  ".join([title, *lines]) for title, lines in sections.items() if lines)


def unproven_of(spec: Spec) -> tuple[str, ...]:
    """A line for each op that the limits do not vouch for, or one that says nothing is known."""
    if spec.unproven is None:
        return ("every op: the contract was stored before limits were derived; make it again",)
    return spec.unproven


def _folded(lines: Sequence[str]) -> list[str]:
    return [line if n == 1 else f"{line} ({n} ops)" for line, n in Counter(lines).items()]


def _condition(condition: Condition) -> str:
    return render(condition.expr) + because(condition.reason)


def _reasons(*reasons: str) -> str:
    return because(listed(dict.fromkeys(filter(None, reasons))))


def _elements(limit: ElementLimit) -> tuple[str, str]:
    low, high = shown_ends([limit], {})
    if low is None or high is None:
        allowed = f"at least {low}" if high is None else f"at most {high}"
        allowed = "any that do not overflow" if low is high else allowed
    else:
        allowed = f"between {low} and {high}"
    allowed += "" if limit.ignore_index is None else f", or {limit.ignore_index}"
    allowed += ", rising from 0" * limit.offsets
    where = limit.path
    if limit.stretch:
        axis, start, stop = limit.stretch
        span = (
            start
            if stop == (start + 1 or None)
            else f"{start or ''}:{'' if stop is None else stop}"
        )
        where += f"[{':, ' * axis}{span}]"
    return where, allowed + _reasons(limit.min_reason, limit.max_reason)


def _placement(leaf: SpecNode) -> str:
    if not isinstance(leaf, TensorLeaf):
        return ""
    return leaf.device if leaf.layout == "strided" else f"{leaf.device}, {leaf.layout}"


def _aligned(rows: Sequence[tuple[str, ...]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
