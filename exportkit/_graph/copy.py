"""Copying a graph module without renaming its nodes."""

from __future__ import annotations

import copy
from typing import Any

from torch import nn
from torch.fx import Graph, GraphModule

from exportkit._graph.walk import attributes_of
from exportkit._torch.fx.codegen import set_name_


def copy_graph_module(module: GraphModule) -> GraphModule:
    """A module with its own graph, subgraphs and metadata dictionaries, and the same tensors.

    Nodes keep their names, and a body that several nodes share stays shared. Attributes that no
    node uses are left out.
    """
    return module_around(copy_graph(module.graph), module)


def module_around(
    graph: Graph, root: nn.Module, copies: dict[GraphModule, GraphModule] | None = None
) -> GraphModule:
    """A module for `graph` with the attributes and `meta` of `root`, and copies of its subgraphs.

    `copies` has the subgraphs that were copied so far, so that each is copied only once.
    """
    copies = {} if copies is None else copies
    attributes = attributes_of(graph.nodes, root)
    for name, value in attributes.items():
        if isinstance(value, GraphModule):
            if value not in copies:
                copies[value] = module_around(copy_graph(value.graph), value, copies)
            attributes[name] = copies[value]
    result = GraphModule(attributes, graph)
    result.training = root.training
    if isinstance(root, GraphModule):
        result.meta = copy_meta(root.meta)
    return result


def copy_graph(graph: Graph) -> Graph:
    """A graph with the same nodes under the same names, and the same calling convention."""
    result = copy.deepcopy(graph)
    for new, old in zip(result.nodes, graph.nodes, strict=True):
        set_name_(new, old.name)
        new.meta = copy_meta(old.meta)
    return result


def copy_meta(meta: dict[str, Any]) -> dict[str, Any]:
    """Metadata whose nested dictionaries and lists can be edited apart from the original's."""
    return {key: _copy_containers(value) for key, value in meta.items()}


def _copy_containers(value: Any) -> Any:
    if type(value) is dict:
        return copy_meta(value)
    if type(value) is list:
        return [_copy_containers(item) for item in value]
    return value
