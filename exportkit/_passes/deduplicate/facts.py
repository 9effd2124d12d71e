"""What the search needs to know about each node of a graph."""

from __future__ import annotations

import operator
from collections.abc import Collection
from itertools import pairwise

import torch
from torch.fx import Graph, Node

from exportkit._graph.effects.memory import Memory
from exportkit._graph.types.recorded import sizes_from_data
from exportkit._graph.walk import flatten, placeholders
from exportkit._passes.deduplicate.labels import Labels, operands_of
from exportkit._passes.deduplicate.order import dependents
from exportkit._torch.operators import higher_order_name
from exportkit._torch.transforms import is_type_assertion, nesting_change

# One node from each copy of a region.
Column = tuple[Node, ...]


class Facts:
    """A graph as it was when this was made.

    Args:
        pinned: The names of nodes that no body may hold.

    Attributes:
        position: The place of each node in the graph.
        labels: For each node that a body may hold, a number that its likes share.
        operands: The inputs of each node, in an order that its likes share.
        dependents: The nodes that each node must not be moved past.
        origin: For each node, the earliest one whose tensor it may be, as `x.contiguous()` may be
            `x`.
        previous: The node before each one, among those that a body may hold.
        following: The node after each one, among the same.
    """

    def __init__(self, graph: Graph, pinned: Collection[str]) -> None:
        # A caller may pass one tensor for two inputs.
        self.memory = Memory(graph, shared=[placeholders(graph)])
        self.position = {node: index for index, node in enumerate(graph.nodes)}
        self.operands = {node: operands_of(node) for node in graph.nodes}
        self.dependents = dependents(graph, self.memory)
        self.labels: dict[Node, int] = {}
        self.origin: dict[Node, Node] = {}
        labels, depth = Labels(), 0
        numbers: dict[str, int] = {}
        for node in graph.nodes:
            depth += nesting_change(node.target)
            if depth == 0 and node.name not in pinned and self._fits_in_body(node):
                self.labels[node] = numbers.setdefault(labels.label(node), len(numbers))
            self.origin[node] = self._origin(node, labels)
        self.following = dict(pairwise(self.labels))
        self.previous = {second: first for first, second in self.following.items()}

    def inputs(self, column: Column) -> list[Column]:
        """The columns that a column reads. Their nodes need not be alike."""
        return list(zip(*(self.operands[node] for node in column), strict=True))

    def is_written_after(self, node: Node) -> bool:
        """Whether a later node may write this node's memory."""
        return any(writer > node for writer in self.memory.writers(node)[-1:])

    def _fits_in_body(self, node: Node) -> bool:
        """Sizes and their assertions stay outside, where input checks are read from."""
        if node.op != "call_function" or higher_order_name(node.target) == "invoke_subgraph":
            return False
        if self.memory.effects[node].effectful or sizes_from_data(node):
            return False
        if node.target is operator.getitem:
            return self.operands[node][0] in self.labels
        useful = is_type_assertion(node) or _gives_tensors(node)
        return useful and all(map(is_operand, self.operands[node]))

    def _origin(self, node: Node, labels: Labels) -> Node:
        for source in sorted(self.memory.effects[node].aliases):
            if labels.type_of(source) == labels.type_of(node):
                return self.origin[source]
        return node


def is_tensor(node: Node) -> bool:
    """Whether the node's value is one tensor."""
    return isinstance(node.meta.get("val"), torch.Tensor)


def is_operand(node: Node) -> bool:
    """Whether `invoke_subgraph` can be given the node's value."""
    return is_tensor(node) or type(node.meta.get("val")) in (int, torch.SymInt)


def _gives_tensors(node: Node) -> bool:
    return any(isinstance(leaf, torch.Tensor) for leaf in flatten(node.meta.get("val")))
