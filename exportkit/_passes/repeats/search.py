"""Choosing the groups of regions that save the most ops."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator
from itertools import count

from torch.fx import Graph, Node

from exportkit._graph.stacks import common_stack
from exportkit._passes.repeats.boundary import Group, groups_in
from exportkit._passes.repeats.facts import Column, Facts
from exportkit._passes.repeats.growth import Growth

# Nodes with one label are told apart by this many levels of their inputs, to make seeds.
_SEED_DEPTH = 4


def find_groups(graph: Graph, pinned: Collection[str] = ()) -> list[Group]:
    """Groups that each save ops, share no node, and hold none whose name is in `pinned`."""
    facts = Facts(graph, pinned)
    free = set(facts.labels)
    groups: list[Group] = []
    while found := list(_take_groups(facts, free)):
        groups += found
    return groups


def _take_groups(facts: Facts, free: set[Node]) -> Iterator[Group]:
    """Yield groups, the best first, and take their nodes out of `free`.

    A growth waits under the most that it could save, so few are ever cut into groups.
    """
    queue: list[tuple[int, int, Growth | Group]] = []
    ticket = count()

    def offer(candidate: Growth | Group) -> None:
        saving = candidate.saving if isinstance(candidate, Group) else _best_case(candidate)
        if saving > 0:
            heapq.heappush(queue, (-saving, next(ticket), candidate))

    for growth in _growths(facts, free):
        offer(growth)
    while queue:
        *_, candidate = heapq.heappop(queue)
        nodes = [node for column in candidate.columns for node in column]
        if not free.issuperset(nodes):
            continue
        if isinstance(candidate, Group):
            free.difference_update(nodes)
            yield candidate
        else:
            for group in max(_cuts(facts, candidate), key=_merit):
                offer(group)


def _growths(facts: Facts, free: set[Node]) -> Iterator[Growth]:
    reached: set[Column] = set()
    for seed in _seeds(facts, free):
        if seed not in reached:
            growth = Growth(facts, seed, free)
            reached.update(growth.columns)
            yield growth


def _seeds(facts: Facts, free: set[Node]) -> Iterator[Column]:
    """The sets of like nodes, and then ever smaller sets whose inputs are alike too."""
    kinds = {node: label for node, label in facts.labels.items() if node in free}
    for _ in range(_SEED_DEPTH + 1):
        sets: dict[Hashable, list[Node]] = defaultdict(list)
        for node, kind in kinds.items():
            sets[kind].append(node)
        yield from (tuple(nodes) for nodes in sets.values() if len(nodes) > 1)
        numbers: dict[Hashable, int] = {}
        kinds = {
            node: numbers.setdefault((kind, *map(kinds.get, facts.operands[node])), len(numbers))
            for node, kind in kinds.items()
        }


def _best_case(growth: Growth) -> int:
    columns = growth.columns
    copies = len(columns[0])
    return (copies - 1) * len(columns) - copies - 1


def _cuts(facts: Facts, growth: Growth) -> Iterator[list[Group]]:
    """The groups for each place at which the copies can be told from one another."""
    yield groups_in(facts, growth.columns)
    while growth.slide():
        yield groups_in(facts, growth.columns)


def _merit(groups: list[Group]) -> tuple[int, int]:
    """Module names only settle ties, in favour of regions that lie within modules."""
    useful = [group for group in groups if group.saving > 0]
    regions = (region for group in useful for region in zip(*group.columns, strict=True))
    return sum(group.saving for group in useful), sum(len(common_stack(r)) for r in regions)
