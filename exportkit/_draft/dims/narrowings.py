"""Finding the lines that narrow a dynamic dim, and saying how.

A *guard* is a condition on the sizes of the inputs that the traced code relies on. It *narrows* a
dim if it rules out sizes that the user declared.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import sympy

from exportkit._draft.dims.solver import DimSolver, Form
from exportkit._draft.kernels.formulas import linear
from exportkit._draft.places import CodePlace
from exportkit._draft.result import Finding
from exportkit._torch.shapes.declared_dims import DeclaredAxis
from exportkit._torch.tracing.printing import python_source


@dataclass(frozen=True)
class Guard:
    condition: sympy.Basic
    place: CodePlace


@dataclass(frozen=True)
class Narrowing:
    """A guard that narrows `axes`, with the sentence that tells the user so."""

    place: CodePlace
    sentence: str
    axes: tuple[DeclaredAxis, ...] = ()


def narrow(
    axes: Sequence[DeclaredAxis], guards: Sequence[Guard], definition: CodePlace
) -> tuple[list[Narrowing], dict[DeclaredAxis, Form]]:
    """The guards that narrow the declared axes, and the sizes that each axis can still have."""
    solver = DimSolver(axes)
    must_vary = [axis for axis in axes if not axis.may_be_static]
    narrowings = []
    for axis in axes:
        if not axis.symbol.is_Symbol and solver.form(axis).root:
            solver.fix(axis)
            if axis in must_vary:
                sentence = (
                    f"{axis.label} is {axis.size} in the example, and torch fixes sizes of 0 and "
                    "1. To keep it dynamic, give an example in which it is 2 or more."
                )
                narrowings.append(Narrowing(definition, sentence, (axis,)))
    names = {axis.symbol: _name(axis) for axis in axes if axis.symbol.is_Symbol}
    for guard in guards:
        before = {axis: _requirement(axis, solver.form(axis)) for axis in must_vary}
        solver.require(guard.condition)
        after = {axis: _requirement(axis, solver.form(axis)) for axis in must_vary}
        if changed := tuple(axis for axis in must_vary if before[axis] != after[axis]):
            effects = ", and ".join(dict.fromkeys(after[axis] for axis in changed))
            sentence = f"This line needs `{python_source(guard.condition, names)}`, so {effects}."
            narrowings.append(Narrowing(guard.place, sentence, changed))
    return narrowings, {axis: solver.form(axis) for axis in axes}


def _name(axis: DeclaredAxis) -> str:
    return axis.root if axis.root and (axis.slope, axis.offset) == (1, 0) else axis.label


def _requirement(axis: DeclaredAxis, form: Form) -> str:
    """What the user must declare for an axis, in words."""
    name = _name(axis)
    if form.root is None:
        return f"{name} is fixed at {form.offset}"
    if axis.root is None:
        return f"{name} is dynamic"
    size = linear(form.slope, str(form.root.name), form.offset)
    low, high = form.bounds
    demands = [] if size == name else [size]
    demands += [f"at least {low}"] if form.root.low else []
    demands += [] if high is None else [f"at most {high}"]
    demands += ["of a kind that a named Dim cannot state"] if form.root.loose else []
    return f"{name} must be {' and '.join(demands)}"


def narrowing_findings(narrowings: Sequence[Narrowing], corrected: str) -> list[Finding]:
    """One finding for each line. `corrected` is the source of the corrected dynamic shapes."""
    lines: dict[tuple[str, int], list[Narrowing]] = {}
    for narrowing in narrowings:
        lines.setdefault(narrowing.place.line, []).append(narrowing)
    fix = f"# To give up the other sizes, export with result.dynamic_shapes, which is:\n{corrected}"
    return [_finding(group, fix) for group in lines.values()]


def _finding(group: Sequence[Narrowing], fix: str) -> Finding:
    # Each turn of a loop may narrow the same axes further, so only the last sentence is kept.
    latest = {narrowing.axes: narrowing.sentence for narrowing in group}
    runs = Counter(
        (each.place.instruction.offset, each.place.library_calls, each.axes) for each in group
    )
    return group[0].place.finding("guard_added", " ".join(latest.values()), fix, max(runs.values()))
