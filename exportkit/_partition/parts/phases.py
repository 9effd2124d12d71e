"""Grouping nodes into as few parts as possible, in linear time.

A run of the program has *phases*. The even ones run outside, and each odd one is a part.
A node's *parity* is 1 if it goes into a part, and 0 if it stays outside. It takes the earliest
phase of that parity which is not before any node that it depends on, so there can be no cycle.

Along a chain of dependencies, each stretch of supported nodes needs a part of its own. This makes
as many parts as the chain with the most stretches needs, so no grouping can have fewer.
"""

from __future__ import annotations

import operator
from collections.abc import Collection, Mapping, Set

from torch.fx import Graph, Node

from exportkit._graph.calls import is_number, is_size_formula
from exportkit._graph.effects.memory import Memory
from exportkit._graph.effects.order import dependents

Phases = dict[Node, int]


class Scheduler:
    """Gives the nodes of one graph their phases.

    Args:
        state: The placeholders of the program's state.
    """

    def __init__(self, graph: Graph, memory: Memory, state: Collection[Node]) -> None:
        self._effects = memory.effects
        self._after = dependents(graph, memory)
        self._keep_checks_before_effects(memory)
        # These have no parity. They run where their inputs do, and so never add a part.
        self._followers = {
            node
            for node, effects in memory.effects.items()
            if node.target is operator.getitem
            or is_size_formula(node)
            or (effects.asserts and not node.users)
        }
        # These are made from weights and sizes alone, as the transpose of a weight is.
        self._from_weights = set(state)
        for node in graph.nodes:
            sources = (each for each in node.all_input_nodes if not is_number(each))
            if node.op != "placeholder" and self._from_weights.issuperset(sources):
                self._from_weights.add(node)

    def phases(self, outside: Collection[Node], late: Set[Node]) -> Phases:
        """The phase of every node.

        A node that is made from weights alone is then put off until it is needed, or else the first
        part would hold the weights of all the others. That adds no phase.

        Args:
            outside: The calls that must be in no part.
            late: More nodes to put off.
        """
        parities = {
            node: int(node.op == "call_function" and node not in outside)
            for node in self._after
            if node in outside or node not in self._followers
        }
        earliest = self._earliest(parities, {})
        end = earliest[next(reversed(earliest))] = (max(earliest.values()) + 1) // 2 * 2
        latest: Phases = {}
        for node in reversed(self._after):
            movable = node in self._from_weights or node in late or node not in parities
            phase = min((latest[each] for each in self._after[node]), default=end)
            phase -= (phase - parities.get(node, phase)) % 2
            latest[node] = max(phase if movable else 0, earliest[node])
        needed = (n for n in parities if n.op == "call_function" and n.users)
        return self._earliest(parities, {node: latest[node] for node in needed})

    def _earliest(self, parities: Mapping[Node, int], not_before: Phases) -> Phases:
        """The earliest phase of each node. One without a parity may take a phase of either kind."""
        phases = {node: not_before.get(node, 0) for node in self._after}
        floor = 0  # Nothing moves to before a switch of the grad or autocast mode.
        for node, waiting in self._after.items():
            phase = max(phases[node], floor if node.op == "call_function" else 0)
            if node.target is operator.getitem and node.all_input_nodes:
                phase = phases[node.all_input_nodes[0]]
            phase = phases[node] = phase + (phase - parities.get(node, phase)) % 2
            if self._effects[node].switches_mode:
                floor = phase
            for other in waiting:
                phases[other] = max(phases[other], phase)
        return phases

    def _keep_checks_before_effects(self, memory: Memory) -> None:
        """Keep each write or side effect after earlier assertions, which would have stopped it."""
        inputs = (node for node in memory.effects if node.op == "placeholder")
        visible = {block for node in inputs for block in memory.blocks(node)}
        earlier: list[Node] = []
        for node, effects in memory.effects.items():
            written = (block for source in effects.mutates for block in memory.blocks(source))
            if effects.effectful or not visible.isdisjoint(written):
                for other in earlier:
                    self._after[other].append(node)
                earlier = [node]
            elif effects.asserts:
                earlier.append(node)
