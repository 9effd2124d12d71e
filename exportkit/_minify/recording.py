"""The real value of every node, as each of its users saw it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch.fx import Node

from exportkit._graph.effects.memory import Memory
from exportkit._graph.walk import placeholders
from exportkit._minify.case import Case
from exportkit._minify.eager import EagerRun
from exportkit._minify.values import Copier, Load, Store, in_memory, without_history
from exportkit._tensors.compare import EXACT, compare
from exportkit._torch.storage import storage_key


class Recording(EagerRun):
    """The values of a case that could be inputs of a smaller one.

    A value is copied only if something may write it, and once more each time that it has changed.
    """

    def __init__(self, case: Case, store: Store) -> None:
        self._case = case
        self._store = store
        self._memory = _memory_of(case)
        self._first: dict[Node, Load] = {}
        self._latest: dict[Node, Load] = {}
        self._seen: dict[tuple[Node, Node], Load] = {}
        self._operands: dict[Node, Any] = {}  # Those of the running node that it may write.
        self._writers: set[Node] = set()
        # What autograd saves would otherwise stay in memory until the run ends.
        hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: store(t.detach()), _load)
        with nullcontext() if store is in_memory else hooks:
            super().__init__(case.module, case.inputs)

    def value(self, node: Node, user: Node | None, is_gone: Callable[[Node], bool]) -> Any:
        """The input that gives `user` what `node` gave it, once some nodes are gone.

        It is the recording's own, and must not be changed.
        """
        first = self._first[node]
        seen = first if user is None else self._seen.get((node, user), first)
        if node.op == "placeholder" and seen is not first:
            # If the writes stay, so can the input, which may share memory with another.
            writers = self._writers.intersection(self._memory.writers(node))
            seen = seen if any(user and w < user and is_gone(w) for w in writers) else first
        return seen()

    def made(self, node: Node, value: Any) -> None:
        if any(map(self._refresh, self._operands, self._operands.values())):
            self._writers.add(node)
        self._operands = {}
        if node.op == "placeholder":
            self._latest[node] = in_memory(self._case.inputs[node.name])
        elif node.op != "get_attr" and node in self._case.trial.plain:
            self._keep(node, value)
        if node in self._latest:
            self._first[node] = self._latest[node]

    def reading(self, node: Node, values: Mapping[Node, Any]) -> None:
        operands = [used for used in node.all_input_nodes if used in self._latest]
        self._operands = {used: values[used] for used in operands if self._may_change(used)}
        for used, value in self._operands.items():
            self._refresh(used, value)
            self._seen[used, node] = self._latest[used]

    def _refresh(self, node: Node, value: Any) -> bool:
        """Keep a value anew if it has changed, and say whether it has."""
        if changed := bool(compare(value, self._latest[node](), EXACT)):
            self._keep(node, value)
        return changed

    def _may_change(self, node: Node) -> bool:
        return node in self._case.trial.plain and self._memory.is_written(node)

    def _keep(self, node: Node, value: Any) -> None:
        own = Copier()(value) if self._may_change(node) else without_history(value)
        self._latest[node] = self._store(own)


def _memory_of(case: Case) -> Memory:
    sharing = defaultdict(list)
    for node in placeholders(case.graph):
        sharing[storage_key(case.inputs[node.name])].append(node)
    return Memory(case.graph, shared=sharing.values())


def _load(load: Load) -> Any:
    return load()
