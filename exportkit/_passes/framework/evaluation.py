"""Finding the nodes that depend only on constants, and computing their values."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch.fx import GraphModule, Node

from exportkit._graph.bodies import bodies_of
from exportkit._graph.calls import tensor_of
from exportkit._graph.run import NO_VALUE, call_node, run_nodes
from exportkit._graph.types.recorded import symbolic_values
from exportkit._graph.walk import ancestors, attribute_of, flatten
from exportkit._passes.framework.scope import Scope, Values
from exportkit._passes.framework.sharing import Sharing
from exportkit._torch.transforms import without_autocast

MAX_GROWTH = 256 * 1024
"""How many bytes a new constant may take beyond those of the weights that it is made from."""


class Evaluator:
    """The nodes of one graph whose values can be computed without the program's inputs.

    Attributes:
        sources: For each such node, in graph order, the constants that it is computed from.
    """

    def __init__(self, scope: Scope, sharing: Sharing, max_growth: int = MAX_GROWTH) -> None:
        self._scope = scope
        self._sharing = sharing
        self._max_growth = max_growth
        # New tensors that only one node reads. That node can be evaluated even if it writes them.
        self._temporaries: set[Node] = set()
        self.sources = {node: frozenset([node]) for node in scope.constants}
        for node in scope.graph.nodes if scope.call_count else ():
            self._add(node)

    def values(self, nodes: Collection[Node]) -> Iterator[tuple[Node, Values]]:
        """Compute the values of these nodes. A node that fails to run is left out.

        A value is freed as soon as the last node that reads it has run.
        """
        results = run_nodes(sorted(ancestors(nodes)), self._run)
        return ((node, values) for node, values in results if node in nodes)

    def erase_unused_(self, nodes: Iterable[Node]) -> None:
        """Erase these nodes and the nodes that they are computed from, where no use is left."""
        for node in sorted(ancestors(nodes), reverse=True):
            if node in self._scope.constants:
                self._scope.release_(node)
            elif not node.users:
                node.graph.erase_node(node)

    def _add(self, node: Node) -> None:
        """List the node in `sources` if it is both safe and worthwhile to compute it now."""
        if node.op == "get_attr" and isinstance(attribute_of(node), GraphModule):
            self.sources[node] = frozenset()
        inputs = node.all_input_nodes
        if node.op != "call_function" or not all(source in self.sources for source in inputs):
            return
        effects = self._scope.memory.effects[node]
        sources = frozenset().union(*(self.sources[source] for source in inputs))
        if (
            replace(effects, mutates=frozenset(), asserts=False).pure
            and effects.mutates <= self._temporaries
            and all(n in self._temporaries or self._sharing.keeps_value(n) for n in inputs)
            and not any(body.loop for body in bodies_of(node))
            and not (symbolic_values(node) or _dequantizes(node))
            and _bytes([node]) <= _bytes(sources) + self._max_growth
        ):
            self.sources[node] = sources
            if (
                len(node.users) == 1
                and effects.aliases <= self._temporaries
                and tensor_of(node) is not None
            ):
                self._temporaries.add(node)

    def _run(self, node: Node, live: dict[Node, Any]) -> Any:
        if node in self._scope.constants:
            return [value.detach() for value in self._scope.constants[node]]
        if node.op == "get_attr":
            return [attribute_of(node)] * self._scope.call_count
        calls = range(self._scope.call_count)
        try:
            with without_autocast():
                values = ({n: live[n][i] for n in node.all_input_nodes} for i in calls)
                results = [call_node(node, inputs.__getitem__) for inputs in values]
        except Exception:  # The node stays in the graph, and raises if a call ever reaches it.
            return NO_VALUE
        # The type differs if the node was traced under autocast or with another default dtype.
        # The value computed here is then not the one that the graph would compute.
        traced = _tensor_types(node.meta.get("val"))
        return results if all(_tensor_types(result) == traced for result in results) else NO_VALUE


def _tensor_types(value: Any) -> list[Any]:
    tensors = (leaf for leaf in flatten(value) if isinstance(leaf, torch.Tensor))
    return [(tensor.dtype, tensor.shape, tensor.device, tensor.layout) for tensor in tensors]


def _tensors(nodes: Iterable[Node]) -> list[torch.Tensor]:
    leaves = flatten([node.meta.get("val") for node in nodes])
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]


def _bytes(nodes: Iterable[Node]) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in _tensors(nodes))


def _dequantizes(node: Node) -> bool:
    """Whether the node turns 8-bit numbers, or narrower ones, into wider ones."""
    inputs = _tensors(node.all_input_nodes)
    narrow = any(tensor.element_size() == 1 and tensor.dtype is not torch.bool for tensor in inputs)
    widens = narrow and any(tensor.element_size() > 1 for tensor in _tensors([node]))
    return widens or "dequantize" in str(node.target)
