"""Running a program's graph on checked inputs, so that strides and mutation act as in the model.

The graph's views are valid only for the strides that it was traced with, so an input with other
strides is copied first, and what the graph writes is copied back. A call for which that would give
another result than the model's is refused.

A call passes one list, which has the weights and then the user's inputs. A *slot* is an index in
that list. `given` is the list as it was passed, and `operands` is the list that the graph runs on,
in which some tensors are copies. An *update* is an output of a functionalized graph that holds the
new value of a weight or an input.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from exportkit._errors import UnsupportedError, Violation
from exportkit._graph.calls import is_read
from exportkit._graph.direct import as_data, direct_module, from_data
from exportkit._graph.walk import outputs, placeholders
from exportkit._program.state.lookup import MUTATIONS, memory_of
from exportkit._runtime.conversion import Devices, moved_graph
from exportkit._runtime.hazards import (
    HAZARD,
    READS,
    addressed_memory,
    find_hazards,
    hazard_outcomes,
)
from exportkit._runtime.index_checks import INDEX_MARK
from exportkit._runtime.old_pickles import upgrade_graph_
from exportkit._runtime.packing import PACKED
from exportkit._runtime.refusals import refuse, shares_memory
from exportkit._runtime.ties import are_equal, untie
from exportkit._stored import stored
from exportkit._tensors.overlap import overlapping, overlaps_itself
from exportkit._tensors.strides import addressing, axis_order, fixed_addressing, in_order, is_plain
from exportkit._torch.modes import current_modes, restore_modes
from exportkit._torch.storage import shares_storage
from exportkit._torch.trees.pytree import pytree

if TYPE_CHECKING:
    from exportkit._runtime.packing.graphs import PackedGraphs

_REMEMBERED_LAYOUTS = 64


@stored
class Runner:
    """Runs its own copy of a program's graph. It holds no weights.

    A runner is pickled as its attributes, so renaming one changes the format of saved modules.

    Args:
        paths: The path of each of the user's inputs, for messages.
        marks: What each indexing node needs to test its indices. See `index_checks`.
        prepack: Whether to mark the layers whose weights can be packed.

    Attributes:
        state_names: The qualified name of each weight that a call must be given.
        module: The copy of the graph.
        packed: Its packed layers, or None if it has none. They are not pickled, but made again.
        _tokens: The operands by which a graph orders its effects. They come after the inputs.
        _orders: The slot of each tensor input, with the order of its example's axes in memory.
        _written: The slots of the inputs that the graph writes. `_written_state` has the weights'.
        _safe_layouts: The sizes and strides of earlier calls for which copying proved safe.
        _view_strides: The example's strides, for each input whose example had gaps or an offset.
        _pinned: The example's offset and strides, for each such input that `as_strided` reads.
            The graph has these numbers built in, so a call must have the same.
        _from_start: The slots of the other inputs that `as_strided` reads, which need offset 0.
        _ties: The pairs of slots whose weights must be equal.
        _updates: For each update, its index among the outputs, the slot that it is written to, and
            whether it may be a view of a tensor that another update overwrites.
        _returned: The indices of the outputs that the caller gets.
    """

    def __init__(
        self,
        program: ExportedProgram,
        paths: Sequence[str],
        marks: Mapping[fx.Node, Any],
        prepack: bool,
    ) -> None:
        signature = program.graph_signature
        specs = dict(zip(placeholders(program.graph), signature.input_specs, strict=True))
        inputs = [node for node in specs if specs[node].kind is InputKind.USER_INPUT]
        tokens = [node for node in specs if specs[node].kind is InputKind.TOKEN]
        state = [node for node in specs if specs[node].target is not None]
        slots = {node: slot for slot, node in enumerate([*state, *inputs])}
        self.state_names = [str(specs[node].target) for node in state]
        self._tokens = [torch.empty(0) for _ in tokens]

        tensors = [node for node in inputs if _has_strides(node.meta.get("val")) and is_read(node)]
        self._paths = {slots[node]: path for node, path in zip(inputs, paths, strict=True)}
        self._orders = [(slots[node], axis_order(node.meta["val"])) for node in tensors]
        memory = memory_of(program)
        self._written = {slots[node] for node in tensors if memory.is_written(node)}
        self._written_state = [slots[node] for node in state if memory.is_written(node)]
        results = outputs(program.graph)
        kinds = zip(results, (spec.kind for spec in signature.output_specs), strict=True)
        updates = [node for node, kind in kinds if kind is OutputKind.USER_INPUT_MUTATION]
        hazards = find_hazards(program.graph, memory, tensors, updates)
        self._has_hazards = bool(hazards)
        self._safe_layouts: set[Hashable] = set()

        blocks = addressed_memory(program.graph, memory)
        addressed = {slots[node] for node in tensors if not blocks.isdisjoint(memory.blocks(node))}
        views = {slots[n]: n.meta["val"] for n in tensors if not is_plain(n.meta["val"])}
        self._pinned = {slot: fixed_addressing(views[slot]) for slot in addressed & views.keys()}
        # If the model itself called `as_strided`, it must see the offset of the caller's tensor.
        self._from_start = [] if READS in hazards.values() else sorted(addressed - views.keys())
        self._view_strides = {slot: fixed_addressing(view)[1:] for slot, view in views.items()}

        readers, ties = untie(program, memory)
        self._ties = [(slots[first], slots[second]) for first, second in ties]

        layers = {}
        if prepack:
            from exportkit._runtime.packing.find import find_layers

            layers = find_layers(program.graph, memory, {node: slots[node] for node in state})

        def adjust(node: fx.Node, copies: Mapping[fx.Node, fx.Node]) -> None:
            if node in hazards:
                copies[node].meta[HAZARD] = hazards[node]
            if node in marks:
                copies[node].meta[INDEX_MARK] = marks[node]
            if node in layers:
                copies[node].meta[PACKED] = layers[node]
            for old, new in readers.get(node, ()):
                copies[node].replace_input_with(copies[old], copies[new])

        self.module = direct_module(program.graph_module, [*slots, *tokens], adjust)
        self.packed = _packed_graphs(self.module)

        by_name = {specs[node].target: node for node in state}
        inputs_by_name = {node.name: node for node in inputs}
        self._updates: list[tuple[int, int, bool]] = []
        self._returned: list[int] = []
        for index, spec in enumerate(signature.output_specs):
            if spec.kind in MUTATIONS:
                is_input = spec.kind is OutputKind.USER_INPUT_MUTATION
                target = (inputs_by_name if is_input else by_name)[str(spec.target)]
                self._updates.append((index, slots[target], memory.is_written(results[index])))
            elif spec.kind is not OutputKind.TOKEN:
                self._returned.append(index)
        self._structure = program.call_spec.out_spec
        self._one_output = self._structure.is_leaf()

    def __getstate__(self) -> dict[str, Any]:
        return {
            **vars(self),
            "module": as_data(self.module),
            "_safe_layouts": set(),
            "packed": None,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "module" in state:
            vars(self).update(state, module=from_data(state["module"]))
            self.packed = _packed_graphs(self.module)
            return
        # The first release pickled the graph module itself, and lacked these attributes.
        self.module = state.pop("_module")
        upgrade_graph_(self.module)
        self._written_state, self._from_start, self._ties, self._view_strides = [], [], [], {}
        self._has_hazards, self._safe_layouts, self.packed = False, set(), None
        vars(self).update(state)

    @property
    def writes(self) -> bool:
        """Whether a call may change a weight or an input."""
        return bool(self._written or self._written_state)

    @property
    def written_in_place(self) -> set[int]:
        """The slots that the graph itself writes, and so may have written when it raises."""
        return {*self._written, *self._written_state} - {slot for _, slot, _ in self._updates}

    def moved(self, devices: Devices) -> Runner:
        """A runner that makes its tensors on the new devices."""
        result = object.__new__(Runner)
        vars(result).update(
            vars(self), module=moved_graph(self.module, devices), _safe_layouts=set()
        )
        return result

    def with_own_packs(self) -> Runner:
        """A runner for a copy of the module, whose weights will be other tensors."""
        result = object.__new__(Runner)
        vars(result).update(vars(self), packed=_packed_graphs(self.module))
        return result

    def run(self, given: list[Any], module: fx.GraphModule) -> Any:
        """The model's result for `[*weights, *inputs]`. Raises `InputError` if it would differ.

        `module` is the runner's graph, or a copy of it that tests indices.
        """
        operands = given + self._tokens
        copied = False
        for slot, order in self._orders:
            operand = operands[slot] = in_order(given[slot], order)
            if operand is not given[slot]:
                copied = True
        if self._pinned or self._from_start:
            copied = self._keep_addresses(given, operands)
        if copied:
            self._check_copies(given, operands)
        if self._ties:
            self._check_ties(given)
        if self._updates:
            self._refuse_overlap(given, operands)
            # Autograd may save an operand for the backward pass, which fails if `_write_back` has
            # changed that tensor since.
            for _, slot, _ in self._updates if torch.is_grad_enabled() else ():
                operands[slot] = operands[slot].clone()
        if self.packed is not None and not torch.compiler.is_compiling():
            module = self.packed.for_call(module, operands)
        modes = current_modes()
        try:
            results = module.forward(*operands)
        except BaseException:
            restore_modes(modes)
            raise
        if self._written or self._updates:
            self._write_back(given, operands, results)
        if self._one_output:
            return results[self._returned[0]]
        return pytree.tree_unflatten([results[index] for index in self._returned], self._structure)

    def _keep_addresses(self, given: list[Any], operands: list[Any]) -> bool:
        """Give `as_strided` the addresses that it expects. Returns whether any input is a copy."""
        for slot, wanted in self._pinned.items():
            actual = addressing(given[slot])
            if any(w not in (None, a) for w, a in zip(wanted, actual, strict=False)):
                message = (
                    f"has the offset {actual[0]} and strides {actual[1:]}, but the program calls "
                    "as_strided and was exported with a view that had others; export again with "
                    "a contiguous clone"
                )
                refuse(Violation("layout", self._paths[slot], None, wanted, actual, message))
            operands[slot] = given[slot]
        for slot in self._from_start:
            if operands[slot].storage_offset():
                operands[slot] = operands[slot].clone()
        return bool(self._copies(given, operands))

    def _copies(self, given: list[Any], operands: list[Any]) -> list[int]:
        """The slots of the inputs that have been copied."""
        return [slot for slot, _ in self._orders if operands[slot] is not given[slot]]

    def _check_copies(self, given: list[Any], operands: list[Any]) -> None:
        """Refuse a call if the graph would do something else on the copies than the model does."""
        for slot, strides in self._view_strides.items():
            if self._has_hazards and given[slot].stride() == strides:
                operands[slot] = given[slot]  # It has the example's strides, so needs no copy.
        copies = self._copies(given, operands)
        reason = "so elements that the program writes share memory"
        self_overlapping = [s for s in copies if s in self._written and overlaps_itself(given[s])]
        refuse(*[self._layout_violation(s, given, operands, reason) for s in self_overlapping])
        if copies and self._has_hazards and not self._is_safe(given, operands):
            reason = (
                "but the program was exported with others, and it calls as_strided or writes "
                "through a reshape, so a copy would not give the model's result"
            )
            refuse(*[self._layout_violation(slot, given, operands, reason) for slot in copies])
        if self.writes and not self._updates:  # With updates, `run` checks every call for this.
            self._refuse_overlap(given, operands)

    def _layout_violation(
        self, slot: int, given: list[Any], operands: list[Any], reason: str
    ) -> Violation:
        wanted, actual = operands[slot].stride(), given[slot].stride()
        message = f"has the strides {actual}, {reason}; pass a clone with the strides {wanted}"
        return Violation("layout", self._paths[slot], None, wanted, actual, message)

    def _is_safe(self, given: list[Any], operands: list[Any]) -> bool:
        """Whether each hazard does the same on the copies as on the caller's tensors."""
        layouts = tuple(
            (value.shape, addressing(value)) if _has_strides(value) else value
            for value in given[len(self.state_names) :]
            if _has_strides(value) or isinstance(value, int)
        )
        if layouts in self._safe_layouts:
            return True
        as_given = hazard_outcomes(self.module.graph, given + self._tokens)
        if as_given is None or as_given != hazard_outcomes(self.module.graph, operands):
            return False
        if len(self._safe_layouts) >= _REMEMBERED_LAYOUTS:
            self._safe_layouts.clear()
        self._safe_layouts.add(layouts)
        return True

    def _check_ties(self, given: list[Any]) -> None:
        for first, second in self._ties:
            if given[first] is not given[second] and not are_equal(given[first], given[second]):
                raise UnsupportedError(
                    f"{self.state_names[first]} and {self.state_names[second]} now differ, but "
                    "they were one tensor at export and the graph reads one of them for both; "
                    "tie them again, or untie them in the model and export it again"
                )

    def _refuse_overlap(self, given: list[Any], operands: list[Any]) -> None:
        """Refuse an input that shares memory with a written tensor, if the write would be missed.

        In the model, each of the two sees a write to the other at once. Here that holds only if
        neither is copied and neither is written by an update.
        """
        tensors = {slot: given[slot] for slot, _ in self._orders}
        inputs = [*tensors.values()]
        # Dynamo cannot trace `shares_storage`, so weights are left out under `torch.compile`.
        for slot in () if torch.compiler.is_dynamo_compiling() else self._written_state:
            if shares_storage(given[slot], inputs):
                tensors[slot] = given[slot]
        if len(tensors) < 2 or not (self._written or len(tensors) > len(inputs)):
            return
        written_late = {*self._copies(given, operands), *(slot for _, slot, _ in self._updates)}
        writes = tensors.keys() & {*self._written, *self._written_state}
        violations = []
        for written, other in overlapping(tensors, writes):
            if other not in self._paths:  # The violation is reported for the input, not the weight.
                written, other = other, written
            if other in self._paths and not written_late.isdisjoint((written, other)):
                name = self._paths.get(written) or f"the module's {self.state_names[written]}"
                violations.append(shares_memory(self._paths[other], name))
        refuse(*violations)

    def _write_back(self, given: list[Any], operands: list[Any], results: Sequence[Any]) -> None:
        """Copy the updates, and the copies that the graph wrote, into the caller's tensors."""
        new = {slot: operands[slot] for slot in self._written if operands[slot] is not given[slot]}
        for index, slot, is_view in self._updates:
            new[slot] = results[index].clone() if is_view else results[index]
        for slot, value in new.items():
            target = given[slot]
            # State, and a leaf that requires grad, can only have been mutated without autograd.
            tracked = slot in self._paths and not (target.is_leaf and target.requires_grad)
            with torch.set_grad_enabled(tracked and torch.is_grad_enabled()):
                target.copy_(value)


def _packed_graphs(module: fx.GraphModule) -> PackedGraphs | None:
    if not any(PACKED in node.meta for node in module.graph.nodes):
        return None
    # These need more of torch's private names, which only a prepacked module should depend on.
    from exportkit._runtime.packing.graphs import PackedGraphs

    return PackedGraphs(module)


def _has_strides(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.layout is torch.strided
