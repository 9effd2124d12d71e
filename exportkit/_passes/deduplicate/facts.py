"""What the search needs to know about each node of a graph."""

from __future__ import annotations

import operator
from collections.abc import Collection
from itertools import pairwise

import torch
from torch.fx import Graph, Node

from exportkit._graph.effects.memory import Memory
from exportkit._graph.effects.order import dependents
from exportkit._graph.types.recorded import sizes_from_data
from exportkit._graph.walk import flatten, placeholders
from exportkit._passes.deduplicate.labels import Labels, operands_of
from exportkit._torch.operators import higher_order_name
from exportkit._torch.transforms import is_type_assertion, nodes_in_transforms

Column = tuple[Node, ...]
"""The matching node from each copy of a region."""


class GraphFacts:
    """An analysis of one graph. It is out of date once the graph is edited.

    Args:
        pinned: The names of nodes that must not be moved into a body.

    Attributes:
        memory: Which nodes may share memory, and which write it.
        position: The index of each node in the graph.
        labels: For each node that can be moved into a body, a number that stands for its label.
        operands: The inputs of each node. Matching nodes have theirs in the same order.
        dependents: For each node, the nodes that must run after it.
        origin: For each node, the earliest node that may give the very same tensor. The origin of
            `x.contiguous()` is `x`.
        previous: For each node in `labels`, the one before it there.
        following: For each node in `labels`, the one after it there.
    """

    def __init__(self, graph: Graph, pinned: Collection[str]) -> None:
        # A caller may pass one tensor for two inputs.
        self.memory = Memory(graph, shared=[placeholders(graph)])
        self.position = {node: index for index, node in enumerate(graph.nodes)}
        self.operands = {node: operands_of(node) for node in graph.nodes}
        self.dependents = dependents(graph, self.memory)
        self.labels: dict[Node, int] = {}
        self.origin: dict[Node, Node] = {}
        labels = Labels()
        transformed = nodes_in_transforms(graph)
        numbers: dict[str, int] = {}
        for node in graph.nodes:
            if node not in transformed and node.name not in pinned and self._fits_in_body(node):
                self.labels[node] = numbers.setdefault(labels.label(node), len(numbers))
            self.origin[node] = self._origin(node, labels)
        self.following = dict(pairwise(self.labels))
        self.previous = {second: first for first, second in self.following.items()}

    def inputs(self, column: Column) -> list[Column]:
        """For each operand of a column's nodes, the tuple of that operand in every copy."""
        return list(zip(*(self.operands[node] for node in column), strict=True))

    def is_written_after(self, node: Node) -> bool:
        """Whether a later node may write this node's memory."""
        return any(writer > node for writer in self.memory.writers(node)[-1:])

    def _fits_in_body(self, node: Node) -> bool:
        """Whether the node can be moved into a body.

        Arithmetic on sizes and assertions about sizes cannot, because the input contract reads them
        from the top-level graph.
        """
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
