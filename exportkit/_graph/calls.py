"""Matching, reading and editing single calls of ATen ops, as rewrite rules need to."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from exportkit._graph.types.recorded import example_sizes, expressions, sizes_from_data
from exportkit._graph.walk import arguments_of, unwrap_call
from exportkit._torch.operators import schema_of
from exportkit._torch.shapes.symbols import SYMBOLIC
from exportkit._torch.spellings import READS_NO_DATA

NUMBERS = (int, float, *SYMBOLIC)

Ops = frozenset[Callable[..., Any]]


def aten_ops(*names: str) -> Ops:
    """The ATen overloads with these names, such as `"mul.Tensor"`, or `"relu"` for the default.

    A rewrite must match overloads and not op names, because another overload of the same op may
    write to an `out=` argument, or take other arguments.
    """
    parts = (name.partition(".") for name in names)
    return frozenset(
        getattr(getattr(torch.ops.aten, op), kind or "default") for op, _, kind in parts
    )


READS_SHAPE_ONLY = aten_ops("sym_size.int", "sym_numel")
"""The ops that read only the sizes of a tensor, and neither its elements nor its strides."""


def aten_name(node: Node) -> str:
    """The name of the node's ATen op without its overload, or "" for any other node.

    Use it to exclude nodes from a rewrite. To select nodes for one, use `aten_ops`.
    """
    schema = schema_of(node.target)
    return schema.name if schema is not None and schema.namespace == "aten" else ""


def op_name(node: Node) -> str:
    """What a node calls, for a person to read: `aten.add.Tensor`, `cond` or `getitem`."""
    function, _ = unwrap_call(node)
    return str(function if schema_of(function) else getattr(function, "__name__", function))


def has_tag(node: Node, tag: torch.Tag) -> bool:
    return tag in getattr(node.target, "tags", ())


def is_size_formula(node: Node) -> bool:
    """Whether the node works out a number from shapes or numbers, and so can be run again."""
    return node.target in READS_SHAPE_ONLY or is_arithmetic(node)


def is_arithmetic(node: Node) -> bool:
    """Whether this is a number computed from numbers."""
    # Only Python's arithmetic counts. A torch op may return another number each time.
    in_python = node.op == "call_function" and schema_of(node.target) is None
    return in_python and all(map(is_number, (node, *node.all_input_nodes)))


def is_number(node: Node) -> bool:
    return isinstance(node.meta.get("val"), NUMBERS)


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
    """Whether two fake tensors have the same dtype, device, shape and strides."""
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
    """The nodes that make up a call of which only the first result is used, or else an empty list.

    Those are the call and its `getitem` nodes, if any. The last of them holds the first result.
    """
    if tensor_of(node) is not None:
        return [node]
    used = [user for user in node.users if user.users]
    if [(user.target, user.args) for user in used] != [(operator.getitem, (node, 0))]:
        return []
    return [node, *(user for user in node.users if not user.users), *used]


def both_feed_data_sizes(first: Node, second: Node) -> bool:
    """Whether each node is read by an op, such as `nonzero`, whose result's size depends on data.

    Such nodes must not be merged, because torch fails to trace two of these ops on one tensor.
    """
    return all(any(map(sizes_from_data, node.users)) for node in (first, second))


def replace_call_(old: Node, new: Node) -> None:
    """Make every user of `old` use `new`, and erase `old`, without any checks."""
    old.replace_all_uses_with(new)
    old.graph.erase_node(old)


def is_read(node: Node) -> bool:
    """Whether any user reads the elements of the node's tensor, and not only its type."""
    return any(map(reads_data, node.users))


def reads_data(call: Node) -> bool:
    """Whether the call may read the elements of its inputs, and not only their types."""
    return str(call.target) not in READS_NO_DATA
