"""A copy of a graph module that is made only to be run."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch.fx import Graph, GraphModule, Node, map_arg

from exportkit._graph.walk import attribute_of, placeholders
from exportkit._torch.operators import higher_order_name


def direct_module(module: GraphModule, parameters: Sequence[Node] | None = None) -> GraphModule:
    """A copy without metadata, in which `invoke_subgraph` is a plain call of its body.

    With grad enabled, torch traces the body of an `invoke_subgraph` again on every call.

    Args:
        parameters: The placeholders, in the order in which the copy takes them.
    """
    graph = Graph()
    # The names are made up, as those that a model chose need not be valid here.
    copies = {
        node: graph.placeholder(f"input_{index}")
        for index, node in enumerate(parameters or placeholders(module.graph))
    }
    attributes: dict[str, Any] = {}
    for node in module.graph.nodes:
        if node.op == "placeholder":
            continue
        args, kwargs = map_arg((node.args, node.kwargs), copies.__getitem__)
        if node.op in ("get_attr", "call_module") and node.target not in attributes:
            value = attribute_of(node, module)
            attributes[node.target] = (
                direct_module(value) if isinstance(value, GraphModule) else value
            )
        if higher_order_name(node.target) == "invoke_subgraph":
            body, _identifier, *operands = args
            copies[node] = graph.call_module(body.target, tuple(operands))
        else:
            copies[node] = graph.create_node(node.op, node.target, args, kwargs)
    return GraphModule(attributes, graph)
