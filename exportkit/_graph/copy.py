"""Copying a graph module without renaming its nodes."""

from __future__ import annotations

import copy
from typing import Any

from torch import nn
from torch.fx import Graph, GraphModule

from exportkit._graph.walk import (
    attributes_of,
)
from exportkit._torch.codegen import set_name_


def copy_graph_module(module: GraphModule) -> GraphModule:
    """A module with its own graph, subgraphs and metadata dictionaries, and the same tensors.

    Nodes keep their names, and a body that several nodes share stays shared. Attributes that no
    node uses are left out.
    """
    return _copy(module, {})


def module_around(graph: Graph, root: nn.Module) -> GraphModule:
    """A module for `graph` with copies of the subgraphs that it names in `root`, and its `meta`."""
    return _module_around(graph, root, {})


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


def _copy(module: GraphModule, copies: dict[GraphModule, GraphModule]) -> GraphModule:
    if module not in copies:
        copies[module] = _module_around(copy_graph(module.graph), module, copies)
    return copies[module]


def _module_around(
    graph: Graph, root: nn.Module, copies: dict[GraphModule, GraphModule]
) -> GraphModule:
    attributes = {
        name: _copy(value, copies) if isinstance(value, GraphModule) else value
        for name, value in attributes_of(graph.nodes, root).items()
    }
    result = GraphModule(attributes, graph)
    result.training = root.training
    if isinstance(root, GraphModule):
        result.meta = copy_meta(root.meta)
    return result
