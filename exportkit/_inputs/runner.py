"""Running a program's graph on checked inputs, with eager's treatment of strides and mutation."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from typing_extensions import Self

from exportkit._errors import InputError, Violation
from exportkit._graph.direct import direct_module
from exportkit._graph.walk import outputs, placeholders
from exportkit._inputs.aliases import is_read
from exportkit._inputs.memory import (
    addressing,
    axis_order,
    fixed_addressing,
    in_order,
    is_plain,
    overlapping,
)
from exportkit._inputs.text import report
from exportkit._program.state import memory_of
from exportkit._torch.pytree import pytree

_MUTATIONS = (
    OutputKind.BUFFER_MUTATION,
    OutputKind.PARAMETER_MUTATION,
    OutputKind.USER_INPUT_MUTATION,
)
_aten = torch.ops.aten
_BY_ADDRESS = (_aten.as_strided, _aten.as_strided_copy, _aten.as_strided_scatter)


class Runner:
    """Calls a private copy of the graph with `[*state, *inputs]`. It holds no weights.

    Args:
        paths: The path of each of the user's inputs.

    Attributes:
        state_names: The qualified name of each weight that a call must be given.
    """

    def __init__(self, program: ExportedProgram, paths: Sequence[str]) -> None:
        signature = program.graph_signature
        specs = dict(zip(placeholders(program.graph), signature.input_specs, strict=True))
        inputs = [node for node in specs if specs[node].kind is InputKind.USER_INPUT]
        tokens = [node for node in specs if specs[node].kind is InputKind.TOKEN]
        state = [node for node in specs if specs[node].target is not None]
        slots = {node: slot for slot, node in enumerate([*state, *inputs])}
        self.state_names = [str(specs[node].target) for node in state]
        self._module = direct_module(program.graph_module, [*slots, *tokens])
        self._tokens = [torch.empty(0) for _ in tokens]

        tensors = [node for node in inputs if _is_strided(node) and is_read(node)]
        self._paths = {slots[node]: path for node, path in zip(inputs, paths, strict=True)}
        self._orders = [(slots[node], axis_order(node.meta["val"])) for node in tensors]
        memory = memory_of(program)
        self._written = {slots[node] for node in tensors if memory.is_written(node)}
        addressed = {
            block
            for op in _BY_ADDRESS
            for call in program.graph.find_nodes(op="call_function", target=op.default)
            for block in memory.blocks(call.all_input_nodes[0])
        }
        self._pinned = {
            slots[node]: fixed_addressing(node.meta["val"])
            for node in tensors
            if not addressed.isdisjoint(memory.blocks(node)) and not is_plain(node.meta["val"])
        }

        # A functionalized graph returns the new value of what it mutates.
        by_name = {specs[node].target: node for node in state}
        inputs_by_name = {node.name: node for node in inputs}
        results = outputs(program.graph)
        self._updates: list[tuple[int, int, bool]] = []
        self._returned: list[int] = []
        for index, spec in enumerate(signature.output_specs):
            if spec.kind in _MUTATIONS:
                is_input = spec.kind is OutputKind.USER_INPUT_MUTATION
                target = (inputs_by_name if is_input else by_name)[str(spec.target)]
                # One update may be a view of what another overwrites.
                self._updates.append((index, slots[target], memory.is_written(results[index])))
            elif spec.kind is not OutputKind.TOKEN:
                self._returned.append(index)
        self._structure = program.call_spec.out_spec
        self._one_output = self._structure.is_leaf()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def run(self, given: list[Any]) -> Any:
        operands = given + self._tokens
        for slot, order in self._orders:
            # The graph's views are only valid for the order of axes that the example had.
            operands[slot] = in_order(given[slot], order)
        if self._pinned:
            self._pass_as_given(given, operands)
        grad_enabled = torch.is_grad_enabled()
        if self._updates and grad_enabled:
            # Autograd may save an operand, which the write-back must then leave alone.
            for _, slot, _ in self._updates:
                operands[slot] = operands[slot].clone()
        if self._written:
            self._refuse_overlap(given, operands)
        try:
            results = self._module.forward(*operands)
        except BaseException:
            # torch does not restore the mode when a graph raises inside a `no_grad` block.
            torch.set_grad_enabled(grad_enabled)
            raise
        if self._written or self._updates:
            self._write_back(given, operands, results)
        if self._one_output:
            return results[self._returned[0]]
        return pytree.tree_unflatten([results[index] for index in self._returned], self._structure)

    def _pass_as_given(self, given: list[Any], operands: list[Any]) -> None:
        """`as_strided` has the example's addresses built in, which a dense copy does not have."""
        for slot, wanted in self._pinned.items():
            actual = addressing(given[slot])
            if any(w not in (None, a) for w, a in zip(wanted, actual, strict=False)):
                message = (
                    f"has the offset {actual[0]} and strides {actual[1:]}, but the program calls "
                    "as_strided and was exported with a view that had others; export again with "
                    "a contiguous clone"
                )
                found = [Violation("layout", self._paths[slot], None, wanted, actual, message)]
                raise InputError(report(found, {}), found)
            operands[slot] = given[slot]

    def _refuse_overlap(self, given: list[Any], operands: list[Any]) -> None:
        """A write is seen through another input only if the graph makes it in place."""
        deferred = {slot for _, slot, _ in self._updates}
        tensors = {slot: given[slot] for slot, _ in self._orders}
        detached = deferred | {slot for slot in tensors if operands[slot] is not given[slot]}
        violations = [
            Violation(
                "aliased",
                self._paths[other],
                None,
                "memory of its own",
                self._paths[written],
                f"shares memory with {self._paths[written]}, which the program mutates; "
                "pass a clone",
            )
            for written, other in (overlapping(tensors, self._written) if detached else ())
            if written in detached or other in detached
        ]
        if violations:
            raise InputError(report(violations, {}), violations)

    def _write_back(self, given: list[Any], operands: list[Any], results: Sequence[Any]) -> None:
        new = {slot: operands[slot] for slot in self._written if operands[slot] is not given[slot]}
        for index, slot, is_view in self._updates:
            new[slot] = results[index].clone() if is_view else results[index]
        for slot, value in new.items():
            target = given[slot]
            # State, and a leaf that requires grad, can only have been mutated without autograd.
            tracked = slot in self._paths and not (target.is_leaf and target.requires_grad)
            with torch.set_grad_enabled(tracked and torch.is_grad_enabled()):
                target.copy_(value)


def _is_strided(node: fx.Node) -> bool:
    value = node.meta.get("val")
    return isinstance(value, torch.Tensor) and value.layout is torch.strided
