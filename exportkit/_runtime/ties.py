"""Tied weights: one tensor that several layers hold, as an embedding and an output layer may.

torch gives each name a placeholder, but makes every op read the same one of them. If the user later
prunes or replaces one of the layers, each op must read the weight of its own layer.
"""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from exportkit._graph.bodies import bodies_of
from exportkit._graph.effects.memory import Memory
from exportkit._graph.stacks import stack_of
from exportkit._program.state.lookup import state_specs, value_of
from exportkit._tensors.compare import equal
from exportkit._torch.storage import view_key

_Pairs = list[tuple[fx.Node, fx.Node]]


def untie(program: ExportedProgram, memory: Memory) -> tuple[dict[fx.Node, _Pairs], _Pairs]:
    """Work out which placeholder of a tied weight each op should read.

    Returns:
        First, for each op whose layer is known, pairs of the placeholder that it reads now and the
        one that it should read. Second, the pairs of placeholders whose values must stay equal,
        because one of them is mutated or is read by an op whose layer is not known.
    """
    groups: dict[int, dict[fx.Node, str]] = defaultdict(dict)
    for node, spec in state_specs(program).items():
        if isinstance(value := value_of(program, spec), torch.Tensor):
            groups[id(value)][node] = str(spec.target).rpartition(".")[0]
    readers: dict[fx.Node, _Pairs] = defaultdict(list)
    ties: _Pairs = []
    for owners in (group for group in groups.values() if len(group) > 1):
        for node in owners:
            unknown = False
            for user in node.users:
                layer = next(reversed(stack_of(user).values()), (None,))[0]
                own = [other for other, owner in owners.items() if owner == layer]
                if len(own) == 1 and not bodies_of(user) and not memory.is_written(node):
                    readers[user].append((node, own[0]))
                else:
                    unknown = True
            ties += [(node, other) for other in owners if other is not node and unknown]
    return readers, ties


def are_equal(first: Any, second: Any) -> bool:
    """Whether two weights have the same values. One that the user has removed is None."""
    if first is None or second is None or first.device != second.device:
        return False
    return first.is_meta or view_key(first) == view_key(second) or equal(first, second)
