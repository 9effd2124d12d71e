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
from exportkit._export.api import PreparedCall, finish_export_, prepare_call
from exportkit._pytree.signatures import as_call
from exportkit._tensors.restore import restoring
from exportkit._torch.shapes.declared_dims import declared_axes


def draft_export(
    model: torch.nn.Module,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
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
    with prepare_call(model, args, kwargs, dynamic_shapes) as call:
        result = _draft(model, call, torch_options)
    if result.program is None:
        return result
    finish_export_(result.program, call)
    if found := disagreement(model, result.program, *as_call(args, kwargs)):
        wrong = untraceable.of_wrong_result(str(found.difference), forward_definition(model))
        program = None if found.in_result else result.program
        return replace(result, program=program, findings=(*result.findings, wrong))
    if isinstance(dynamic_shapes, AdditionalInputs):
        dynamic_shapes.verify(result.program)
    return result


def _draft(model: torch.nn.Module, call: PreparedCall, options: Mapping[str, Any]) -> DraftResult:
    def trace(shapes: Any) -> Trace:
        export = partial(torch.export.export, model, call.args, call.kwargs, **options)
        result = Trace(model)
        with restoring(model):
            result.run(partial(export, dynamic_shapes=shapes))
        return result

    first = trace(call.dynamic_shapes)
    last, shapes, narrowed = first, call.dynamic_shapes, list[Finding]()
    if first.program is None:
        last, shapes, narrowed = _with_corrected_shapes(model, call, first, trace)
    findings = sorted(first.findings() + narrowed, key=first.locator.order)
    if last.stop:
        findings.append(last.stop)
    elif last.violation:
        findings.append(untraceable.of_violation(last.violation, forward_definition(model)))
    return DraftResult(program=last.program, findings=tuple(findings), dynamic_shapes=shapes)


def _with_corrected_shapes(
    model: torch.nn.Module, call: PreparedCall, first: Trace, trace: Callable[[Any], Trace]
) -> tuple[Trace, Any, list[Finding]]:
    """Trace again with dims that the code accepts, which proves that the fix works.

    Returns:
        The last trace, the dynamic shapes that it had, and the findings that explain them.
    """
    definition = forward_definition(model)
    axes = declared_axes(model, call.args, call.kwargs, call.dynamic_shapes, first.env)
    narrowings, forms = narrow(axes, first.guards, definition)
    if not axes or not (narrowings or first.violation):
        return first, call.dynamic_shapes, []
    for correction in corrections(call.dynamic_shapes, forms):
        last = first if first.stop else trace(correction.dynamic_shapes)
        if last.stop or last.program:
            break
    narrowings = narrowings or [Narrowing(definition, str(first.violation))]
    return last, correction.dynamic_shapes, narrowing_findings(narrowings, correction.source)
