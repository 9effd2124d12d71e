"""Growing all the copies of a region together, by adding neighbouring columns to a seed."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator

from torch.fx import Node

from exportkit._passes.deduplicate.facts import Column, GraphFacts


class RegionCandidate:
    """The columns that can be reached from a seed by steps at which all the copies match.

    It grows backwards until the first copy has no matching node left to add, and then forwards
    until each copy reaches the start of the next. So the regions of a stack of layers begin where
    the layers do, wherever in a layer the seed is.

    Args:
        free: The nodes that may be added, because no chosen group has them yet.
    """

    def __init__(self, facts: GraphFacts, seed: Column, free: set[Node]) -> None:
        self._facts = facts
        self._free = free
        self._columns: dict[Node, Column] = {}  # Keyed by the node of the first copy.
        self._claimed: set[Node] = set()
        self._seen: set[Column] = {seed}
        # For each claimed node, the columns that could not be added because they have it too.
        self._blocked: dict[Node, list[Column]] = defaultdict(list)
        self._grow([seed], forwards=False)
        ahead = [column for known in self.columns for column in self._after(known)]
        self._grow(self._new_matches(ahead), forwards=True)

    @property
    def columns(self) -> list[Column]:
        """The columns, in the order of the first copy."""
        return sorted(self._columns.values(), key=self._position)

    def shift(self) -> bool:
        """Move the boundaries between the copies one node later.

        The first column is dropped. That frees the first node of each copy, so the copy before it
        can grow to take it, provided that a matching node follows the last copy too.

        Returns:
            Whether the copies are still as large as they were.
        """
        size = len(self._columns)
        first = self._columns.pop(self.columns[0][0])
        self._claimed.difference_update(first)
        waiting = [column for node in first for column in self._blocked.pop(node, ())]
        ahead = [column for column in waiting if self._position(column) > self._position(first)]
        self._grow(ahead, forwards=True)
        return len(self._columns) >= size

    def _grow(self, start: Iterable[Column], *, forwards: bool) -> None:
        # Columns are added in graph order, or its reverse. Otherwise a copy could follow a skip
        # connection, and claim nodes that belong to its neighbour.
        sign = 1 if forwards else -1
        queue = sorted((sign * self._position(column), column) for column in start)
        while queue:
            _, column = heapq.heappop(queue)
            if self._claim(column):
                around = [*self._before(column), *(self._after(column) if forwards else ())]
                for other in self._new_matches(around):
                    heapq.heappush(queue, (sign * self._position(other), other))

    def _claim(self, column: Column) -> bool:
        """Add the column unless one of its nodes is taken, and return whether it was added."""
        for node in column:
            if node in self._claimed:
                self._blocked[node].append(column)
                return False
        self._claimed.update(column)
        self._columns[column[0]] = column
        return True

    def _new_matches(self, columns: Iterable[Column]) -> Iterator[Column]:
        """The columns that are new, and whose nodes are free, distinct and matching."""
        for column in columns:
            if column not in self._seen:
                self._seen.add(column)
                labels = {self._facts.labels[node] for node in column if node in self._free}
                if len(labels) == 1 and len(self._free.intersection(column)) == len(column):
                    yield column

    def _before(self, column: Column) -> Iterator[Column]:
        """The column's operands, and the nodes just before it in the graph."""
        yield from self._facts.inputs(column)
        yield from _adjacent(column, self._facts.previous)

    def _after(self, column: Column) -> Iterator[Column]:
        """The column's users, paired up by label and order, and the nodes just after it."""
        first, *others = map(self._users_by_label, column)
        for label, users in first.items():
            yield from zip(users, *(other[label] for other in others), strict=False)
        yield from _adjacent(column, self._facts.following)

    def _users_by_label(self, node: Node) -> dict[int | None, list[Node]]:
        users = defaultdict(list)
        for user in sorted(node.users, key=self._facts.position.__getitem__):
            users[self._facts.labels.get(user)].append(user)
        return users

    def _position(self, column: Column) -> int:
        return self._facts.position[column[0]]


def _adjacent(column: Column, neighbours: dict[Node, Node]) -> Iterator[Column]:
    if all(node in neighbours for node in column):
        yield tuple(neighbours[node] for node in column)
