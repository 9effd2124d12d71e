"""Finding a grouping in which no part breaks a rule."""

from __future__ import annotations

from collections.abc import Callable, Collection, Set
from itertools import count

from torch.fx import Graph, Node

from exportkit._graph.effects.memory import Memory
from exportkit._partition.parts.borders import Borders
from exportkit._partition.parts.phases import Scheduler
from exportkit._partition.parts.rules import Reasons, bundles, ruled_out

# Moving one bundle outside can split the next. After this many rounds all that are left move at
# once, which keeps the time linear.
_PATIENT_ROUNDS = 8


def plan_parts(
    graph: Graph,
    memory: Memory,
    supported: Callable[[Node], object],
    state: Collection[Node],
    weights: Set[Node],
) -> tuple[Borders, Reasons]:
    """The parts, and why each of the other calls is outside.

    Args:
        state: The placeholders of the program's state.
        weights: Those of them that a part may hold, because they are tensors and never change.
    """
    outside = ruled_out(graph, memory, supported)
    scheduler = Scheduler(graph, memory, state)
    whole = list(bundles(memory))  # The bundles that no grouping has split so far.
    for attempt in count():
        # A tensor is made as late as it can be, so that it lands in the part that writes it.
        late = {n for each in whole if each.members[-1] not in outside for n in each.members[:-1]}
        phases = scheduler.phases(outside, late)
        split = [each for each in whole if attempt >= _PATIENT_ROUNDS or each.is_split(phases)]
        whole = [each for each in whole if attempt < _PATIENT_ROUNDS and not each.is_split(phases)]
        moved = {n: why for each in split for n, why in each.reasons().items() if n not in outside}
        if not moved:
            borders = Borders(phases, outside)
            if not (moved := borders.misfits(weights)):
                break
        outside |= moved
    return borders, outside
