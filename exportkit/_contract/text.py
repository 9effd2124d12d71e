"""How an input and a refusal read. Nothing here needs torch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from exportkit._contract.spec import (
    ConstantLeaf,
    ContainerNode,
    NumberLeaf,
    ObjectLeaf,
    SpecNode,
    TensorLeaf,
)
from exportkit._errors import Violation
from exportkit._symbolic.expressions import render
from exportkit._text import MAX_SHOWN, clipped, counted, short_type, tensor_type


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
