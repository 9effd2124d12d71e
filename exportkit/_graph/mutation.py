"""Whether a graph writes one value, found by following only that value's uses."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch.fx import GraphModule, Node

from exportkit._graph.effects import effects_of, has_separate_results
from exportkit._graph.walk import attribute_of, bodies_of, is_erased, outputs


@dataclass(frozen=True)
class _Call:
    """Where the operands of a higher-order node go, as of the time that it had these `args`."""

    args: tuple[Any, ...]
    modules: dict[Node, GraphModule]
    placeholders: dict[Node, list[Node]]


class MutationFinder:
    """Answers for the graph as it is now, at a cost that does not depend on the graph's size.

    To ask about every node of a graph that is not changing, `effects.Memory` is quicker.
    """

    def __init__(self) -> None:
        self._calls: dict[Node, _Call] = {}

    def is_mutated(self, node: Node) -> bool:
        """Whether a later node may write this value, directly or through an alias."""
        return self._aliases(node) is None

    def _aliases(self, start: Node) -> set[Node] | None:
        """The nodes that may alias `start`, or None as soon as one of them may be written."""
        found, pending = {start}, [start]
        while pending:
            node = pending.pop()
            for user in node.users:
                aliases = self._aliases_made_by(user, node)
                if aliases is None:
                    return None
                pending += aliases - found
                found |= aliases
        return found

    def _aliases_made_by(self, user: Node, node: Node) -> set[Node] | None:
        placeholders = self._placeholders_fed(user, node)
        if not placeholders:
            effects = effects_of(user)
            if node in effects.mutates:
                return None
            return {user, *effects.mutates} if node in effects.aliases else set()
        results: set[Node] = set()
        for placeholder in placeholders:
            inner = self._aliases(placeholder)
            if inner is None:
                return None
            results.update(_results_among(user, inner, placeholder))
        return results

    def _placeholders_fed(self, user: Node, node: Node) -> list[Node]:
        """The placeholders that are `node` inside the bodies of `user`, if it simply calls them."""
        call = self._calls.get(user)
        if call is None or not _is_current(call, user, node):
            bodies = bodies_of(user)
            if user.op != "call_function" or not has_separate_results(user, bodies):
                return []
            placeholders = defaultdict(list)
            for body in bodies:
                for placeholder, operand in body.feeds.items():
                    placeholders[operand].append(placeholder)
            modules = {n: attribute_of(n) for n in user.all_input_nodes if n.op == "get_attr"}
            call = self._calls[user] = _Call(user.args, modules, placeholders)
        return call.placeholders[node]


def _is_current(call: _Call, user: Node, node: Node) -> bool:
    graphs = [getattr(module, "graph", None) for module in call.modules.values()]
    return (
        call.args is user.args
        and all(attribute_of(attribute) is module for attribute, module in call.modules.items())
        and all(p.graph in graphs and not is_erased(p) for p in call.placeholders[node])
    )


def _results_among(call: Node, aliases: set[Node], placeholder: Node) -> Iterator[Node]:
    """The nodes that take those results of `call` which are `aliases` in one of its bodies."""
    if any(user.op == "output" for alias in aliases for user in alias.users):
        results = outputs(placeholder.graph)
        for user in call.users:
            index = user.args[1] if user.target is operator.getitem else None
            if not isinstance(index, int):
                yield call
            elif results[index] in aliases:
                yield user
