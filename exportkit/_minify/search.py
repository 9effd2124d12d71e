"""The order in which smaller cases are tried."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import TypeVar

from torch.fx import Node

from exportkit._minify import bodies, loops
from exportkit._minify.case import Case
from exportkit._minify.recording import Recording
from exportkit._minify.removal import Removal, bypassing, cutting, dropping_outputs, without
from exportkit._minify.values import Store
from exportkit._torch.operators import switches_mode

_Item = TypeVar("_Item")


class Search:
    """Makes a case smaller until no single step keeps its failure.

    Large steps come first, so the number of attempts grows with the logarithm of the size.

    Args:
        case: A case that fails.
        accepts: Whether another case fails. It is told of every case that the search moves to.
        store: Where real values wait.
        max_step: The most ops that one step may remove.
    """

    def __init__(
        self, case: Case, accepts: Callable[[Case], bool], store: Store, max_step: int
    ) -> None:
        self._case = case
        self._accepts = accepts
        self._store = store
        self._max_step = max_step
        self._patience = loops.patience_for(case)
        self._recording: Recording | None = None

    def run(self) -> None:
        while True:
            before = self._case
            self._cut(self._dead_ops())
            if not self._case.is_body:
                self._cut_end()
                self._cut_start()
                _halving(range(len(self._case.outputs)), self._drop_outputs)
                _halving(self._unread_inputs(), lambda names: self._remove(Removal(inputs=names)))
            # Both ends are now known to matter.
            _halving(self._free_ops()[1:-1], self._cut_or_bypass)
            self._cut(set(self._case.ops).difference(self._free_ops()))
            for name in self._free_ops():
                self._remove_one(name)
            for name in self._case.ops:
                self._look_into(name)
            if self._case is before:
                return

    def _attempt(self, case: Case | None) -> bool:
        """Move to `case` if it is well formed and fails."""
        current = self._case
        if case is None or case.fingerprint == current.fingerprint:
            return False
        if not loops.ends(case, self._patience) or not case.ops:
            return False
        if self._raises_anew(case):
            case = case.without_grad()  # An op may write what has become a leaf.
        if self._raises_anew(case) or case.size > current.size or not self._accepts(case):
            return False
        self._case, self._recording = case, None
        return True

    def _raises_anew(self, case: Case) -> bool:
        return not case.trial.errors <= self._case.trial.errors

    def _remove(self, removal: Removal) -> bool:
        if not (removal.ops or removal.outputs or removal.inputs):
            return False
        if len(removal.ops) > self._max_step or len(removal.ops) == len(self._case.ops):
            return False
        self._recording = self._recording or Recording(self._case, self._store)
        return self._attempt(without(self._case, removal, self._recording))

    def _cut(self, ops: Collection[str]) -> bool:
        return self._remove(cutting(set(ops).intersection(self._case.ops)))

    def _cut_or_bypass(self, ops: Sequence[str]) -> bool:
        if len(ops) > self._max_step:
            return False
        return self._cut(ops) or self._remove(bypassing(self._case, ops))

    def _drop_outputs(self, positions: Sequence[int]) -> bool:
        return self._remove(dropping_outputs(self._case, set(positions)))

    def _cut_end(self) -> None:
        self._cut_leading(self._free_ops()[:0:-1], hopeful=False)

    def _cut_start(self) -> None:
        # One op is most often enough, and then this takes one attempt.
        self._cut_leading(self._free_ops()[:-1], hopeful=True)

    def _cut_leading(self, ops: list[str], *, hopeful: bool) -> None:
        """Find by bisection how many of the first of these ops can go."""
        while ops:
            count = min(len(ops) if hopeful else (len(ops) + 1) // 2, self._max_step)
            ops = ops[count:] if self._cut(ops[:count]) else ops[: count - 1]
            hopeful = False

    def _remove_one(self, name: str) -> None:
        """Try every way to do without one op."""
        if name not in self._case.ops or self._cut_or_bypass([name]):
            return
        case, op = self._case, self._case.nodes[name]
        for value in (op, *(user for user in op.users if case.op_of(user) is op)):
            for operand in op.all_input_nodes:
                fits = _may_stand_for(case, operand, value)
                if fits and self._remove(Removal({name}, {value: operand})):
                    return

    def _look_into(self, name: str) -> None:
        """Lift a body out of a call, or else make its bodies smaller."""
        found = bodies.known_bodies(self._case.nodes[name]) if name in self._case.ops else []
        if not found or any(self._lift(name, index) for index in range(len(found))):
            return
        for index in range(len(found)):
            self._attempt(bodies.trimmed(self._case, name))
            for inputs in bodies.rounds(self._case, name, index)[:1]:
                body = bodies.known_bodies(self._case.nodes[name])[index]
                inner = Case(body.module, inputs, is_body=True)
                if loops.ends(inner, self._patience):  # It may be a branch that is not taken.
                    accepts = partial(self._attempt_body, name, index)
                    Search(inner, accepts, self._store, self._max_step).run()

    def _attempt_body(self, name: str, index: int, body: Case) -> bool:
        return self._attempt(bodies.with_body(self._case, name, index, body))

    def _lift(self, name: str, index: int) -> bool:
        case = self._case
        body = bodies.known_bodies(case.nodes[name])[index]
        if not body.loop:
            return self._attempt(bodies.lifted(case, name, index))
        rounds = [] if case.is_body else bodies.rounds(case, name, index)

        def fails(inputs: dict[str, object]) -> bool:
            return self._attempt(bodies.alone(case, body, inputs))

        # A failure that depends on values may start in a later round.
        if rounds and not fails(rounds[0]):
            bisect.bisect_left(rounds, True, lo=1, key=fails)
        return self._case is not case

    def _free_ops(self) -> list[str]:
        """The ops but those that switch a mode, which can only go all together."""
        nodes = self._case.nodes
        return [name for name in self._case.ops if not switches_mode(nodes[name].target)]

    def _dead_ops(self) -> list[str]:
        needed = {self._case.graph.output_node()}
        for node in reversed(self._case.graph.nodes):
            if node in needed:
                needed.update(node.all_input_nodes)
        return [name for name in self._free_ops() if self._case.nodes[name] not in needed]

    def _unread_inputs(self) -> list[str]:
        return [name for name in self._case.inputs if not self._case.nodes[name].users]


def _halving(items: Sequence[_Item], remove: Callable[[Sequence[_Item]], bool]) -> None:
    """Remove all the items, or else what can go of each half, the later one first."""
    if items and not remove(items) and len(items) > 1:
        _halving(items[len(items) // 2 :], remove)
        _halving(items[: len(items) // 2], remove)


def _may_stand_for(case: Case, operand: Node, value: Node) -> bool:
    """Weights are left out, since a later op may write what it is given."""
    if operand.op == "get_attr" or operand.name in case.state or not case.kind_of(operand):
        return False
    unknown = value not in case.trial.reached and case.kind_of(value) is None
    return unknown or case.kind_of(operand) == case.kind_of(value)
