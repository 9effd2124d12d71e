"""Deciding whether a match can be replaced. All its nodes then run at one point, as one call."""

from __future__ import annotations

import operator
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import combinations

from torch.fx import Node

from exportkit._graph.calls import is_size_formula
from exportkit._passes.framework.scope import Scope
from exportkit._passes.framework.sharing import Sharing
from exportkit._passes.patterns.search import PatternMatch
from exportkit._passes.patterns.templates import is_idle
from exportkit._torch.transforms import is_type_assertion, nodes_in_transforms


class MatchHazards:
    """Answers for the matches of one graph, as that was when the step began.

    Args:
        returns_views: Whether this is a body whose caller may rely on its results being views.
    """

    def __init__(self, scope: Scope, sharing: Sharing, *, returns_views: bool) -> None:
        self._memory, self._sharing, self._returns_views = scope.memory, sharing, returns_views
        effects = scope.memory.effects
        self._switches = [node for node in effects if effects[node].switches_mode]
        self._ordered = [
            node for node in effects if effects[node].random or effects[node].effectful
        ]
        self._transformed = nodes_in_transforms(scope.graph)

    def reason(self, match: PatternMatch) -> str | None:
        """Why the match must stay as it is, or None if it can be replaced."""
        return _outside_use(match) or self._lost_write(match) or self._lost_order(match)

    def must_stay_a_view(self, node: Node, after: Node) -> bool:
        """Whether a later op could tell if the node's value were a copy."""
        sharing = self._sharing
        return (
            sharing.is_written_after(node, after)
            or sharing.is_storage_read(node)
            or (self._returns_views and sharing.is_returned(node))
        )

    def _lost_write(self, match: PatternMatch) -> str | None:
        memory, sharing, nodes = self._memory, self._sharing, match.nodes
        first, last = nodes[0], nodes[-1]
        written = [source for node in nodes for source in memory.effects[node].mutates]
        for node in match.inputs:
            overwrites = any(memory.may_share(node, each) for each in written)
            if overwrites or sharing.is_written_after(node, first, last):
                return f"its input '{node.name}' may be written while it runs"
        for node in nodes:
            if not set(nodes).issuperset(_between(memory.writers(node), first, last)):
                return f"'{node.name}' may be written while it runs"
        if written and (list(match.calls) != list(nodes) or place_for(match) is not last):
            return "its writes and reads are not in the pattern's order"
        if any(map(sharing.is_reshaped, (*match.inputs, *nodes))):
            return "one of its tensors may change its shape in place"
        pairs = [(result, node) for result in match.results for node in match.inputs]
        for result, other in (*pairs, *combinations(match.results, 2)):
            if self.must_stay_a_view(result, last) and memory.may_share(result, other):
                return f"a later op relies on '{result.name}' being a view of '{other.name}'"
        return None

    def _lost_order(self, match: PatternMatch) -> str | None:
        nodes = match.nodes
        first, last = nodes[0], nodes[-1]
        if last in self._transformed or _between(self._switches, first, last):
            return "it lies in or across a vmap, jvp, autocast or no_grad block"
        ordered = _between(self._ordered, first, last)
        own = [node for node in match.calls if node in ordered]
        if own and own != ordered:
            return "its random draws or side effects would change their order"
        return None


def place_for(match: PatternMatch) -> Node:
    """The node before which the replacement goes: the last of the match, or an earlier user."""
    inside = {*match.nodes, *attachments(match)}
    users = (user for result in match.results for user in result.users if user not in inside)
    return min([match.nodes[-1], *users])


def attachments(match: PatternMatch) -> list[Node]:
    """The nodes that go with the match's inner values, and that nothing else needs.

    They are checks of their types, reads of their sizes, idle views and casts, and unused picks.
    """
    inside, found = set(match.nodes), list(match.nodes)
    for node in found:
        found += [user for user in node.users if user not in found and _may_be_attached(user)]
    attached = []
    for node in sorted(set(found) - inside, reverse=True):
        is_on_result = not node.users and node.all_input_nodes[0] in match.results
        if inside.issuperset(node.users) and not is_on_result:
            inside.add(node)
            attached.append(node)
    return attached


def is_incidental(node: Node) -> bool:
    """Whether the node does no work, so that it goes when its last user does."""
    return is_size_formula(node) or is_idle(node)


def _may_be_attached(node: Node) -> bool:
    return is_incidental(node) or is_type_assertion(node) or node.target is operator.getitem


def _outside_use(match: PatternMatch) -> str | None:
    inside = {*match.nodes, *attachments(match)}
    for node in sorted(inside):
        is_used = node not in match.results and not inside.issuperset(node.users)
        if is_used or node in match.inputs:
            return f"'{node.name}' is needed outside it"
    return None


def _between(nodes: Sequence[Node], first: Node, last: Node) -> list[Node]:
    """Those of the sorted nodes that lie from `first` to `last`."""
    return list(nodes[bisect_left(nodes, first) : bisect_right(nodes, last)])
