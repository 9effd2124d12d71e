"""Deciding whether one node can replace another, given that their users will then share memory.

A *block* is the key by which `Memory` knows one storage. Nodes that may alias have the same block.
"""

from __future__ import annotations

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Hashable, Iterable
from functools import cache

import torch
from torch.fx import GraphModule, Node

from exportkit._graph.bodies import bodies_of
from exportkit._graph.calls import aten_name, both_feed_data_sizes, has_tag, writes_out
from exportkit._graph.effects.calls import READS_STORAGE
from exportkit._graph.effects.memory import root_of
from exportkit._graph.walk import all_nodes, placeholders
from exportkit._passes.framework.scope import Scope


class Sharing:
    """Which nodes write each block of a graph's memory, and where else the block can be seen.

    Unlike `Memory`, it knows the order of the writes, and stays correct as nodes are merged.
    """

    def __init__(self, scope: Scope) -> None:
        self._memory = memory = scope.memory
        self._positions = {node: index for index, node in enumerate(scope.graph.nodes)}
        self._merged: dict[Hashable, Hashable] = {}
        self._writes: dict[Hashable, list[int]] = defaultdict(list)
        self._reshaped: set[Hashable] = set()
        self._body_operands: set[Hashable] = set()
        self._storage_read: set[Hashable] = set()
        self._detached: set[Hashable] = set()
        # A caller may pass one tensor twice, so all inputs but the constants count as one block.
        inputs = self._blocks(n for n in placeholders(scope.graph) if n not in scope.constants)
        self._merged.update(dict.fromkeys(inputs, object()))
        reads_storage = cache(_reads_storage)
        for node, position in self._positions.items():
            written = self._blocks(memory.effects[node].mutates)
            for block in written:
                self._writes[block].append(position)
            if has_tag(node, torch.Tag.inplace_view) or writes_out(node) or not aten_name(node):
                self._reshaped |= written
            if bodies := bodies_of(node):
                self._body_operands |= self._blocks(node.all_input_nodes)
            if aten_name(node) in READS_STORAGE or any(reads_storage(b.module) for b in bodies):
                self._storage_read |= self._blocks(node.all_input_nodes)
            if aten_name(node) == "detach_":  # It changes the tensor's history, and refuses a view.
                self._detached |= self._blocks([node])
        self._inputs = self._blocks(n for n in self._positions if n.op != "call_function")
        self._returned = self._blocks(filter(memory.is_returned, self._positions))

    def is_written_after(self, node: Node, start: Node, end: Node | None = None) -> bool:
        """Whether the node's memory may be written after `start` has run, and before `end`."""
        limit = math.inf if end is None else self._positions[end]
        for block in self._blocks([node]):
            writes = self._writes.get(block, [])
            index = bisect_right(writes, self._positions[start])
            if index < len(writes) and writes[index] < limit:
                return True
        return False

    def keeps_value(self, node: Node) -> bool:
        """Whether no later node may overwrite the node's value."""
        return not self.is_written_after(node, node)

    def is_reshaped(self, node: Node) -> bool:
        """Whether an op such as `t_` may change the shape of a tensor on this memory."""
        return self._is_in(node, self._reshaped)

    def aliases_input(self, node: Node) -> bool:
        """Whether the node may share memory with an input or a weight."""
        return self._is_in(node, self._inputs)

    def is_returned(self, node: Node) -> bool:
        """Whether the node may share memory with an output of the graph."""
        return self._is_in(node, self._returned)

    def is_body_operand(self, node: Node) -> bool:
        """Whether the node may share memory with an operand of an op such as `cond`."""
        return self._is_in(node, self._body_operands)

    def is_storage_read(self, node: Node) -> bool:
        """Whether an op such as `as_strided` depends on where in its storage the value lies."""
        return self._is_in(node, self._storage_read)

    def try_merge(self, old: Node, new: Node) -> bool:
        """Return whether `new` can replace `old`. If so, treat their memory as one from now on.

        The caller has checked that the two values are equal when `old` runs, and edits the graph.
        """
        # A caller would see an output that came to alias an input or another output, and torch
        # refuses control flow whose operands alias each other.
        old_escapes, new_escapes = (
            self.is_returned(n) or self.is_body_operand(n) for n in (old, new)
        )
        if (
            (old_escapes and (new_escapes or self.aliases_input(new)))
            or any(self.is_written_after(n, old) or self.is_reshaped(n) for n in (old, new))
            or any(self.is_storage_read(n) or self._is_in(n, self._detached) for n in (old, new))
            or both_feed_data_sizes(old, new)
        ):
            return False
        blocks = self._blocks([new, old])
        if blocks:
            root, *others = blocks
            writes = sorted(write for block in blocks for write in self._writes.get(block, ()))
            self._writes[root] = writes
            self._merged.update(dict.fromkeys(others, root))
            for marked in (self._inputs, self._returned, self._body_operands):
                if not marked.isdisjoint(blocks):
                    marked.add(root)
        return True

    def _is_in(self, node: Node, blocks: set[Hashable]) -> bool:
        return not blocks.isdisjoint(self._blocks([node]))

    def _blocks(self, nodes: Iterable[Node]) -> set[Hashable]:
        blocks = (block for node in nodes for block in self._memory.blocks(node))
        return {root_of(self._merged, block) for block in blocks}


def _reads_storage(body: GraphModule) -> bool:
    return any(aten_name(node) in READS_STORAGE for node in all_nodes(body))
