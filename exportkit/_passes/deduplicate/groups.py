"""Splitting matching columns into groups whose regions can safely be replaced by calls.

A call takes the place of its region's last node, so the other nodes of the region run later than
they did. That is safe, for any number of regions at once, if no node is moved past one that must
run after it. A *stretch* is a sequence of consecutive columns for which this holds, and whose
copies are all wired in the same way. A stretch becomes a group once it also meets the rules that
`invoke_subgraph` has for operands and results.
"""

from __future__ import annotations

import logging
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch.fx import Node

from exportkit._graph.bodies import bodies_of
from exportkit._passes.deduplicate.facts import Column, GraphFacts, is_operand, is_tensor

logger = logging.getLogger("exportkit.deduplicate")


@dataclass(frozen=True)
class RegionGroup:
    """Regions that compute the same thing, and can be replaced by calls of one body.

    Attributes:
        columns: The nodes, in the order in which the body runs them.
        results: The columns that the body returns, because some copy's node is used outside it.
        saving: By how many ops the program shrinks if the regions are replaced.
    """

    columns: Sequence[Column]
    results: Sequence[Column]
    saving: int


def groups_in(facts: GraphFacts, columns: Sequence[Column]) -> list[RegionGroup]:
    """Split the columns into groups. A column that cannot be in a body is left out."""
    groups = []
    pending = list(_stretches(facts, columns))
    while pending:
        stretch = pending.pop()
        used = _used_outside(stretch)
        refused = dict(_refusals(facts, stretch, used))
        for column, reason in refused.items():
            logger.debug("%s stays outside a body: %s", _names(column), reason)
        if refused:
            pending += _stretches(facts, [column for column in stretch if column not in refused])
        elif used:
            copies = len(stretch[0])
            # The body remains, and each copy adds a call and a `getitem` for each result it uses.
            saving = (copies - 1) * len(stretch) - copies - sum(used.values())
            groups.append(RegionGroup(stretch, list(used), saving))
    return groups


def _stretches(facts: GraphFacts, columns: Sequence[Column]) -> Iterator[list[Column]]:
    """Split the columns into stretches, each as long as it can be, starting from the end."""
    stretch: _StretchBuilder | None = None
    for column in reversed(columns):
        if stretch is not None and (reason := stretch.why_not_prepend(column)):
            logger.debug("a region is cut after %s: %s", _names(column), reason)
            yield stretch.columns[::-1]
            stretch = None
        stretch = stretch or _StretchBuilder(facts, column)
        stretch.prepend(column)
    if stretch is not None:
        yield stretch.columns[::-1]


class _StretchBuilder:
    """A stretch that is built backwards, so `columns` has the last column first."""

    def __init__(self, facts: GraphFacts, last: Column) -> None:
        self.columns: list[Column] = []
        self._facts = facts
        self._ends = [facts.position[node] for node in last]
        self._copy_of_node: dict[Node, int] = {}
        # For each tensor that a copy reads or makes, the column that it is in. The copies are wired
        # in the same way if no tensor is in two different columns.
        self._wiring: dict[tuple[str, int, Node], Column] = {}

    def prepend(self, column: Column) -> None:
        self.columns.append(column)
        self._copy_of_node.update((node, copy) for copy, node in enumerate(column))
        self._wiring.update(self._wiring_of(column))

    def why_not_prepend(self, column: Column) -> str | None:
        """The reason why the column cannot join this stretch, or None if it can."""
        position = self._facts.position
        for copy, (node, end) in enumerate(zip(column, self._ends, strict=True)):
            if position[node] > end:
                return "the copies run their ops in different orders"
            for other in self._facts.dependents[node]:
                if position[other] <= end and self._copy_of_node.get(other) != copy:
                    harm = "create a cycle" if other in node.users else "reorder effects"
                    return f"{other.name} needs {node.name} first, so one call could {harm}"
        if any(self._wiring.get(key, nodes) != nodes for key, nodes in self._wiring_of(column)):
            return "the copies are wired differently"
        return None

    def _wiring_of(self, column: Column) -> Iterator[tuple[tuple[str, int, Node], Column]]:
        """The entries of `_wiring` for a column and its operands.

        A body that was traced with one tensor in two places is wrong for a call that passes two
        tensors. Two nodes can be one tensor, so their origins are compared too.
        """
        for nodes in (column, *self._facts.inputs(column)):
            if is_tensor(nodes[0]) or not is_operand(nodes[0]):  # Sizes may be wired in any way.
                origins = tuple(self._facts.origin[node] for node in nodes)
                for kind, members in (("node", nodes), ("origin", origins)):
                    yield from (((kind, copy, node), members) for copy, node in enumerate(members))


def _used_outside(stretch: Sequence[Column]) -> dict[Column, int]:
    """The columns with nodes that are used outside their own copy, and how many each has."""
    copies = {node: copy for column in stretch for copy, node in enumerate(column)}
    counts = {
        column: sum(any(copies.get(user) != copies[node] for user in node.users) for node in column)
        for column in stretch
    }
    return {column: count for column, count in counts.items() if count}


def _refusals(
    facts: GraphFacts, stretch: Sequence[Column], used: dict[Column, int]
) -> Iterator[tuple[Column, str]]:
    """The columns that break a rule of `invoke_subgraph`, each with the reason."""
    inside = {column[0] for column in stretch}
    # For each node of the first copy, the nodes whose memory it may alias, itself included.
    owners: dict[Node, set[Node]] = {}
    returned: set[Node] = set()

    def owners_of(nodes: frozenset[Node]) -> set[Node]:
        return {owner for node in nodes for owner in owners.get(node, (node,))}

    for column in stretch:
        node = column[0]
        effects = facts.memory.effects[node]
        owners[node] = (
            {node} if _picks_new_tensor(facts, node) else {node, *owners_of(effects.aliases)}
        )
        if not all(source in inside or is_operand(source) for source in facts.operands[node]):
            yield column, "a call takes only tensors and sizes"
        elif not owners_of(effects.mutates) <= inside:
            yield column, "it would mutate an input of the call"
        elif column not in used:
            continue
        elif not is_tensor(node):
            yield column, "a call returns only tensors"
        elif not owners[node] <= inside:
            yield column, "the call would return an alias of its input"
        elif not owners[node].isdisjoint(returned):
            yield column, "the call would return two aliases of one tensor"
        elif effects.aliases and _is_mutated_view(facts, column, owners[node]):
            yield column, "the call would return a view that is mutated later"
        else:
            returned |= owners[node]


def _picks_new_tensor(facts: GraphFacts, node: Node) -> bool:
    """Whether the node picks one result of an op, such as `sort`, whose results alias nothing."""
    if node.target is not operator.getitem:
        return False
    source = facts.operands[node][0]
    return not facts.memory.effects[source].aliases and not bodies_of(source)


def _is_mutated_view(facts: GraphFacts, column: Column, owners: set[Node]) -> bool:
    """Whether a result is a view that is written later. Autograd forbids that after a call."""
    effects = facts.memory.effects
    views = (
        owner
        for owner in owners
        if effects[owner].aliases - effects[owner].mutates and not _picks_new_tensor(facts, owner)
    )
    return any(views) and any(facts.is_written_after(node) for node in column)


def _names(column: Column) -> str:
    return f"{column[0].name} (like {column[1].name})"
