"""Holding a draft program to the model's own result on the example.

A trace can go wrong with no error, as when the model catches what a fake tensor raises.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram

from exportkit._debug.compare import compare
from exportkit._debug.draft.untraceable import summary
from exportkit._debug.restore import restoring, restoring_data
from exportkit._program.examples import independent_copy
from exportkit._torch.pytree import pytree
from exportkit._torch.real_tracing import as_if_exporting

Outputs = list[tuple[Any, Any]]
"""The leaves of a result, each with its key path."""


def disagreement(
    model: torch.nn.Module, program: ExportedProgram, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> str | None:
    """How the program differs from the model, if the model has one answer to hold it to."""
    state = (model, program.state_dict, program.constants, program.graph_module)
    if any(map(_cannot_run, pytree.tree_leaves((args, kwargs, state)))):
        return None

    def run(function: Callable[..., Any]) -> Outputs:
        own_args, own_kwargs = independent_copy((args, kwargs))
        with restoring(*state), restoring_data(*state):
            result = function(*own_args, **own_kwargs)
            return [(p, independent_copy(x)) for p, x in pytree.tree_leaves_with_path(result)]

    try:
        expected = run(model)
    except Exception:  # It may be written for export alone.
        return None
    try:
        found = _difference(run(program.module(check_guards=False)), expected)
    except Exception as error:
        found = f"it raises {summary(error)}"
    if found is None:
        return None
    try:
        with as_if_exporting():
            again = run(model)
    except Exception:
        return None
    # The model may not repeat itself, or may ask to be different in a program.
    return None if _difference(again, expected) else found


def _cannot_run(value: object) -> bool:
    """It has no data, or has state that cannot be put back."""
    is_meta = isinstance(value, torch.Tensor) and value.is_meta
    return is_meta or isinstance(value, torch.ScriptObject)


def _difference(actual: Outputs, expected: Outputs) -> str | None:
    if len(actual) != len(expected):
        return f"it has {len(actual)} outputs, not {len(expected)}"
    for (_, got), (path, wanted) in zip(actual, expected, strict=True):
        if differences := compare(got, wanted, path=f"output{pytree.keystr(path)}"):
            return str(differences[0])
    return None
