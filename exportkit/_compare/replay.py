"""Running a program node by node on one call, as often as needed and without changing anything."""

from __future__ import annotations

import copy
import operator
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node

from exportkit._errors import UnsupportedError
from exportkit._graph.effects.memory import Memory
from exportkit._graph.run import NO_VALUE, call_node, run_nodes
from exportkit._graph.walk import outputs
from exportkit._minify.predicates.api import allocates
from exportkit._passes.add_outputs import returnable_nodes
from exportkit._program.state.lookup import (
    STATE_MUTATIONS,
    input_specs,
    named_state,
    values_of,
)
from exportkit._tensors.compare import equal
from exportkit._tensors.copy import TensorCopier
from exportkit._tensors.strides import may_overlap_itself
from exportkit._torch.generators import generator_states, has_drawn_since, restoring_generators
from exportkit._torch.shapes.fake import fake_mode_of
from exportkit._torch.storage import storage_key, view_key
from exportkit._torch.trees.pytree import pytree

Slot = None | int | Node
"""Which tensor of a call is meant: its result, one of its results, or an operand that it writes."""

Tensors = dict[Slot, torch.Tensor]
Seen = Mapping[Node, Tensors]
"""The other side's tensors for each call of the reference."""

Observer = Callable[[Node, Tensors], None]


@dataclass(frozen=True)
class CallOutcome:
    """What one call of a program did.

    Attributes:
        results: The leaves of its result.
        inputs: The leaves of its arguments, as it left them.
        state: The weights by name, as it left them. For a back end, only some may be known.
        written: The names of the weights that it may have written.
        constants: The strings and static fields of its result by path, if they are to be compared.
    """

    results: Sequence[Any]
    inputs: Sequence[Any]
    state: Mapping[str, Any] = field(default_factory=dict)
    written: frozenset[str] = frozenset()
    constants: Mapping[str, Any] = field(default_factory=dict)


