"""Reading and editing one call of an ATen op."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from exportkit._graph.types.recorded import example_sizes, expressions, sizes_from_data
from exportkit._graph.walk import arguments_of
from exportkit._torch.operators import schema_of
from exportkit._torch.spellings import READS_NO_DATA

Ops = frozenset[Callable[..., Any]]


def aten_ops(*names: str) -> Ops:
    """The ATen overloads with these names, such as `"mul.Tensor"`, or `"relu"` for the default.

    A rewrite matches these and never an op's name, because another overload of the same name may
    write to an `out=` argument, or take other arguments.
    """
    parts = (name.partition(".") for name in names)
    return frozenset(
        getattr(getattr(torch.ops.aten, op), kind or "default") for op, _, kind in parts
    )


READS_SHAPE_ONLY = aten_ops("sym_size.int", "sym_numel")
"""Ops that see neither the values nor the strides of a tensor."""


def aten_name(node: Node) -> str:
    """The name of the node's ATen op without its overload, or "" for any other node.

    It is for ruling a node out. To pick a node for a rewrite, use `aten_ops`.
    """
    schema = schema_of(node.target)
    return schema.name if schema is not None and schema.namespace == "aten" else ""


def has_tag(node: Node, tag: torch.Tag) -> bool:
    return tag in getattr(node.target, "tags", ())


def writes_out(node: Node) -> bool:
    """Whether the node is the `out=` form of an op, which may also resize what it writes."""
    schema = schema_of(node.target)
    return schema is not None and schema.has_out


def first_argument(node: Node) -> Any:
    return next(iter(arguments_of(node).values()), None)


def set_argument_(node: Node, name: str, value: Any) -> None:
    """Set a positional argument, whether or not the call spelled it out."""
    arguments = {**arguments_of(node), name: value}
    names = list(arguments)[: max(len(node.args), list(arguments).index(name) + 1)]
    node.args = tuple(arguments[name] for name in names)
    node.kwargs = {name: value for name, value in node.kwargs.items() if name not in names}


def tensor_of(argument: Any) -> torch.Tensor | None:
    """The fake value of a node that gives one plain strided tensor, or else None."""
    value = argument.meta.get("val") if isinstance(argument, Node) else None
    if not isinstance(value, torch.Tensor) or value.is_nested or value.is_quantized:
        return None
    return value if value.layout is torch.strided else None


def same_layout(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether two fake tensors have one dtype, device, shape and strides."""
    strides = example_sizes(first.stride())
    return (
        (first.dtype, first.device) == (second.dtype, second.device)
        and expressions(first.shape) == expressions(second.shape)
        and (
            expressions(first.stride()) == expressions(second.stride())
            or (None not in strides and strides == example_sizes(second.stride()))
        )
    )


def with_first_result(node: Node) -> list[Node]:
    """The call, and the node that picks its first result. Nothing if other results are used."""
    if tensor_of(node) is not None:
        return [node]
    used = [user for user in node.users if user.users]
    if [(user.target, user.args) for user in used] != [(operator.getitem, (node, 0))]:
        return []
    return [node, *(user for user in node.users if not user.users), *used]


def both_feed_data_sizes(first: Node, second: Node) -> bool:
    """Whether a data-dependent op reads each. Tracing fails if two of those come to share one."""
    return all(any(map(sizes_from_data, node.users)) for node in (first, second))


def replace_call_(old: Node, new: Node) -> None:
    old.replace_all_uses_with(new)
    old.graph.erase_node(old)


def is_read(node: Node) -> bool:
    """Whether anything sees the values of a tensor, and not only its type."""
    return any(map(reads_data, node.users))


def reads_data(call: Node) -> bool:
    return str(call.target) not in READS_NO_DATA
