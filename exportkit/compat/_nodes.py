"""Splitting, inlining, replacing and going through nodes."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TypeVar

from torch.fx import GraphModule, Node

from exportkit._errors import GraphError
from exportkit._graph.edit.inline import inline_node_
from exportkit._graph.edit.replace import replace_node_
from exportkit._graph.edit.split import split_sequential
from exportkit.compat._errors import raising

Callback = Callable[[Node], object]
Nodes = TypeVar("Nodes", bound=Iterable[Node])


def sequential_split(gm: GraphModule, node_call_back: Callback) -> GraphModule:
    """A module that calls parts of `gm` in order. Each node that the callback picks starts one."""
    return split_sequential(gm, node_call_back)


def node_inline_(call_mod_node: Node, *, recompile: bool = True) -> GraphModule | None:
    """Replace a `call_module` node with its callee's graph, and return the parent module.

    `recompile`, which later versions of torch pass, is ignored: the code is never left stale.
    """
    with raising(AssertionError):
        inline_node_(call_mod_node)
    return call_mod_node.graph.owning_module


def node_replace_(old_node: Node, new_node: Node) -> None:
    """Make the users of `old_node` use `new_node`, and erase it unless `new_node` needs it."""
    try:
        replace_node_(old_node, new_node)
    except GraphError:
        # torch accepts a node from another graph or a later place, for the caller to move.
        old_node.replace_all_uses_with(new_node, lambda user: user is not new_node)
        if not old_node.users:
            old_node.graph.erase_node(old_node)


def nodes_filter(nodes: Iterable[Node], node_call_back: Callback) -> list[Node]:
    """The nodes that the callback picks."""
    return list(filter(node_call_back, nodes))


def nodes_first(nodes: Iterable[Node], node_call_back: Callback | None = None) -> Node | None:
    """The first node that the callback picks, or the first of all without one, or None."""
    return next(filter(node_call_back, nodes), None)


def nodes_count(nodes: Iterable[Node], node_call_back: Callback) -> int:
    """How many nodes the callback picks."""
    return sum(1 for _ in filter(node_call_back, nodes))


def nodes_map(nodes: Nodes, node_call_back: Callback) -> Nodes:
    """Call the callback on each node in turn, and return `nodes` itself."""
    for each in nodes:
        node_call_back(each)
    return nodes
