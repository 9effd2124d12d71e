"""Adding and removing the operands that calls hand to their bodies unchanged.

A loop also has operands that it slices or carries from round to round. Those are never edited.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass
from typing import Any

from torch.fx import GraphModule, Node

from exportkit._graph.bodies import bodies_of, extra_operands, set_extra_operands_
from exportkit._graph.names import Namespace
from exportkit._graph.walk import flatten, graph_modules, placeholders


@dataclass(frozen=True)
class CallSites:
    """The nodes of one graph that call the same bodies, such as the two branches of a `cond`."""

    calls: Sequence[Node]
    bodies: Sequence[GraphModule]

    def operands(self, body: GraphModule) -> dict[Node, list[Any]]:
        """For each placeholder that gets an operand unchanged, what each call passes for it."""
        columns = list(zip(*map(_operands, self.calls), strict=True))
        nodes = placeholders(body.graph)
        return dict(zip(nodes[len(nodes) - len(columns) :], map(list, columns), strict=True))

    def append_(self, operands: Sequence[Node], name: str) -> dict[GraphModule, Node]:
        """Pass one more operand from each call, and return the placeholder in each body."""
        for call, operand in zip(self.calls, operands, strict=True):
            set_extra_operands_(call, [*_operands(call), operand])
        return {
            body: _append_placeholder_(body, name, operands[0].meta["val"]) for body in self.bodies
        }

    def remove_unused_(self, removable: Set[Node]) -> bool:
        """Stop passing the `removable` nodes that no body reads. Return whether there were any."""
        by_position = zip(*(self.operands(body).items() for body in self.bodies), strict=True)
        unused = {
            position: [placeholder for placeholder, _ in pairs]
            for position, pairs in enumerate(by_position)
            if all(not node.users and set(passed) <= removable for node, passed in pairs)
        }
        for node in flatten(unused):
            node.graph.erase_node(node)
        for call in self.calls:
            set_extra_operands_(call, [o for i, o in enumerate(_operands(call)) if i not in unused])
        return bool(unused)


def count_callers(root: GraphModule) -> Counter[GraphModule]:
    """For each body under `root`, the number of `CallSites` that call it."""
    groups = (sites for module in graph_modules(root) for sites in call_sites(module))
    return Counter(body for sites in groups for body in sites.bodies)


def call_sites(module: GraphModule) -> Iterator[CallSites]:
    """The calls in a module's own graph, grouped by the bodies that they call."""
    groups = defaultdict(list)
    for node in module.graph.nodes:
        if bodies := tuple(dict.fromkeys(body.module for body in bodies_of(node))):
            groups[bodies].append(node)
    return (CallSites(calls, bodies) for bodies, calls in groups.items())


def has_known_operands(call: Node) -> bool:
    """Whether the call takes more operands, and we know which placeholder each operand feeds."""
    known = call.op == "call_function" and extra_operands(call) is not None
    return known and all(body.operands is not None for body in bodies_of(call))


def _operands(call: Node) -> list[Any]:
    return extra_operands(call) or []


def _append_placeholder_(body: GraphModule, name: str, value: Any) -> Node:
    graph = body.graph
    name = Namespace(node.name for node in graph.nodes).claim(name)
    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        node = graph.placeholder(name)
    node.target = node.name
    node.meta["val"] = value
    return node
