"""From columns that match to groups of regions that calls can stand for.

A call takes the place of its region's last node, so nodes only ever move later. That is safe, for
any number of regions at once, when no node is moved past one of its dependents.
"""

from __future__ import annotations

import logging
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch.fx import Node

from exportkit._graph.bodies import bodies_of
from exportkit._passes.deduplicate.facts import Column, Facts, is_operand, is_tensor

logger = logging.getLogger("exportkit.deduplicate")


@dataclass(frozen=True)
class Group:
    """Regions that compute the same thing.

    Attributes:
        columns: The nodes, in the order in which the body runs them.
        results: The columns that the body returns, as some copy's node is used outside it.
        saving: How many fewer ops there are with one body, and a call for each copy.
    """

    columns: Sequence[Column]
    results: Sequence[Column]
    saving: int


def groups_in(facts: Facts, columns: Sequence[Column]) -> list[Group]:
    """Cut the columns into groups, leaving out those that no call can keep."""
    groups = []
    pending = list(_runs(facts, columns))
    while pending:
        run = pending.pop()
        used = _used_outside(run)
        refused = dict(_refusals(facts, run, used))
        for column, reason in refused.items():
            logger.debug("%s stays outside a body: %s", _names(column), reason)
        if refused:
            pending += _runs(facts, [column for column in run if column not in refused])
        elif used:
            copies = len(run[0])
            saving = (copies - 1) * len(run) - copies - sum(used.values())
            groups.append(Group(run, list(used), saving))
    return groups


def _runs(facts: Facts, columns: Sequence[Column]) -> Iterator[list[Column]]:
    """Stretches of the columns in which every copy is wired alike and can run in one go."""
    run: _Run | None = None
    for column in reversed(columns):
        if run is not None and (reason := run.objection(column)):
            logger.debug("a region is cut after %s: %s", _names(column), reason)
            yield run.columns[::-1]
            run = None
        run = run or _Run(facts, column)
        run.prepend(column)
    if run is not None:
        yield run.columns[::-1]


class _Run:
    """Columns gathered from the last one backwards."""

    def __init__(self, facts: Facts, last: Column) -> None:
        self.columns: list[Column] = []
        self._facts = facts
        self._ends = [facts.position[node] for node in last]
        self._copies: dict[Node, int] = {}
        # What each tensor that a copy touches is in the other copies, by node and by origin.
        self._roles: dict[tuple[str, int, Node], Column] = {}

    def prepend(self, column: Column) -> None:
        self.columns.append(column)
        self._copies.update((node, copy) for copy, node in enumerate(column))
        self._roles.update(self._roles_in(column))

    def objection(self, column: Column) -> str | None:
        position = self._facts.position
        for copy, (node, end) in enumerate(zip(column, self._ends, strict=True)):
            if position[node] > end:
                return "the copies run their ops in different orders"
            for other in self._facts.dependents[node]:
                if position[other] <= end and self._copies.get(other) != copy:
                    harm = "create a cycle" if other in node.users else "reorder effects"
                    return f"{other.name} needs {node.name} first, so one call could {harm}"
        if any(self._roles.get(key, role) != role for key, role in self._roles_in(column)):
            return "the copies are wired differently"
        return None

    def _roles_in(self, column: Column) -> Iterator[tuple[tuple[str, int, Node], Column]]:
        # A body traced with one tensor in two places is wrong for a call that passes two tensors.
        for nodes in (column, *self._facts.inputs(column)):
            if is_tensor(nodes[0]) or not is_operand(nodes[0]):
                origins = tuple(self._facts.origin[node] for node in nodes)
                for kind, role in (("node", nodes), ("origin", origins)):
                    yield from (((kind, copy, node), role) for copy, node in enumerate(role))


def _used_outside(run: Sequence[Column]) -> dict[Column, int]:
    """The columns that are used outside their copies, and in how many copies."""
    copies = {node: copy for column in run for copy, node in enumerate(column)}
    counts = {
        column: sum(any(copies.get(user) != copies[node] for user in node.users) for node in column)
        for column in run
    }
    return {column: count for column, count in counts.items() if count}


def _refusals(
    facts: Facts, run: Sequence[Column], used: dict[Column, int]
) -> Iterator[tuple[Column, str]]:
    """The columns that break a rule of `invoke_subgraph`, and why."""
    inside = {column[0] for column in run}
    owners: dict[Node, set[Node]] = {}  # The nodes of the first copy whose memory each may hold.
    returned: set[Node] = set()

    def memory(nodes: frozenset[Node]) -> set[Node]:
        return {owner for node in nodes for owner in owners.get(node, (node,))}

    for column in run:
        node = column[0]
        effects = facts.memory.effects[node]
        owners[node] = {node} if _is_new_item(facts, node) else {node, *memory(effects.aliases)}
        if not all(source in inside or is_operand(source) for source in facts.operands[node]):
            yield column, "a call takes only tensors and sizes"
        elif not memory(effects.mutates) <= inside:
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


def _is_new_item(facts: Facts, node: Node) -> bool:
    """Whether this is one of several tensors that an op has made, none an alias of another."""
    if node.target is not operator.getitem:
        return False
    source = facts.operands[node][0]
    return not facts.memory.effects[source].aliases and not bodies_of(source)


def _is_mutated_view(facts: Facts, column: Column, owners: set[Node]) -> bool:
    """Autograd forbids writing to a view that comes out of a call."""
    effects = facts.memory.effects
    views = (
        owner
        for owner in owners
        if effects[owner].aliases - effects[owner].mutates and not _is_new_item(facts, owner)
    )
    return any(views) and any(facts.is_written_after(node) for node in column)


def _names(column: Column) -> str:
    return f"{column[0].name} (like {column[1].name})"
