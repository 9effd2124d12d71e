"""Direct modules, and their form as plain data that can be pickled.

A direct module is a copy of a graph module that is made only to be run. It has no metadata, and it
calls the body of an `invoke_subgraph` directly, as a submodule.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node, map_arg

from exportkit._errors import UnsupportedError
from exportkit._formats import constants
from exportkit._graph.walk import attribute_of, attributes_of, names_attribute, placeholders
from exportkit._torch.operators import higher_order_name, schema_of


def direct_module(
    module: GraphModule,
    parameters: Sequence[Node] | None = None,
    adjust: Callable[[Node, Mapping[Node, Node]], None] | None = None,
) -> GraphModule:
    """A copy without metadata, in which `invoke_subgraph` is a plain call of its body.

    That is faster because, with grad enabled, torch traces the body again on every call of the op.

    Args:
        module: The module to copy.
        parameters: The placeholders, in the order in which the copy takes them.
        adjust: Called after each node other than a placeholder is copied, in subgraphs too. It gets
            the node and the copies so far, and may edit the copy or give it a `meta` of plain data.
    """
    graph = Graph()
    # The placeholders get new names, because those from the model may be invalid in Python code.
    copies = {
        node: graph.placeholder(f"input_{index}")
        for index, node in enumerate(parameters or placeholders(module.graph))
    }
    attributes: dict[str, Any] = {}
    for node in module.graph.nodes:
        if node.op == "placeholder":
            continue
        args, kwargs = map_arg((node.args, node.kwargs), copies.__getitem__)
        if names_attribute(node) and node.target not in attributes:
            value = attribute_of(node, module)
            is_body = isinstance(value, GraphModule)
            attributes[node.target] = direct_module(value, None, adjust) if is_body else value
        if higher_order_name(node.target) == "invoke_subgraph":
            body, _identifier, *operands = args
            copies[node] = graph.call_module(body.target, tuple(operands))
        else:
            copies[node] = graph.create_node(node.op, node.target, args, kwargs)
        if adjust is not None:
            adjust(node, copies)
    return GraphModule(attributes, graph)


def as_data(module: GraphModule) -> dict[str, Any]:
    """A direct module in a form that pickles.

    fx pickles a module as source code, and traces that code to load it. The trace turns each op
    without inputs into a constant, drops autocast and `no_grad` blocks, and fails on control flow.
    """
    numbers = {node: number for number, node in enumerate(module.graph.nodes)}
    return {
        "attributes": _encode(attributes_of(numbers, module), numbers),
        "nodes": [(n.op, _encode((n.target, n.args, n.kwargs), numbers), n.meta) for n in numbers],
    }


def from_data(data: Mapping[str, Any]) -> GraphModule:
    """The module that `as_data` was given. Raises `UnsupportedError` if an op is not defined."""
    graph = Graph()
    nodes: list[Node] = []
    for op, call, meta in data["nodes"]:
        nodes.append(graph.create_node(op, *_decode(call, nodes)))
        nodes[-1].meta = dict(meta)
    return GraphModule(_decode(data["attributes"], nodes), graph)


def _encode(value: Any, numbers: Mapping[Node, int]) -> tuple[str, Any]:
    match value:
        case Node():
            return "node", numbers[value]
        case GraphModule():
            return "body", as_data(value)
        case torch.memory_format():  # torch.save cannot pickle one.
            return "constant", json.dumps(constants.encode(value))
        case dict():
            return "dict", {key: _encode(item, numbers) for key, item in value.items()}
        case slice():
            return "slice", [_encode(end, numbers) for end in (value.start, value.stop, value.step)]
        case list() | tuple():
            kind = "list" if isinstance(value, list) else "tuple"
            return kind, [_encode(item, numbers) for item in value]
    if name := higher_order_name(value):
        return "operator", f"higher_order.{name}"
    return ("operator", str(value)) if schema_of(value) else ("value", value)


def _decode(data: tuple[str, Any], nodes: Sequence[Node]) -> Any:
    kind, content = data
    match kind:
        case "node":
            return nodes[content]
        case "body":
            return from_data(content)
        case "constant":
            return constants.decode(json.loads(content))
        case "dict":
            return {key: _decode(item, nodes) for key, item in content.items()}
        case "slice":
            return slice(*(_decode(end, nodes) for end in content))
        case "list" | "tuple":
            items = [_decode(item, nodes) for item in content]
            return items if kind == "list" else tuple(items)
        case "operator":
            return _operator(content)
    return content


def _operator(name: str) -> Any:
    try:
        return reduce(getattr, name.split("."), torch.ops)
    except AttributeError:
        raise UnsupportedError(
            f"the graph calls torch.ops.{name}, which is not defined; import the library that "
            "defines it before loading"
        ) from None
