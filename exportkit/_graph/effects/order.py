"""Which nodes of a graph must run after which."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator
from itertools import pairwise

from torch.fx import Graph, Node

from exportkit._graph.effects.memory import Memory


def dependents(graph: Graph, memory: Memory) -> dict[Node, list[Node]]:
    """For each node, the nodes that must run after it.

    These are its users, and the nodes that writes, effects and switches of mode keep after it. Only
    direct dependencies are listed, so the size of the answer is linear in that of the graph.
    """
    after = {node: list(node.users) for node in graph.nodes}
    for first, second in (*_around_writes(memory), *_effects(memory), *_before_switches(memory)):
        if first is not second:
            after[first].append(second)
    return after


def _around_writes(memory: Memory) -> Iterator[tuple[Node, Node]]:
    """Pairs that keep each read of some memory after the last write to it, and before the next."""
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
    """Pairs that keep random ops and ops with side effects in their order."""
    return pairwise(node for node, does in memory.effects.items() if does.random or does.effectful)


def _before_switches(memory: Memory) -> Iterator[tuple[Node, Node]]:
    """Pairs that keep each node before the next switch of the grad, autocast or functorch mode."""
    waiting: list[Node] = []
    for node, effects in memory.effects.items():
        if effects.switches_mode:
            yield from ((earlier, node) for earlier in waiting)
            waiting = []
        waiting.append(node)