class Replay:
    """A program with the flat inputs of one call. Every run starts from the same random state.

    Attributes:
        slots: The tensors that can be compared after each call. Each is given with the node that
            holds it, which for one of several results is a `getitem`.
        uninitialized: The calls whose results are uninitialized memory.
        random: The calls that drew random numbers in the runs so far.
    """

    def __init__(self, program: ExportedProgram, inputs: Sequence[Any]) -> None:
        self.program, self.inputs = program, inputs
        self._specs = input_specs(program)
        held, given = values_of(program), iter(inputs)
        self._start: dict[Node, Any] = {
            node: next(given) if spec.kind is InputKind.USER_INPUT else held.get(str(spec.target))
            for node, spec in self._specs.items()
        }
        sharing = defaultdict(list)
        for node, value in self._start.items():
            if isinstance(value, torch.Tensor):
                _require_data(self._specs[node].target or node.name, value)
                sharing[storage_key(value)].append(node)
        self.memory = Memory(program.graph, shared=sharing.values())
        self._state = named_state(program)
        calls = [node for node in returnable_nodes(program.graph) if node.op != "placeholder"]
        tensors = {node for node in calls if _has_elements(node.meta["val"])}
        slots = {node: self._slots_of(node, tensors) for node in program.graph.nodes}
        self.slots = {node: found for node, found in slots.items() if found}
        self.uninitialized: set[Node] = set()
        for node in calls:
            views = self.memory.effects[node].aliases if self.is_view(node) else ()
            if allocates(node.target) or self.uninitialized.intersection(views):
                self.uninitialized.add(node)
        self.random: set[Node] = set()

    def is_view(self, node: Node) -> bool:
        """Whether a call passes on memory that it was given, and computes nothing."""
        effects = self.memory.effects[node]
        return bool(effects.aliases) and not effects.mutates

    def record(self) -> tuple[dict[Node, torch.Tensor], CallOutcome]:
        """Run the program, and also return each tensor as it was when its node made it."""
        values = {}

        def keep(node: Node, tensors: Tensors) -> None:
            if None in tensors:
                value = tensors[None]
                values[node] = value.clone() if self.memory.is_written(node) else value

        return values, self.run(keep)

    def run(self, observe: Observer, adopt: Seen | None = None) -> CallOutcome:
        """Run the program, and show `observe` the tensors of each call. It must not keep them.

        Uninitialized memory is filled with the tensors in `adopt`, so that it cannot differ.
        """
        start = self._fresh_start()
        forced = {node: (adopt or {}).get(node, {}) for node in self.uninitialized}

        def step(node: Node, values: dict[Node, Any]) -> Any:
            if node.op == "placeholder":
                return start[node]
            value = self._call(node, values.__getitem__)
            observe(node, self._tensors_of(node, value, values))
            return self._force(node, value, values, forced.get(node, {}))

        with restoring_generators(), torch.no_grad():
            for _node, value in run_nodes(list(self.program.graph.nodes), step):
                returned = value
        return self._outcome(start, pytree.tree_leaves(returned))

    def run_forced(
        self,
        observe: Observer,
        seen: Seen,
        disturb: Callable[[torch.Tensor], torch.Tensor] | None = None,
    ) -> None:
        """Like `run`, but each call's tensors are then replaced by those in `seen`.

        Args:
            disturb: Returns what to use in place of each of those tensors, and of each input.
        """
        with restoring_generators(), torch.no_grad():
            for _ in self._forced_values(observe, seen, disturb):
                pass

    def operands_of(self, call: Node, seen: Seen) -> dict[Node, Any]:
        """The value of each input of a call, when a forced run reaches it."""
        operands = {}
        with restoring_generators(), torch.no_grad():
            for node, value in self._forced_values(lambda node, tensors: None, seen, None):
                if call in node.users:
                    operands[node] = value
                if node.next is call:
                    break
        return operands

    def _forced_values(
        self, observe: Observer, seen: Seen, disturb: Callable[[torch.Tensor], torch.Tensor] | None
    ) -> Iterator[tuple[Node, Any]]:
        start = self._fresh_start()

        def operand(node: Node, values: dict[Node, Any]) -> Any:
            value = values[node]
            # Weights are disturbed as they are read, so that there is no second copy of them all.
            if disturb and node in start and torch.is_tensor(value):
                return value if self.memory.is_written(node) else _like(value, disturb(value))
            return value

        def step(node: Node, values: dict[Node, Any]) -> Any:
            if node.op == "placeholder":
                return start[node]
            forced = {s: disturb(t) if disturb else t for s, t in seen.get(node, {}).items()}
            try:
                value = self._call(node, lambda source: operand(source, values))
            except (RuntimeError, IndexError, ValueError, AssertionError):
                # The other side's operands are so wrong that the op refuses them.
                return forced[None].clone() if None in forced else NO_VALUE
            observe(node, self._tensors_of(node, value, values))
            return self._force(node, value, values, forced)

        return run_nodes(list(self.program.graph.nodes), step)

    def _slots_of(self, node: Node, tensors: set[Node]) -> dict[Slot, Node]:
        effects = self.memory.effects[node]
        items = [user for user in node.users if user.target is operator.getitem]
        slots: dict[Any, Node] = {u.args[1]: u for u in items if u in tensors}
        if node in tensors and (node.users or node.target is not operator.getitem):
            slots[None] = node
        written = sorted(effects.mutates - effects.aliases)
        slots |= {each: each for each in written if _has_elements(each.meta.get("val"))}
        # A result that nothing reads, such as attention's log-sum-exp, may be left undefined.
        return {slot: each for slot, each in slots.items() if each.users or each is node}

    def _fresh_start(self) -> dict[Node, Any]:
        """The value of each placeholder, with copies of those that a run may write."""
        copier, memo, start = TensorCopier(), dict[int, Any](), dict(self._start)
        for node, value in self._start.items():
            if self._specs[node].kind is InputKind.TOKEN:
                start[node] = torch.empty(0)
            elif torch.is_tensor(value):
                start[node] = copier(value) if self.memory.is_written(node) else value
            elif self.memory.is_written(node):
                with suppress(TypeError, RuntimeError):  # A process group cannot be copied.
                    start[node] = copy.deepcopy(value, memo)
        return start

    def _call(self, node: Node, value_of: Callable[[Node], Any]) -> Any:
        before = generator_states() if self.memory.effects[node].random else None
        value = call_node(node, value_of)
        if before is not None and has_drawn_since(before):
            self.random.add(node)
        return value

    def _tensors_of(self, node: Node, value: Any, values: Mapping[Node, Any]) -> Tensors:
        return {
            slot: value if slot is None else value[slot] if isinstance(slot, int) else values[slot]
            for slot in self.slots.get(node, ())
        }

    def _force(self, node: Node, value: Any, values: Mapping[Node, Any], forced: Tensors) -> Any:
        """The node's value, with the elements of the `forced` tensors in place of its own."""
        for slot, own in self._tensors_of(node, value, values).items():
            new = forced.get(slot)
            if new is None or new.shape != own.shape or not _is_plain(own):
                continue
            if self.memory.is_written(self.slots[node][slot]):
                # Other views of this memory must see the new elements, and later writes too.
                if not _overlaps_itself(own):
                    own.copy_(new)
            elif slot is None:
                value = _like(own, new)
            elif isinstance(slot, int):
                value = [*value[:slot], _like(own, new), *value[slot + 1 :]]
        return value

    def _outcome(self, start: Mapping[Node, Any], returned: Sequence[Any]) -> CallOutcome:
        given = {n.name: start[n] for n, s in self._specs.items() if s.kind is InputKind.USER_INPUT}
        state = {name: start[each.node] for name, each in self._state.items()}
        results = []
        for spec, value in zip(self.program.graph_signature.output_specs, returned, strict=True):
            if spec.kind is OutputKind.USER_INPUT_MUTATION:
                given[spec.target] = value
            elif spec.kind in STATE_MUTATIONS:
                target = view_key(self._state[spec.target].value)
                tied = (name for name, x in self._state.items() if view_key(x.value) == target)
                state |= dict.fromkeys(tied, value)
            elif spec.kind is not OutputKind.TOKEN:
                results.append(value)
        tensors = {name: value for name, value in state.items() if torch.is_tensor(value)}
        written = frozenset(name for name, each in self._state.items() if each.mutated)
        return CallOutcome(results, list(given.values()), tensors, written)


