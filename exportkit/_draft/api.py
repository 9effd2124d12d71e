"""`draft_export`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.export import AdditionalInputs, ExportedProgram

from exportkit._draft import untraceable
from exportkit._draft.dims import findings as guards
from exportkit._draft.dims.corrections import corrections
from exportkit._draft.replay import disagreement
from exportkit._draft.result import DraftResult, Finding
from exportkit._draft.stack import definition
from exportkit._draft.trace import Trace
from exportkit._errors import UnsupportedError
from exportkit._export.api import PreparedCall, finish_, prepared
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
    """Export past every problem that can be passed, and report each with a fix.

    Examples:
        >>> class Net(torch.nn.Module):
        ...     def forward(self, x):
        ...         return x * 2 if x.sum() > 0 else -x
        >>> result = ek.draft_export(Net(), (torch.ones(2),))
        >>> [finding.kind for finding in result.findings]
        ['data_dependent']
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
        The program and the findings. A problem in the model is a finding, never an error.

    Raises:
        InputError: The examples do not fit `forward`, or `dynamic_shapes` does not fit them.
        UnsupportedError: `model` is no `nn.Module`, or `strict` is true.
    """
    if torch_options.get("strict"):
        raise UnsupportedError("a draft runs the model's Python with real values; drop strict=True")
    with prepared(model, args, kwargs, dynamic_shapes) as call:
        result = _Draft(model, call, torch_options).result()
    if result.program is None:
        return result
    finish_(result.program, call)
    if found := disagreement(model, result.program, *as_call(args, kwargs)):
        wrong = untraceable.of_wrong_result(str(found.difference), definition(model))
        program = None if found.in_result else result.program
        return replace(result, program=program, findings=(*result.findings, wrong))
    if isinstance(dynamic_shapes, AdditionalInputs):
        dynamic_shapes.verify(result.program)
    return result


@dataclass(frozen=True)
class _Draft:
    model: torch.nn.Module
    call: PreparedCall
    options: Mapping[str, Any]

    def result(self) -> DraftResult:
        first = self._trace(self.call.dynamic_shapes)
        last, shapes, narrowed = first, self.call.dynamic_shapes, list[Finding]()
        if first.program is None:
            last, shapes, narrowed = self._with_corrected_shapes(first)
        findings = sorted(first.findings() + narrowed, key=first.locator.order)
        if last.stop:
            findings.append(last.stop)
        elif last.violation:
            findings.append(untraceable.of_violation(last.violation, definition(self.model)))
        return DraftResult(program=last.program, findings=tuple(findings), dynamic_shapes=shapes)

    def _with_corrected_shapes(self, first: Trace) -> tuple[Trace, Any, list[Finding]]:
        """Trace again with dims that the code accepts, which proves that the fix works."""
        call, head = self.call, definition(self.model)
        axes = declared_axes(self.model, call.args, call.kwargs, call.dynamic_shapes, first.env)
        narrowings, forms = guards.narrow(axes, first.guards, head)
        if not axes or not (narrowings or first.violation):
            return first, call.dynamic_shapes, []
        last = first
        for correction in corrections(call.dynamic_shapes, forms):
            if first.stop is None:
                last = self._trace(correction.dynamic_shapes)
            if last.stop or last.program:
                break
        narrowings = narrowings or [guards.Narrowing(head, str(first.violation))]
        return last, correction.dynamic_shapes, guards.findings(narrowings, correction.source)

    def _trace(self, dynamic_shapes: Any) -> Trace:
        def export() -> ExportedProgram:
            args, kwargs = self.call.args, self.call.kwargs
            return torch.export.export(
                self.model, args, kwargs, dynamic_shapes=dynamic_shapes, **self.options
            )

        trace = Trace(self.model)
        with restoring(self.model):
            trace.run(export)
        return trace
