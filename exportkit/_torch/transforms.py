"""The nodes that tracing adds around casts and function transforms."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.fx import Graph, Node

from exportkit._torch.operators import switches_mode


def is_type_assertion(node: Node) -> bool:
    """Whether this is the check of dtype, device and layout that export puts before each `to`."""
    return node.target is torch.ops.aten._assert_tensor_metadata.default


def nesting_change(target: object) -> int:
    """1 for a function that opens a `vmap`, `jvp` or autocast block, -1 for one that closes it."""
    words = set(getattr(target, "__name__", "").split("_")) if switches_mode(target) else set()
    return bool(words & {"increment", "enter"}) - bool(words & {"decrement", "exit"})


def nodes_in_transforms(graph: Graph) -> set[Node]:
    """The nodes inside a block that `nesting_change` knows. Their tensors may be wrappers."""
    inside, depth = set(), 0
    for node in graph.nodes:
        depth += nesting_change(node.target)
        if depth > 0:
            inside.add(node)
    return inside


def is_autocast_on() -> bool:
    """Whether autocast is on for any type of device."""
    return torch._C._is_any_autocast_enabled()


def batch_sizes(graph: Graph) -> dict[Node, dict[int, Any]]:
    """For each node, the size of each dim that `vmap` hides from its shape, by level of nesting."""
    hidden: dict[Node, dict[int, Any]] = {}
    for node in graph.nodes:
        args: Any = node.args
        sizes = {level: n for each in node.all_input_nodes for level, n in hidden[each].items()}
        name = getattr(node.target, "__name__", "")
        if name == "_add_batch_dim":
            sizes[args[2]] = args[0].meta["val"].shape[args[1]]
        elif name == "_remove_batch_dim":
            sizes.pop(args[1], None)
        hidden[node] = {} if isinstance(node.meta.get("val"), torch.SymInt) else sizes
    return hidden


@contextmanager
def without_autocast() -> Iterator[None]:
    """Leave the caller's autocast blocks, on every type of device. A new block can be entered."""
    with torch._C._DisableAutocast():
        yield
