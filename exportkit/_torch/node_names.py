"""The table in which a graph keeps its nodes' names."""

from __future__ import annotations

from torch.fx import Node
from torch.fx import graph as fx_graph


def set_name_(node: Node, name: str) -> None:
    """Give a node exactly this name, and keep later nodes from taking it."""
    if node.name != name:
        node.name = name
        node.graph._graph_namespace._rename_object(node, name)


def is_reserved(name: str) -> bool:
    """Whether this is a keyword, a builtin or a global of fx's generated code."""
    return name in fx_graph._illegal_names
