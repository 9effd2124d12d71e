"""Choosing, greedily, the groups of regions that save the most ops."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Sequence
from functools import partial
from itertools import count

from torch.fx import Graph, Node

from exportkit._graph.stacks import common_stack
from exportkit._passes.deduplicate.candidates import RegionCandidate
from exportkit._passes.deduplicate.facts import Column, GraphFacts
from exportkit._passes.deduplicate.groups import RegionGroup, groups_in

# How many levels of inputs are compared to split the nodes with one label into smaller seeds.
_SEED_DEPTH = 4


def find_groups(graph: Graph, pinned: Collection[str] = ()) -> list[RegionGroup]:
    """Find groups that save ops and do not overlap. Nodes named in `pinned` are in none of them."""
    facts = GraphFacts(graph, pinned)
    free = set(facts.labels)
    groups: list[RegionGroup] = []
    # A candidate that overlaps a chosen group is dropped, so its other nodes need another search.
    while found := list(_take_groups(facts, free)):
        groups += found
    return groups


def _take_groups(facts: GraphFacts, free: set[Node]) -> Iterator[RegionGroup]:
    """Yield groups, the best first, and take their nodes out of `free`.

    Candidates are queued by the number of ops that they would save if they needed no splitting.
    Splitting is slow, so it waits until a candidate is at the front of the queue, and its groups
    are then queued by their real savings. A candidate that overlaps a chosen group is never split.
    """
    queue: list[tuple[int, int, RegionCandidate | RegionGroup]] = []
    tie_breaker = count()

    def enqueue(candidate: RegionCandidate | RegionGroup) -> None:
        if isinstance(candidate, RegionGroup):
            saving = candidate.saving
        else:
            saving = _estimated_saving(candidate.columns, len(candidate.columns[0]))
        if saving > 0:
            heapq.heappush(queue, (-saving, next(tie_breaker), candidate))

    for grown in _candidates(facts, free):
        enqueue(grown)
    while queue:
        *_, candidate = heapq.heappop(queue)
        nodes = [node for column in candidate.columns for node in column]
        if not free.issuperset(nodes):
            continue
        if isinstance(candidate, RegionGroup):
            free.difference_update(nodes)
            yield candidate
        else:
            for group in groups_in(facts, _best_alignment(facts, candidate)):
                enqueue(group)


def _candidates(facts: GraphFacts, free: set[Node]) -> Iterator[RegionCandidate]:
    """Grow a candidate from each seed that is not a column of an earlier candidate."""
    reached: set[Column] = set()
    for seed in _seeds(facts, free):
        if seed not in reached:
            candidate = RegionCandidate(facts, seed, free)
            reached.update(candidate.columns)
            yield candidate


def _seeds(facts: GraphFacts, free: set[Node]) -> Iterator[Column]:
    """The columns to grow candidates from.

    First come the sets of all nodes with one label. A layer may have several such nodes, so each
    later round splits the sets by one more level of their inputs' labels.
    """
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


def _estimated_saving(columns: Sequence[Column], copies: int, results: int = 1) -> int:
    """The number of ops that sharing one body saves, if every call uses all its results."""
    return (copies - 1) * len(columns) - copies * (1 + results)


def _best_alignment(facts: GraphFacts, candidate: RegionCandidate) -> list[Column]:
    """The candidate's columns, with the boundaries between its copies shifted to save the most."""
    alignments = [candidate.columns]
    while candidate.shift():
        alignments.append(candidate.columns)
    return max(alignments, key=partial(_score, facts)) if len(alignments) > 1 else alignments[0]


def _score(facts: GraphFacts, columns: list[Column]) -> tuple[int, int]:
    """The ops that an alignment saves and, to break ties, how deep in modules its regions lie.

    So regions that coincide with modules win over those that straddle two. Only the first two and
    the last two copies are examined, which keeps the search fast for a model with many layers.
    """
    saving = depth = 0
    for group in groups_in(facts, [(*column[:2], *column[2:][-2:]) for column in columns]):
        estimate = _estimated_saving(group.columns, len(columns[0]), len(group.results))
        if estimate > 0:
            saving += estimate
            depth += sum(map(len, map(common_stack, zip(*group.columns, strict=True))))
    return saving, depth
