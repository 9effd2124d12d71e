"""Recording the real value of every node, so that it can become an input of a smaller case.

An in-place op can change a value between two of its uses, so it is recorded as each user saw it.
"""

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
from exportkit._minify.copies import Copier
from exportkit._minify.eager import EagerRun
from exportkit._minify.stores import Load, Store, in_memory
from exportkit._tensors.compare import EXACT, compare
from exportkit._torch.storage import storage_key
from exportkit._torch.trees.pytree import pytree


class Recording(EagerRun):
    """The values of a case that could be inputs of a smaller one.

    A value is copied only if something may write it, and once more each time that it has changed.
    """

    def __init__(self, case: Case, store: Store) -> None:
        self._case = case
        self._store = store
        self._memory = _memory_of(case)
        # Each value when it was made, as it is now, and as each of its users saw it.
        self._first: dict[Node, Load] = {}
        self._latest: dict[Node, Load] = {}
        self._seen: dict[tuple[Node, Node], Load] = {}
        self._operands: dict[Node, Any] = {}  # The running node's operands that may be written.
        self._writers: set[Node] = set()
        # What autograd saves would otherwise stay in memory until the run ends.
        hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: store(t.detach()), lambda f: f())
        with nullcontext() if store is in_memory else hooks:
            super().__init__(case.module, case.inputs)

    def value(self, node: Node, user: Node | None, is_gone: Callable[[Node], bool]) -> Any:
        """The value to pass as an input, so that `user` sees what it saw in `node` before.

        It belongs to the recording, and must not be changed.

        Args:
            is_gone: Whether a node is being removed.
        """
        first = self._first[node]
        seen = first if user is None else self._seen.get((node, user), first)
        if node.op == "placeholder" and seen is not first:
            # If the ops that wrote it stay, keep the original, which may alias another input.
            writers = self._writers.intersection(self._memory.writers(node))
            seen = seen if any(user and w < user and is_gone(w) for w in writers) else first
        return seen()

    def after_node(self, node: Node, value: Any) -> None:
        if any(map(self._refresh, self._operands, self._operands.values())):
            self._writers.add(node)
        self._operands = {}
        if node.op == "placeholder":
            self._latest[node] = in_memory(self._case.inputs[node.name])
        elif node.op != "get_attr" and node in self._case.trial.plain:
            self._keep(node, value)
        if node in self._latest:
            self._first[node] = self._latest[node]

    def before_node(self, node: Node, values: Mapping[Node, Any]) -> None:
        operands = [used for used in node.all_input_nodes if used in self._latest]
        self._operands = {used: values[used] for used in operands if self._may_change(used)}
        for used, value in self._operands.items():
            self._refresh(used, value)
            self._seen[used, node] = self._latest[used]

    def _refresh(self, node: Node, value: Any) -> bool:
        """Record a value again if it has changed, and say whether it has."""
        if changed := bool(compare(value, self._latest[node](), EXACT)):
            self._keep(node, value)
        return changed

    def _may_change(self, node: Node) -> bool:
        return node in self._case.trial.plain and self._memory.is_written(node)

    def _keep(self, node: Node, value: Any) -> None:
        own = Copier()(value) if self._may_change(node) else _without_history(value)
        self._latest[node] = self._store(own)


def _memory_of(case: Case) -> Memory:
    sharing = defaultdict(list)
    for node in placeholders(case.graph):
        sharing[storage_key(case.inputs[node.name])].append(node)
    return Memory(case.graph, shared=sharing.values())


def _without_history(value: Any) -> Any:
    """The same memory and `requires_grad`, in tensors that keep no autograd graph alive."""
    return pytree.tree_map_only(
        torch.Tensor, lambda t: t if t.is_leaf else t.detach().requires_grad_(), value
    )
