"""How specs and refusals read. Nothing here needs torch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from exportkit._contract.plan import ranges_of
from exportkit._contract.spec import (
    ConstantLeaf,
    ContainerNode,
    NumberLeaf,
    ObjectLeaf,
    Spec,
    SpecNode,
    TensorLeaf,
    in_call_order,
    leaves,
)
from exportkit._errors import Violation
from exportkit._symbolic.expressions import render
from exportkit._symbolic.intervals import describe_range
from exportkit._text import MAX_SHOWN, clipped, counted, listed, short_type, tensor_type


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


def _placement(leaf: SpecNode) -> str:
    if not isinstance(leaf, TensorLeaf):
        return ""
    return leaf.device if leaf.layout == "strided" else f"{leaf.device}, {leaf.layout}"


def _aligned(rows: Sequence[tuple[str, ...]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
