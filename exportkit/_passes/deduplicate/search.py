"""Choosing the groups of regions that save the most ops."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Sequence
from functools import partial
from itertools import count

from torch.fx import Graph, Node

from exportkit._graph.stacks import common_stack
from exportkit._passes.deduplicate.boundary import Group, groups_in
from exportkit._passes.deduplicate.facts import Column, Facts
from exportkit._passes.deduplicate.growth import Growth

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

    A growth waits under what it would save in one piece, so few are ever cut into groups.
    """
    queue: list[tuple[int, int, Growth | Group]] = []
    ticket = count()

    def offer(candidate: Growth | Group) -> None:
        if isinstance(candidate, Group):
            saving = candidate.saving
        else:
            saving = _estimate(candidate.columns, len(candidate.columns[0]))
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
            for group in groups_in(facts, _best_cut(facts, candidate)):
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


def _estimate(columns: Sequence[Column], copies: int, results: int = 1) -> int:
    """The ops that one body saves if every call uses all its results."""
    return (copies - 1) * len(columns) - copies * (1 + results)


def _best_cut(facts: Facts, growth: Growth) -> list[Column]:
    """The growth's columns, cut into copies at the place that saves most."""
    cuts = [growth.columns]
    while growth.slide():
        cuts.append(growth.columns)
    return max(cuts, key=partial(_merit, facts)) if len(cuts) > 1 else cuts[0]


def _merit(facts: Facts, columns: list[Column]) -> tuple[int, int]:
    """The saving of a cut and then, to settle ties, how deep in modules its regions lie.

    Only the outermost copies are looked at, so that trying many cuts of many layers stays cheap.
    """
    saving = depth = 0
    for group in groups_in(facts, [(*column[:2], *column[2:][-2:]) for column in columns]):
        estimate = _estimate(group.columns, len(columns[0]), len(group.results))
        if estimate > 0:
            saving += estimate
            depth += sum(map(len, map(common_stack, zip(*group.columns, strict=True))))
    return saving, depth
