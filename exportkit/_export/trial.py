"""Running a model and its program on one call, without changing either, and comparing results."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from exportkit._export.examples import independent_copy
from exportkit._program.rebuild import Example
from exportkit._program.state.lookup import named_state
from exportkit._pytree.ignored import standing_in
from exportkit._tensors.compare import compare
from exportkit._tensors.rehearsal import rehearsing
from exportkit._tensors.restore import beside_parameters, restoring, restoring_data
from exportkit._text import error_summary
from exportkit._torch.shapes.fake import fake_mode_of
from exportkit._torch.tracing.real_tracing import as_if_exporting
from exportkit._torch.trees.pytree import pytree


def cannot_run(value: object) -> bool:
    """Whether the value has no data, or has state that cannot be restored after a run."""
    is_meta = isinstance(value, torch.Tensor) and value.is_meta
    return is_meta or isinstance(value, torch.ScriptObject) or fake_mode_of(value) is not None


class SideBySide:
    """Compares a model with the program that `torch.export.export` has just made of it."""

    def __init__(self, model: torch.nn.Module, program: ExportedProgram) -> None:
        self._model, self._program = model, program
        self._roots = (model, program.state_dict, program.constants)
        state = named_state(program)
        self._state = {each.node: each.value for each in state.values()}
        written = [each.value for each in state.values() if each.mutated]
        self._volatile = [*beside_parameters(*self._roots), *written]

    def is_possible(self, call: Example) -> bool:
        """Whether the call and the weights have data, and a run on them can be undone."""
        leaves = pytree.tree_leaves((call, list(self._state.values())))
        return not any(cannot_run(x) or isinstance(x, torch.nn.Module) for x in leaves)

    def problem(self, call: Example, programs_call: Example) -> str | None:
        """How the program goes wrong, given the call as the model and as the program takes it.

        It is right if it agrees with the model as that runs under export, or as it runs eagerly.
        A call for which the model itself raises gives no problem.
        """
        problem = None
        for mode in (as_if_exporting, nullcontext):
            try:
                with mode():
                    expected = self.run(self._model, call)
            except Exception:
                continue
            try:
                differences = compare(self.run(self._call_program, programs_call), expected)
            except Exception as error:
                return f"it raises {error_summary(error)}"
            if not differences:
                return None
            problem = f"its {differences[0]}"
        return problem

    def run(self, function: Callable[..., Any], call: Example) -> Any:
        """A copy of what `function` returns for a copy of the call. State is put back."""
        with standing_in():
            args, kwargs = independent_copy(call)
        with restoring(*self._roots), restoring_data(self._volatile), torch.no_grad():
            with rehearsing((args, kwargs, list(self._state.values()))):
                result = function(*args, **kwargs)
            return independent_copy(result)

    def _call_program(self, /, *args: Any, **kwargs: Any) -> Any:
        """Call the graph itself, which is quicker than building `module()` and checks nothing."""
        program = self._program
        inputs = iter(pytree.tree_leaves((args, list(kwargs.values()))))
        nodes = program.graph.find_nodes(op="placeholder")
        operands = [
            next(inputs) if spec.kind is InputKind.USER_INPUT else self._state[node]
            for node, spec in zip(nodes, program.graph_signature.input_specs, strict=True)
        ]
        return pytree.tree_unflatten(program.graph_module(*operands), program.call_spec.out_spec)
