"""One draft: trace, correct the dynamic shapes if need be, and write the findings."""

from __future__ import annotations

import ast
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch

from exportkit._draft import untraceable
from exportkit._draft.data.general import GeneralFix, general_fixes
from exportkit._draft.dims.corrections import corrections
from exportkit._draft.dims.narrowings import Narrowing, narrow, narrowing_findings
from exportkit._draft.places import forward_definition
from exportkit._draft.result import DraftResult, Finding
from exportkit._draft.rewrite.api import Depth
from exportkit._draft.rewrite.sorts import Dependence
from exportkit._draft.trace import Trace
from exportkit._export.api import finish_export_, other_approaches
from exportkit._export.prepare import Approach, ExportRequest
from exportkit._export.small_sizes import SmallSizes
from exportkit._torch.shapes.declared_dims import DeclaredAxis, declared_axes


@dataclass(frozen=True)
class LineHints:
    """The variables that were symbolic on a line, and the `torch._check`s that are all it needs."""

    traced: Mapping[str, Dependence] = field(default_factory=dict)
    checks: tuple[str, ...] = ()


@dataclass(frozen=True)
class Drafted:
    """A result whose program has not been run, with what `patch` needs to know of each line."""

    result: DraftResult
    hints: dict[tuple[str, int], LineHints]


def draft(request: ExportRequest, options: Mapping[str, Any]) -> Drafted:
    model = request.model

    def trace(approach: Approach, shapes: Any = None) -> tuple[Trace, Any]:
        result = Trace(model)
        with request.prepared(approach) as call, request.tracing(call, approach, strict=False):
            shapes = call.dynamic_shapes if shapes is None else shapes
            export = partial(torch.export.export, model, call.args, call.kwargs, **options)
            result.run(partial(export, dynamic_shapes=shapes))
        return result, shapes

    first, shapes = trace(Approach())
    # `export` tries other approaches if the dims are refused. If one works, there is no finding.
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
    problems = [(place, Depth.SIZES) for place in first.data_dependent_places()]
    lines = {(finding.filename, finding.lineno) for finding in narrowed}
    guarded = {each.place.line: each.place for each in first.guards if each.place.line in lines}
    for place in guarded.values():
        statement = place.instruction.statement
        is_loop = statement and isinstance(statement.node, ast.For)
        problems.append((place, Depth.SIZES if is_loop else Depth.NUMBERS))
    general = general_fixes(problems)
    narrowed = [_with_general_fix(finding, general) for finding in narrowed]
    findings = sorted(first.findings(general) + narrowed, key=first.locator.order)
    if stop := last.last_finding(general):
        findings.append(stop)
    elif last.violation:
        findings.append(untraceable.of_violation(last.violation, forward_definition(model)))
    if last.program is not None:
        small = SmallSizes(last.program, request)
        small.widen_ranges_()
        finish_export_(last.program, request, small.names())
    result = DraftResult(program=last.program, findings=tuple(findings), dynamic_shapes=shapes)
    checks = first.needed_checks()
    hints = {at.line: LineHints(at.traced, checks.get(at.line, ())) for at, _ in problems[::-1]}
    return Drafted(result, hints)


def _with_general_fix(finding: Finding, general: Mapping[tuple[str, int], GeneralFix]) -> Finding:
    """Put the rewrite that keeps a dim dynamic before the shapes that narrow it."""
    text = general.get((finding.filename, finding.lineno), GeneralFix()).text
    return replace(finding, fix=f"{text}\n\n{finding.fix}") if text else finding


def _with_corrected_shapes(
    model: torch.nn.Module,
    axes: list[DeclaredAxis],
    shapes: Any,
    first: Trace,
    trace: Callable[[Any], Trace],
) -> tuple[Trace, Any, list[Finding]]:
    """Trace again with dims that the code accepts, to confirm the suggested shapes.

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
