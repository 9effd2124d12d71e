"""Running a draft program and its model on the example, to check that they agree.

A trace can go wrong without an error, as when the model catches what a fake tensor raises.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import ExportedProgram

from exportkit._draft.untraceable import SUMMARY_LENGTH
from exportkit._export.examples import independent_copy
from exportkit._export.trial import cannot_run
from exportkit._program.state.writes import Arguments, ArgumentsAfter, ModelState
from exportkit._pytree.signatures import bind_inputs
from exportkit._tensors.compare import DEFAULT_TOLERANCE, Difference, compare
from exportkit._tensors.restore import beside_parameters, restoring, restoring_data
from exportkit._text import error_summary
from exportkit._torch.tracing.real_tracing import as_if_exporting
from exportkit._torch.trees.pytree import pytree

# The path of a difference that is about the whole program.
_WHOLE = "it"


@dataclass(frozen=True)
class _Outcome:
    """The leaves of one run's result with their key paths, and what the run left behind."""

    outputs: list[tuple[Any, Any]]
    arguments: ArgumentsAfter
    state: dict[str, Any]


@dataclass(frozen=True)
class Disagreement:
    difference: Difference
    in_result: bool
    """Whether the result is wrong, and not only what the call leaves in arguments or state."""


def disagreement(
    model: torch.nn.Module, program: ExportedProgram, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Disagreement | None:
    """The first way in which the program differs from the model, or None if none can be shown."""
    roots = (model, program.state_dict, program.constants, program.graph_module)
    if any(map(cannot_run, pytree.tree_leaves((args, kwargs, roots)))):
        return None
    state = ModelState(model, program)
    volatile = [*beside_parameters(*roots), *state.mutated.values()]

    def run(module: torch.nn.Module) -> _Outcome:
        own_args, own_kwargs = independent_copy((args, kwargs))
        arguments = Arguments(bind_inputs(model, own_args, own_kwargs))
        with restoring(*roots), restoring_data(volatile), ExitStack() as stack:
            stack.callback(state.put_back_parameters)
            try:
                result = module(*own_args, **own_kwargs)
            finally:
                state.scan()
            outputs = [(p, independent_copy(x)) for p, x in pytree.tree_leaves_with_path(result)]
            written = state.written() if module is model else state.written_by(module)
            return _Outcome(outputs, arguments.after(), written)

    def differences(actual: _Outcome, expected: _Outcome) -> list[Disagreement]:
        results = _output_differences(actual.outputs, expected.outputs)
        writes = [
            *actual.arguments.differences(expected.arguments, DEFAULT_TOLERANCE),
            *state.differences(actual.state, expected.state, DEFAULT_TOLERANCE),
        ]
        return [Disagreement(d, True) for d in results] + [Disagreement(d, False) for d in writes]

    try:
        expected = run(model)
    except Exception:  # The model may be written to run under export only.
        return None
    try:
        found = differences(run(program.module(check_guards=False)), expected)
    except Exception as error:
        text = f"raises {error_summary(error, SUMMARY_LENGTH)}"
        found = [Disagreement(Difference(_WHOLE, None, text), True)]
    if not found:
        return None
    try:
        with as_if_exporting():
            again = run(model)
    except Exception:
        return None
    # A model may give other values each time, or when it sees that it is being exported. The
    # values that changed between its two runs are not held against the program.
    unsteady = {each.difference.path for each in differences(again, expected)}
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
