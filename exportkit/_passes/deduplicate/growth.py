"""Growing all the copies of a region together, from one column to those around it."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator

from torch.fx import Node

from exportkit._passes.deduplicate.facts import Column, Facts


class Growth:
    """The columns that can be reached from a seed while every copy has a like node to add.

    It goes backwards first, until the first copy runs out of likes, and then forwards, until each
    copy meets the next. So a stack of layers is cut where it starts, wherever the seed lies.

    Args:
        free: The nodes that may be added.
    """

    def __init__(self, facts: Facts, seed: Column, free: set[Node]) -> None:
        self._facts = facts
        self._free = free
        self._columns: dict[Node, Column] = {}
        self._claimed: set[Node] = set()
        self._seen: set[Column] = {seed}
        self._blocked: dict[Node, list[Column]] = defaultdict(list)
        self._spread([seed], forwards=False)
        ahead = [column for known in self.columns for column in self._after(known)]
        self._spread(self._unseen(ahead), forwards=True)

    @property
    def columns(self) -> list[Column]:
        """The columns, in the order of the first copy."""
        return sorted(self._columns.values(), key=self._position)

    def slide(self) -> bool:
        """Hand the first node of each copy to the copy before it, if the last copy has a like.

        Returns:
            Whether the copies are as large as they were.
        """
        size = len(self._columns)
        first = self._columns.pop(self.columns[0][0])
        self._claimed.difference_update(first)
        waiting = [column for node in first for column in self._blocked.pop(node, ())]
        ahead = [column for column in waiting if self._position(column) > self._position(first)]
        self._spread(ahead, forwards=True)
        return len(self._columns) >= size

    def _spread(self, start: Iterable[Column], *, forwards: bool) -> None:
        # Nearest first, so that a skip connection does not reach into a neighbouring copy.
        sign = 1 if forwards else -1
        queue = sorted((sign * self._position(column), column) for column in start)
        while queue:
            _, column = heapq.heappop(queue)
            if self._claim(column):
                around = [*self._before(column), *(self._after(column) if forwards else ())]
                for other in self._unseen(around):
                    heapq.heappush(queue, (sign * self._position(other), other))

    def _claim(self, column: Column) -> bool:
        for node in column:
            if node in self._claimed:
                self._blocked[node].append(column)
                return False
        self._claimed.update(column)
        self._columns[column[0]] = column
        return True

    def _unseen(self, columns: Iterable[Column]) -> Iterator[Column]:
        """Those of the columns that are new, and whose nodes are free, distinct and alike."""
        for column in columns:
            if column not in self._seen:
                self._seen.add(column)
                labels = {self._facts.labels[node] for node in column if node in self._free}
                if len(labels) == 1 and len(self._free.intersection(column)) == len(column):
                    yield column

    def _before(self, column: Column) -> Iterator[Column]:
        yield from self._facts.inputs(column)
        yield from _beside(column, self._facts.previous)

    def _after(self, column: Column) -> Iterator[Column]:
        first, *others = map(self._users, column)
        for label, users in first.items():
            yield from zip(users, *(other[label] for other in others), strict=False)
        yield from _beside(column, self._facts.following)

    def _users(self, node: Node) -> dict[int | None, list[Node]]:
        users = defaultdict(list)
        for user in sorted(node.users, key=self._facts.position.__getitem__):
            users[self._facts.labels.get(user)].append(user)
        return users

    def _position(self, column: Column) -> int:
        return self._facts.position[column[0]]


def _beside(column: Column, neighbours: dict[Node, Node]) -> Iterator[Column]:
    if all(node in neighbours for node in column):
        yield tuple(neighbours[node] for node in column)
