"""Running a model or its program on one call, and comparing what two such runs did.

A trace can go wrong without an error, as when the model catches what a fake tensor raises. So a
draft's program is compared with its model, and patched code is compared with the original.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import ExportedProgram

from exportkit._draft.untraceable import SUMMARY_LENGTH
from exportkit._export.examples import independent_copy
from exportkit._export.trial import cannot_run
from exportkit._graph.walk import find_attribute
from exportkit._program.rebuild import Example
from exportkit._program.state.writes import Arguments, ArgumentsAfter, ModelState
from exportkit._pytree.ignored import standing_in
from exportkit._pytree.signatures import bind_inputs
from exportkit._tensors.compare import DEFAULT_TOLERANCE, Difference, compare
from exportkit._tensors.restore import beside_parameters, restoring, restoring_data
from exportkit._text import error_summary
from exportkit._torch.tracing.real_tracing import as_if_exporting
from exportkit._torch.trees.pytree import pytree

# The path of a difference that is about the whole program.
_WHOLE = "it"


@dataclass(frozen=True)
class Outcome:
    """The leaves of one run's result with their key paths, and what the run left behind."""

    outputs: list[tuple[Any, Any]]
    arguments: ArgumentsAfter
    state: dict[str, Any]


@dataclass(frozen=True)
class Disagreement:
    difference: Difference
    in_result: bool
    """Whether the result is wrong, and not only what the call leaves in arguments or state."""


class Replayer:
    """Runs a model, or the module of `program`, on copies of a call, and puts all state back."""

    def __init__(self, model: torch.nn.Module, program: ExportedProgram | None = None) -> None:
        self._model, self._has_program = model, program is not None
        held = (program.state_dict, program.constants, program.graph_module) if program else ()
        self._roots = (model, *held)
        self._state = ModelState(model, program)
        self._volatile = [*beside_parameters(*self._roots), *self._state.mutated.values()]

    def run(self, module: torch.nn.Module, call: Example) -> Outcome:
        with standing_in():
            args, kwargs = independent_copy(call)
        state, arguments = self._state, Arguments(bind_inputs(self._model, args, kwargs))
        with restoring(*self._roots), restoring_data(self._volatile), ExitStack() as stack:
            stack.callback(state.put_back_parameters)
            try:
                result = module(*args, **kwargs)
            finally:
                state.scan()
            outputs = [(p, independent_copy(x)) for p, x in pytree.tree_leaves_with_path(result)]
            written = state.written() if module is self._model else state.written_by(module)
            return Outcome(outputs, arguments.after(result), written)

    def differences(self, actual: Outcome, expected: Outcome) -> list[Disagreement]:
        """How a run differs from one of the model, with the differences in the result first."""
        # A tensor that the model did not write must still have the value that it has now.
        names = self._state.shared if self._has_program else actual.state
        state = {name: find_attribute(self._model, name) for name in names} | expected.state
        results = _output_differences(actual.outputs, expected.outputs)
        writes = [
            *actual.arguments.differences(expected.arguments, DEFAULT_TOLERANCE),
            *self._state.differences(actual.state, state, DEFAULT_TOLERANCE),
        ]
        return [Disagreement(d, True) for d in results] + [Disagreement(d, False) for d in writes]


def disagreement(
    model: torch.nn.Module, program: ExportedProgram, call: Example
) -> Disagreement | None:
    """The first way in which the program differs from the model, or None if none can be shown."""
    if any(map(cannot_run, pytree.tree_leaves((call, program.state_dict, program.constants)))):
        return None
    runner = Replayer(model, program)
    try:
        expected = runner.run(model, call)
    except Exception:  # The model may be written to run under export only.
        return None
    try:
        found = runner.differences(runner.run(program.module(check_guards=False), call), expected)
    except Exception as error:
        text = f"raises {error_summary(error, SUMMARY_LENGTH)}"
        found = [Disagreement(Difference(_WHOLE, None, text), True)]
    if not found:
        return None
    try:
        with as_if_exporting():
            again = runner.run(model, call)
    except Exception:
        return None
    # A model may give other values each time, or when it sees that it is being exported. The
    # values that changed between its two runs are not held against the program.
    unsteady = {each.difference.path for each in runner.differences(again, expected)}
    if _WHOLE in unsteady:
        found = [each for each in found if not each.in_result]
    return next((each for each in found if each.difference.path not in unsteady), None)


def _output_differences(
    actual: list[tuple[Any, Any]], expected: list[tuple[Any, Any]]
) -> Iterator[Difference]:
    if len(actual) != len(expected):
        yield Difference(_WHOLE, None, f"has {len(actual)} outputs, not {len(expected)}")
        return
    for (_, got), (path, wanted) in zip(actual, expected, strict=True):
        yield from compare(got, wanted, path=f"output{pytree.keystr(path)}")
