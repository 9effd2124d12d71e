"""`draft_export`: trace, correct the dynamic shapes if need be, and check the program."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.export import AdditionalInputs

from exportkit._draft import untraceable
from exportkit._draft.dims.corrections import corrections
from exportkit._draft.dims.narrowings import Narrowing, narrow, narrowing_findings
from exportkit._draft.places import forward_definition
from exportkit._draft.replay import disagreement
from exportkit._draft.result import DraftResult, Finding
from exportkit._draft.trace import Trace
from exportkit._errors import UnsupportedError
from exportkit._export.api import Range, finish_export_, other_approaches
from exportkit._export.prepare import Approach, ExportRequest
from exportkit._export.small_sizes import SmallSizes
from exportkit._pytree.signatures import as_call
from exportkit._torch.shapes.declared_dims import DeclaredAxis, declared_axes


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
        The program and the findings. A problem in the model is a finding, never an error. The
        result is always true, so test its `ok` to learn whether the model exports as it is.

    Raises:
        InputError: The examples do not fit `forward`, or `dynamic_shapes` does not fit them.
        UnsupportedError: `model` is no `nn.Module`, or `strict` is true.
    """
    if torch_options.get("strict"):
        raise UnsupportedError("a draft runs the model's Python with real values; drop strict=True")
    request = ExportRequest(model, args, kwargs, dynamic_shapes, dims)
    result = _draft(request, torch_options)
    if result.program is None:
        return result
    SmallSizes(result.program, request).widen_ranges_()
    finish_export_(result.program, request)
    if found := disagreement(model, result.program, *as_call(args, kwargs)):
        wrong = untraceable.of_wrong_result(str(found.difference), forward_definition(model))
        program = None if found.in_result else result.program
        return replace(result, program=program, findings=(*result.findings, wrong))
    if isinstance(dynamic_shapes, AdditionalInputs):
        dynamic_shapes.verify(result.program)
    return result


def _draft(request: ExportRequest, options: Mapping[str, Any]) -> DraftResult:
    model = request.model

    def trace(approach: Approach, shapes: Any = None) -> tuple[Trace, Any]:
        result = Trace(model)
        with request.prepared(approach) as call, request.tracing(call, approach, strict=False):
            shapes = call.dynamic_shapes if shapes is None else shapes
            export = partial(torch.export.export, model, call.args, call.kwargs, **options)
            result.run(partial(export, dynamic_shapes=shapes))
        return result, shapes

    first, shapes = trace(Approach())
    # What `export` would put right by itself is no finding.
    for approach in other_approaches(request, Approach(), True) if first.violation else ():
        if (other := trace(approach))[0].program is not None:
            first, shapes = other
            break
    last, narrowed = first, list[Finding]()
    if first.program is None:
        with request.prepared(Approach()) as call:
            axes = declared_axes(model, call.args, call.kwargs, shapes, first.env)
        last, shapes, narrowed = _with_corrected_shapes(
            model, axes, shapes, first, lambda shapes: trace(Approach(), shapes)[0]
        )
    findings = sorted(first.findings() + narrowed, key=first.locator.order)
    if last.stop:
        findings.append(last.stop)
    elif last.violation:
        findings.append(untraceable.of_violation(last.violation, forward_definition(model)))
    return DraftResult(program=last.program, findings=tuple(findings), dynamic_shapes=shapes)


def _with_corrected_shapes(
    model: torch.nn.Module,
    axes: list[DeclaredAxis],
    shapes: Any,
    first: Trace,
    trace: Callable[[Any], Trace],
) -> tuple[Trace, Any, list[Finding]]:
    """Trace again with dims that the code accepts, which proves that the fix works.

    Returns:
        The last trace, the dynamic shapes that it had, and the findings that explain them.
    """
    definition = forward_definition(model)
    narrowings, forms = narrow(axes, first.guards, definition)
    if not axes or not (narrowings or first.violation):
        return first, shapes, []
    for correction in corrections(shapes, forms):
        last = first if first.stop else trace(correction.dynamic_shapes)
        if last.stop or last.program:
            break
    narrowings = narrowings or [Narrowing(definition, str(first.violation))]
    return last, correction.dynamic_shapes, narrowing_findings(narrowings, correction.source)
