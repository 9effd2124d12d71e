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
    carried: set[Any]
    separate_results: bool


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
        # A body may take every weight, so only this operand's path through it is read.
        if (call := self._call(user, node)) is not None:
            returned = {}
            for placeholder in call.placeholders[node]:
                inner = self._aliases(placeholder)
                if inner is None:
                    return None
                if any(use.op == "output" for alias in inner for use in alias.users):
                    returned[placeholder] = inner
            if call.separate_results:
                return {r for p, inner in returned.items() for r in _results_among(user, inner, p)}
            if not returned and node not in call.carried:
                return set()
        effects = effects_of(user)
        if node in effects.mutates:
            return None
        return {user, *effects.mutates} if node in effects.aliases else set()

    def _call(self, user: Node, node: Node) -> _Call | None:
        """How `user` feeds its bodies, if it is a higher-order call of a known convention."""
        call = self._calls.get(user)
        if call is None or not _is_current(call, user, node):
            bodies = bodies_of(user) if user.op == "call_function" else ()
            if not bodies or any(body.operands is None for body in bodies):
                return None
            placeholders = defaultdict(list)
            for body in bodies:
                for placeholder, operand in body.feeds.items():
                    placeholders[operand].append(placeholder)
            call = self._calls[user] = _Call(
                user.args,
                {n: attribute_of(n) for n in user.all_input_nodes if n.op == "get_attr"},
                placeholders,
                {operand for body in bodies for operand in (body.operands or ())[: body.carried]},
                has_separate_results(user, bodies),
            )
        return call


def _is_current(call: _Call, user: Node, node: Node) -> bool:
    graphs = [getattr(module, "graph", None) for module in call.modules.values()]
    return (
        call.args is user.args
        and all(attribute_of(attribute) is module for attribute, module in call.modules.items())
        and all(p.graph in graphs and not is_erased(p) for p in call.placeholders[node])
    )


def _results_among(call: Node, aliases: set[Node], placeholder: Node) -> Iterator[Node]:
    """The nodes that take those results of `call` which are `aliases` in one of its bodies."""
    results = outputs(placeholder.graph)
    for user in call.users:
        index = user.args[1] if user.target is operator.getitem else None
        if not isinstance(index, int):
            yield call
        elif results[index] in aliases:
            yield user
