"""`draft_export`: make a draft, and check its program on the example."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.export import AdditionalInputs

from exportkit._draft import untraceable
from exportkit._draft.drafting import draft
from exportkit._draft.patch.search import patch
from exportkit._draft.places import forward_definition
from exportkit._draft.replay import disagreement
from exportkit._draft.result import DraftResult, with_patcher
from exportkit._errors import UnsupportedError
from exportkit._export.api import Range
from exportkit._export.prepare import ExportRequest


def draft_export(
    model: torch.nn.Module,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    dims: Mapping[str, Range] | None = None,
    **torch_options: Any,
) -> DraftResult:
    """Export a model without stopping at its first problem, and report each one with a fix.

    Examples:
        >>> class Net(torch.nn.Module):
        ...     def forward(self, x):
        ...         return x * 2 if x.sum() > 0 else -x
        >>> result = ek.draft_export(Net(), (torch.ones(2),))
        >>> result.ok, [finding.kind for finding in result.findings]
        (False, ['data_dependent'])
        >>> result.program.module()(torch.tensor([1.0, 3.0]))
        tensor([2., 6.])

    The model runs for real while it is traced, and again to check the program's result. Its state,
    the examples and the random generators are left as they were. A custom op with a missing or
    wrong fake kernel may be called some more times, on changed inputs.

    Args:
        model: The module to export.
        args: Example positional arguments.
        kwargs: Example keyword arguments.
        dynamic_shapes: Any form that `export` takes.
        dims: The ranges of the names in its strings, as for `export`.
        **torch_options: Passed on to `torch.export.export`. `strict` must stay false.

    Returns:
        The program and the findings. Its `patch` makes a diff that fixes them. A problem in the
        model is a finding, never an error. The result is always true, so test its `ok` to learn
        whether the model exports as it is.

    Raises:
        InputError: The examples do not fit `forward`, or `dynamic_shapes` does not fit them.
        UnsupportedError: `model` is no `nn.Module`, or `strict` is true.
    """
    if torch_options.get("strict"):
        raise UnsupportedError("a draft runs the model's Python with real values; drop strict=True")
    request = ExportRequest(model, args, kwargs, dynamic_shapes, dims)
    result = _checked(draft(request, torch_options).result, request)
    if result.program is not None and isinstance(dynamic_shapes, AdditionalInputs):
        dynamic_shapes.verify(result.program)
    return with_patcher(result, partial(patch, request=request, options=torch_options))


def _checked(result: DraftResult, request: ExportRequest) -> DraftResult:
    """The result, with a finding added if its program is wrong on the example."""
    model, program = request.model, result.program
    found = program and disagreement(model, program, (request.args, request.kwargs))
    if not found:
        return result
    wrong = untraceable.of_wrong_result(str(found.difference), forward_definition(model))
    program = None if found.in_result else program
    return replace(result, program=program, findings=(*result.findings, wrong))
