"""Which nodes may be in a part.

A compiler copies tensors in and out, so it loses a write to an input, and the link between a view
and its base. A part therefore must not depend on either.
"""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch.fx import Graph, Node

from exportkit._graph.bodies import bodies_of
from exportkit._graph.calls import aten_name, has_tag, op_name
from exportkit._graph.effects.calls import READS_STORAGE
from exportkit._graph.effects.memory import Memory
from exportkit._graph.walk import all_nodes
from exportkit._torch.transforms import nodes_in_transforms

Reasons = dict[Node, str]
"""The nodes that must stay outside the parts, each with the reason."""

_SHARES_MEMORY = "it writes, addresses or is a view of memory that is shared beyond its part"


def ruled_out(graph: Graph, memory: Memory, supported: Callable[[Node], object]) -> Reasons:
    """The calls that can be in no part, however the others are grouped."""
    reasons: Reasons = {}
    reshaped = {
        block
        for node, effects in memory.effects.items()
        if has_tag(node, torch.Tag.inplace_view) and effects.mutates
        for block in memory.blocks(node)
    }
    transformed = nodes_in_transforms(graph)
    for node in filter(_is_asked_about, memory.effects):
        inner = (each for body in bodies_of(node) for each in all_nodes(body.module))
        touched = (memory.blocks(each) for each in (node, *node.all_input_nodes))
        if not supported(node):
            reasons[node] = "it is not supported"
        elif declined := next((n for n in inner if _is_asked_about(n) and not supported(n)), None):
            reasons[node] = f"its body calls {op_name(declined)}, which is not supported"
        elif memory.effects[node].effectful:
            reasons[node] = "it has a side effect"
        elif node in transformed:
            reasons[node] = "it runs inside a vmap, jvp or autocast block"
        elif reshaped and not all(map(reshaped.isdisjoint, touched)):
            reasons[node] = "it uses a tensor whose shape is changed in place"
    return reasons


def _is_asked_about(node: Node) -> bool:
    """A `getitem` picks one result of a call, and goes wherever that call goes."""
    return node.op == "call_function" and node.target is not operator.getitem


@dataclass(frozen=True)
class Bundle:
    """The nodes that must see one and the same storage.

    They are those that make, view, write or address it, up to the last that writes or addresses it.
    Either all of them are in one part, or all that are not `makers` are outside.

    Attributes:
        members: Those nodes, in order.
        makers: The members that only make a new tensor, which a part can hand out to be written.
    """

    members: list[Node]
    makers: frozenset[Node]

    def is_split(self, phases: Mapping[Node, int]) -> bool:
        return len({phases[node] for node in self.members}) > 1

    def reasons(self) -> Reasons:
        """The members that stay outside if the bundle is split."""
        calls = filter(_is_asked_about, self.members)
        return {node: _SHARES_MEMORY for node in calls if node not in self.makers}


def bundles(memory: Memory) -> Iterator[Bundle]:
    """A bundle for each storage that is written, or that an op such as `as_strided` addresses."""
    members: dict[Hashable, list[Node]] = defaultdict(list)
    counts: dict[Hashable, int] = {}
    makers = set()
    for node, effects in memory.effects.items():
        needed = [*effects.mutates, *(node.all_input_nodes if _reads_storage(node) else ())]
        blocks = {block for source in needed for block in memory.blocks(source)}
        for block in blocks | memory.blocks(node):
            members[block].append(node)
        counts |= {block: len(members[block]) for block in blocks}
        if not (needed or effects.aliases or bodies_of(node)):
            makers.add(node)
    for block, count in counts.items():
        nodes = members[block][:count]
        yield Bundle(nodes, frozenset(makers.intersection(nodes)))


def _reads_storage(node: Node) -> bool:
    inner = (each for body in bodies_of(node) for each in all_nodes(body.module))
    return any(aten_name(each) in READS_STORAGE for each in (node, *inner))
