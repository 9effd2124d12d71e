"""Finding the parts of a graph, such as its inputs and subgraphs, and what a node refers to."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from typing import Any

from torch import nn
from torch.fx import Graph, GraphModule, Node

from exportkit._torch.operators import higher_order_name, schema_of


def graph_modules(root: nn.Module) -> list[GraphModule]:
    """Every graph module at or under `root`, once each, starting with the outermost."""
    return [module for module in root.modules() if isinstance(module, GraphModule)]


def all_nodes(root: nn.Module) -> Iterator[Node]:
    """The nodes of every graph at or under `root`."""
    for module in graph_modules(root):
        yield from module.graph.nodes


def placeholders(graph: Graph) -> list[Node]:
    """The graph's placeholders, in order."""
    return list(graph.find_nodes(op="placeholder"))


def outputs(graph: Graph) -> list[Any]:
    """The nodes and literals that the graph returns, as a flat list."""
    return flatten(graph.output_node().args)


def is_erased(node: Node) -> bool:
    """Whether the node has been taken out of its graph."""
    return node.prev.next is not node


def flatten(arguments: Any) -> list[Any]:
    """The nodes and literals in a nest of tuples, lists and dicts."""
    if isinstance(arguments, dict):
        arguments = list(arguments.values())
    if isinstance(arguments, tuple | list):
        return [leaf for item in arguments for leaf in flatten(item)]
    return [arguments]


def attribute_of(node: Node, root: nn.Module | None = None) -> Any:
    """The attribute that a `get_attr` or `call_module` node names, in `root` or its own module."""
    owner = node.graph.owning_module if root is None else root
    return reduce(getattr, str(node.target).split("."), owner)


def attributes_of(nodes: Iterable[Node], root: nn.Module | None = None) -> dict[str, Any]:
    """The attributes that these nodes name, by qualified name. Other nodes are skipped."""
    return {str(node.target): attribute_of(node, root) for node in nodes if names_attribute(node)}


def weights_of_callee(node: Node, root: nn.Module | None = None) -> Iterator[str]:
    """The qualified names of the parameters and buffers of what a `call_module` node calls."""
    callee = attribute_of(node, root)
    for members in (callee.named_parameters, callee.named_buffers):
        yield from (name for name, _ in members(node.target, remove_duplicate=False))


def names_attribute(node: Node) -> bool:
    """Whether the node's target is the qualified name of an attribute of the graph's module."""
    return node.op in ("get_attr", "call_module")


def used_children(graph: Graph) -> set[str]:
    """The first component of each qualified name that a node of the graph refers to."""
    return {str(node.target).partition(".")[0] for node in graph.nodes if names_attribute(node)}


def find_attribute(root: Any, name: str) -> Any:
    """The attribute with this qualified name, or None."""
    return reduce(lambda owner, step: getattr(owner, step, None), name.split("."), root)


def ancestors(nodes: Iterable[Node], *, after: Node | None = None) -> set[Node]:
    """These nodes and those that they are computed from, going back no further than `after`."""
    found = set(nodes)
    pending = list(found)
    while pending:
        inputs = pending.pop().all_input_nodes
        new = {node for node in inputs if node not in found and (after is None or node > after)}
        found |= new
        pending += new
    return found


def unwrap_call(node: Node) -> tuple[Any, Sequence[Any]]:
    """The function that a node calls and its positional arguments, seen through `with_effects`."""
    if higher_order_name(node.target) == "with_effects":
        return node.args[1], node.args[2:]
    return node.target, node.args


def arguments_of(node: Node) -> dict[str, Any]:
    """Every argument of an op by name, in the order of its schema, with defaults filled in.

    A node that calls no op has none.
    """
    schema = schema_of(node.target)
    return {} if schema is None else schema.bind(node.args, node.kwargs)
