"""Which nodes of a graph must run after which."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator
from itertools import pairwise

from torch.fx import Graph, Node

from exportkit._graph.effects.memory import Memory


def dependents(graph: Graph, memory: Memory) -> dict[Node, list[Node]]:
    """For each node, the nodes that it must not be moved past.

    Those that it must precede only because one of these does are left out, so the answer has
    linear size.
    """
    after = {node: list(node.users) for node in graph.nodes}
    for first, second in (*_around_writes(memory), *_effects(memory), *_before_switches(memory)):
        if first is not second:
            after[first].append(second)
    return after


def _around_writes(memory: Memory) -> Iterator[tuple[Node, Node]]:
    """Each use of memory stays after the last write to it, and before the next."""
    writers: dict[Hashable, Node] = {}
    readers: dict[Hashable, list[Node]] = defaultdict(list)
    for node, effects in memory.effects.items():
        for block in {block for source in node.all_input_nodes for block in memory.blocks(source)}:
            if block in writers:
                yield writers[block], node
            readers[block].append(node)
        for block in {block for source in effects.mutates for block in memory.blocks(source)}:
            yield from ((reader, node) for reader in readers.pop(block, ()))
            writers[block] = node


def _effects(memory: Memory) -> Iterator[tuple[Node, Node]]:
    return pairwise(node for node, does in memory.effects.items() if does.random or does.effectful)


def _before_switches(memory: Memory) -> Iterator[tuple[Node, Node]]:
    waiting: list[Node] = []
    for node, effects in memory.effects.items():
        if effects.switches_mode:
            yield from ((earlier, node) for earlier in waiting)
            waiting = []
        waiting.append(node)
