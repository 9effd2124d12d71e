"""Running nodes one by one, on real or fake values.

`torch.fx.Interpreter` runs a whole graph and stops at the first error. These functions can run
just some of the nodes, and go on past one that fails.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from torch.fx import Node, map_arg

from exportkit._graph.walk import attribute_of

NO_VALUE = object()
"""The result of a node that could not be run."""


def call_node(
    node: Node, value_of: Callable[[Node], Any], attribute: Callable[[Node], Any] = attribute_of
) -> Any:
    """Run any node other than a placeholder, and return its result.

    Args:
        node: The node.
        value_of: Returns the value of one of its inputs.
        attribute: Returns the attribute that a `get_attr` or `call_module` node names.
    """
    args, kwargs = map_arg((node.args, node.kwargs), value_of)
    match node.op, node.target:
        case "output", _:
            return args[0]
        case "get_attr", _:
            return attribute(node)
        case "call_method", str(name):
            return getattr(args[0], name)(*args[1:], **kwargs)
    return (node.target if callable(node.target) else attribute(node))(*args, **kwargs)


def run_nodes(
    nodes: Sequence[Node], run: Callable[[Node, dict[Node, Any]], Any]
) -> Iterator[tuple[Node, Any]]:
    """Run the nodes in order, and yield each with its value. A value is freed after its last use.

    Args:
        nodes: The nodes.
        run: Returns the value of a node, given the values so far. If it returns `NO_VALUE`, the
            node is skipped, and so is every node that depends on it.
    """
    values: dict[Node, Any] = {}
    for node, spent in last_uses(nodes):
        if all(source in values for source in node.all_input_nodes):
            values[node] = run(node, values)
            if values[node] is NO_VALUE:
                del values[node]
            else:
                yield node, values[node]
        for source in spent:
            values.pop(source, None)


def last_uses(nodes: Iterable[Node]) -> Iterator[tuple[Node, list[Node]]]:
    """Each node, with those of its inputs (and itself) that no later node reads."""
    nodes = list(nodes)
    last = {source: node for node in nodes for source in (*node.all_input_nodes, node)}
    for node in nodes:
        yield node, [source for source in (*node.all_input_nodes, node) if last[source] is node]