def result_nodes(program: ExportedProgram) -> list[Any]:
    """The node or literal for each leaf of a program's result."""
    pairs = zip(outputs(program.graph), program.graph_signature.output_specs, strict=True)
    return [result for result, spec in pairs if spec.kind is OutputKind.USER_OUTPUT]


def _require_data(name: str, tensor: torch.Tensor) -> None:
    if tensor.is_meta or fake_mode_of(tensor) is not None:
        raise UnsupportedError(f"compare needs real values, but {name} is a meta or fake tensor")


def _has_elements(value: Any) -> bool:
    if not isinstance(value, torch.Tensor) or value.is_nested:
        return False
    return not any(isinstance(size, int) and size == 0 for size in value.shape)


def _is_plain(tensor: torch.Tensor) -> bool:
    plain = type(tensor) in (torch.Tensor, torch.nn.Parameter)
    return plain and tensor.layout is torch.strided and not tensor.is_quantized


def _overlaps_itself(tensor: torch.Tensor) -> bool:
    return may_overlap_itself(zip(tensor.stride(), tensor.shape, strict=True))


def _like(own: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
    """The elements of `new` with the type and strides of `own`, on which later views rely."""
    if new is own or not _is_plain(own) or equal(own, new := new.to(own)):
        return own
    if _overlaps_itself(own):
        return new.contiguous()
    return own.new_empty_strided(own.shape, own.stride()).copy_(new)
