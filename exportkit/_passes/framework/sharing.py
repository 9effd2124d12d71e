"""When one value can stand for another without anyone noticing that they now share memory."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Hashable, Iterable

import torch
from torch.fx import Node

from exportkit._graph.bodies import bodies_of
from exportkit._graph.calls import aten_name, both_feed_data_sizes, has_tag, writes_out
from exportkit._graph.effects.calls import READS_STORAGE
from exportkit._graph.effects.memory import root_of
from exportkit._graph.walk import placeholders
from exportkit._passes.framework.scope import Scope


class Sharing:
    """Who writes and who sees the memory of a graph's nodes, kept current as nodes are merged.

    Memory is *exposed* if code outside the graph sees it: it is an input, an output, or an operand
    of a body, and torch refuses control flow whose operands alias each other.
    """

    def __init__(self, scope: Scope) -> None:
        self._memory = memory = scope.memory
        self._positions = {node: index for index, node in enumerate(scope.graph.nodes)}
        self._merged: dict[Hashable, Hashable] = {}
        self._writes: dict[Hashable, list[int]] = defaultdict(list)
        self._reshaped: set[Hashable] = set()
        self._passed: set[Hashable] = set()
        self._raw: set[Hashable] = set()
        # A caller may pass one tensor twice.
        inputs = self._blocks(n for n in placeholders(scope.graph) if n not in scope.constants)
        self._merged.update(dict.fromkeys(inputs, object()))
        for node, position in self._positions.items():
            written = self._blocks(memory.effects[node].mutates)
            for block in written:
                self._writes[block].append(position)
            if has_tag(node, torch.Tag.inplace_view) or writes_out(node) or not aten_name(node):
                self._reshaped |= written
            if bodies_of(node):
                self._passed |= self._blocks(node.all_input_nodes)
            if aten_name(node) in READS_STORAGE:
                self._raw |= self._blocks(node.all_input_nodes)
        self._given = self._blocks(n for n in self._positions if n.op != "call_function")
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

    def is_settled(self, node: Node) -> bool:
        """Whether the node's value stays as it was when it was made."""
        return not self.is_written_after(node, node)

    def is_reshaped(self, node: Node) -> bool:
        """Whether an op such as `t_` may change the shape of a tensor on this memory."""
        return self._is_in(node, self._reshaped)

    def is_given(self, node: Node) -> bool:
        """Whether the memory may be that of an input or a weight."""
        return self._is_in(node, self._given)

    def is_returned(self, node: Node) -> bool:
        return self._is_in(node, self._returned)

    def is_passed(self, node: Node) -> bool:
        """Whether the memory may be an operand of a body."""
        return self._is_in(node, self._passed)

    def is_read_raw(self, node: Node) -> bool:
        """Whether an op such as `as_strided` sees where in its storage the value lies."""
        return self._is_in(node, self._raw)

    def merge(self, old: Node, new: Node) -> bool:
        """Record that `new`, which equals `old` when that runs, stands for it. False if unsafe."""
        leaves = self.is_returned(old) or self.is_passed(old)
        if (
            (leaves and (self.is_returned(new) or self.is_passed(new) or self.is_given(new)))
            or any(self.is_written_after(n, old) or self.is_reshaped(n) for n in (old, new))
            or any(map(self.is_read_raw, (old, new)))
            or both_feed_data_sizes(old, new)
        ):
            return False
        blocks = self._blocks([new, old])
        if blocks:
            root, *others = blocks
            writes = sorted(write for block in blocks for write in self._writes.get(block, ()))
            self._writes[root] = writes
            self._merged.update(dict.fromkeys(others, root))
            for marked in (self._given, self._returned, self._passed):
                if not marked.isdisjoint(blocks):
                    marked.add(root)
        return True

    def _is_in(self, node: Node, blocks: set[Hashable]) -> bool:
        return not blocks.isdisjoint(self._blocks([node]))

    def _blocks(self, nodes: Iterable[Node]) -> set[Hashable]:
        blocks = (block for node in nodes for block in self._memory.blocks(node))
        return {root_of(self._merged, block) for block in blocks}
