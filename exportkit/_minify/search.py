"""The order in which smaller cases are tried."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import TypeVar

from torch.fx import Node

from exportkit._graph.walk import ancestors
from exportkit._minify import bodies, loops
from exportkit._minify.case import Case
from exportkit._minify.recording import Recording
from exportkit._minify.removal import Removal, apply_removal, bypassing, cutting, dropping_outputs
from exportkit._minify.stores import Store
from exportkit._torch.operators import switches_mode

_Item = TypeVar("_Item")


class Search:
    """Makes a case smaller until no single step keeps its failure.

    Large steps come first, so the number of attempts grows with the logarithm of the size.

    Args:
        case: A case that fails.
        accepts: Whether another case fails. The search moves to every case that it accepts.
        store: Where the recorded values are kept.
        max_step: The most ops that one step may remove.
    """

    def __init__(
        self, case: Case, accepts: Callable[[Case], bool], store: Store, max_step: int
    ) -> None:
        self._case = case
        self._accepts = accepts
        self._store = store
        self._max_step = max_step
        self._loop_limit = loops.body_call_limit(case)
        self._recording: Recording | None = None

    def run(self) -> None:
        while True:
            before = self._case
            self._cut(self._dead_ops())
            if not self._case.is_body:
                # Cut the end, and then the start. Most often all but the last op can then go.
                self._cut_leading(self._removable_ops()[:0:-1], try_all=False)
                self._cut_leading(self._removable_ops()[:-1], try_all=True)
                _remove_by_halves(range(len(self._case.outputs)), self._drop_outputs)
                _remove_by_halves(
                    self._unread_inputs(), lambda names: self._remove(Removal(inputs=names))
                )
            # The first and the last op are now known to matter, so try those between them.
            _remove_by_halves(self._removable_ops()[1:-1], self._cut_or_bypass)
            self._cut(set(self._case.ops).difference(self._removable_ops()))  # Mode switches.
            for name in self._removable_ops():
                self._remove_one(name)
            for name in self._case.ops:
                self._reduce_bodies(name)
            if self._case is before:
                return

    def _attempt(self, case: Case | None) -> bool:
        """Move to `case` if it is well formed and fails."""
        current = self._case
        if case is None or case.fingerprint == current.fingerprint:
            return False
        if not loops.ends_within(case, self._loop_limit) or not case.ops:
            return False
        if self._raises_new_error(case):
            # Autograd forbids writing a tensor that requires grad once it has become an input.
            case = case.without_grad()
        if self._raises_new_error(case) or case.size > current.size or not self._accepts(case):
            return False
        self._case, self._recording = case, None
        return True

    def _raises_new_error(self, case: Case) -> bool:
        return not case.trial.errors <= self._case.trial.errors

    def _remove(self, removal: Removal) -> bool:
        if not (removal.ops or removal.outputs or removal.inputs):
            return False
        if len(removal.ops) > self._max_step or len(removal.ops) == len(self._case.ops):
            return False
        self._recording = self._recording or Recording(self._case, self._store)
        return self._attempt(apply_removal(self._case, removal, self._recording))

    def _cut(self, ops: Collection[str]) -> bool:
        return self._remove(cutting(set(ops).intersection(self._case.ops)))

    def _cut_or_bypass(self, ops: Sequence[str]) -> bool:
        if len(ops) > self._max_step:
            return False
        return self._cut(ops) or self._remove(bypassing(self._case, ops))

    def _drop_outputs(self, positions: Sequence[int]) -> bool:
        return self._remove(dropping_outputs(self._case, set(positions)))

    def _cut_leading(self, ops: list[str], *, try_all: bool) -> None:
        """Cut as many of the first of these ops as can go, by bisection.

        Args:
            try_all: Whether to begin with an attempt to cut them all.
        """
        while ops:
            count = min(len(ops) if try_all else (len(ops) + 1) // 2, self._max_step)
            ops = ops[count:] if self._cut(ops[:count]) else ops[: count - 1]
            try_all = False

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

    def _reduce_bodies(self, name: str) -> None:
        """Replace a control-flow op by one of its bodies, or else make its bodies smaller."""
        found = bodies.known_bodies(self._case.nodes[name]) if name in self._case.ops else []
        if not found or any(self._inline_body(name, index) for index in range(len(found))):
            return
        for index in range(len(found)):
            self._attempt(bodies.without_unused_operands(self._case, name))
            for inputs in bodies.round_inputs(self._case, name, index)[:1]:
                body = bodies.known_bodies(self._case.nodes[name])[index]
                inner = Case(body.module, inputs, is_body=True)
                # A branch that the case does not take may hold a loop that never ends.
                if loops.ends_within(inner, self._loop_limit):
                    accepts = partial(self._attempt_body, name, index)
                    Search(inner, accepts, self._store, self._max_step).run()

    def _attempt_body(self, name: str, index: int, body: Case) -> bool:
        return self._attempt(bodies.with_body(self._case, name, index, body))

    def _inline_body(self, name: str, index: int) -> bool:
        case = self._case
        body = bodies.known_bodies(case.nodes[name])[index]
        if not body.loop:
            return self._attempt(bodies.with_body_inlined(case, name, index))
        rounds = [] if case.is_body else bodies.round_inputs(case, name, index)

        def fails(inputs: dict[str, object]) -> bool:
            return self._attempt(bodies.body_as_case(case, body, inputs))

        # A failure that depends on values may start in a later round.
        if rounds and not fails(rounds[0]):
            bisect.bisect_left(rounds, True, lo=1, key=fails)
        return self._case is not case

    def _removable_ops(self) -> list[str]:
        """The ops that can go one by one. Those that switch a mode can only go all together."""
        nodes = self._case.nodes
        return [name for name in self._case.ops if not switches_mode(nodes[name].target)]

    def _dead_ops(self) -> list[str]:
        needed = ancestors([self._case.graph.output_node()])
        return [name for name in self._removable_ops() if self._case.nodes[name] not in needed]

    def _unread_inputs(self) -> list[str]:
        return [name for name in self._case.inputs if not self._case.nodes[name].users]


def _remove_by_halves(items: Sequence[_Item], remove: Callable[[Sequence[_Item]], bool]) -> None:
    """Remove all the items, or else what can go of each half, the later one first."""
    if items and not remove(items) and len(items) > 1:
        _remove_by_halves(items[len(items) // 2 :], remove)
        _remove_by_halves(items[: len(items) // 2], remove)


def _may_stand_for(case: Case, operand: Node, value: Node) -> bool:
    """Whether `operand` can replace `value`. A weight cannot, since a later op may write it."""
    if operand.op == "get_attr" or operand.name in case.state or not case.kind_of(operand):
        return False
    unknown = value not in case.trial.reached and case.kind_of(value) is None
    return unknown or case.kind_of(operand) == case.kind_of(value)
