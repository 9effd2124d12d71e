"""One trace of a model with real values, and all that it met."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from exportkit._draft import untraceable
from exportkit._draft.comparisons import TraceableComparisons
from exportkit._draft.data import findings as data_dependent
from exportkit._draft.data.assertions import explain_assertions_
from exportkit._draft.data.assumptions import Assumption, Origin, assumption
from exportkit._draft.dims.findings import Guard
from exportkit._draft.kernels.watch import OpWatch
from exportkit._draft.result import Finding
from exportkit._draft.stack import Locator
from exportkit._errors import InputError
from exportkit._torch.shapes.declared_dims import is_about_the_call, is_dim_violation
from exportkit._torch.tracing.custom_ops import OpCall
from exportkit._torch.tracing.real_tracing import tracing_with_real_values


class Trace:
    """The observer of a trace. After `run`, it has a `program`, a `violation` or a `stop`."""

    def __init__(self, model: torch.nn.Module) -> None:
        self.program: ExportedProgram | None = None
        self.violation: str | None = None
        """Why torch refused the dynamic shapes."""
        self.stop: Finding | None = None
        self.env: ShapeEnv | None = None
        self.guards: list[Guard] = []
        self.locator = Locator(model, entry=Trace.run.__code__)
        self._origins: dict[sympy.Symbol, Origin] = {}
        self._assumptions: dict[tuple[str, int], list[Assumption]] = {}
        self._ops: dict[str, OpWatch] = {}

    def run(self, export: Callable[[], ExportedProgram]) -> None:
        try:
            with tracing_with_real_values(self), TraceableComparisons():
                program = export()
        except Exception as error:
            if is_about_the_call(error):
                reason = untraceable.summary(error)
                raise InputError(
                    f"torch refuses the example or its dynamic_shapes: {reason}"
                ) from error
            if self.env is None:
                raise
            if is_dim_violation(error):
                self.violation = untraceable.summary(error)
            else:
                self._stop_at(error)
            return
        assumptions = [each for line in self._assumptions.values() for each in line]
        if unchecked := explain_assertions_(program, assumptions):
            self.stop = self.stop or untraceable.of_unchecked(unchecked[0].site)
        if self.stop is None:
            self.program = program

    def _stop_at(self, error: Exception) -> None:
        site = self.locator.of_error(error)
        self.stop = self.stop or untraceable.of_error(error, site)
        line = site.first_line()
        # What the failing op assumed on its way is the same problem.
        if all(a.site.offset == site.offset for a in self._assumptions.get(line, ())):
            self._assumptions.pop(line, None)

    def findings(self) -> list[Finding]:
        """Those on values and on kernels."""
        lines = self._assumptions.values()
        found = [data_dependent.finding(line, self._origins) for line in lines]
        return found + [op.finding() for op in self._ops.values() if op.faults]

    def started(self, env: ShapeEnv) -> None:
        self.env = env

    def created(self, number: sympy.Basic, axis: int | None) -> None:
        if frame := self.locator.frame():
            (symbol,) = number.free_symbols
            self._origins[symbol] = Origin(
                number, frame.f_code, frame.f_lasti, frame.f_lineno, axis
            )

    def assumed(self, condition: sympy.Basic) -> None:
        site, frame = self.locator.here(), self.locator.frame()
        assumed = assumption(condition, site, frame.f_locals if frame else {})
        self._assumptions.setdefault(site.first_line(), []).append(assumed)

    def guarded(self, condition: sympy.Basic) -> None:
        self.guards.append(Guard(condition, self.locator.here()))

    def failed(self, error: Exception) -> None:
        self.stop = self.stop or untraceable.of_failed_op(error, self.locator.here())

    def custom_op(self, call: OpCall, fake_kernel: Callable[[], Any]) -> Any:
        if call.name not in self._ops:
            self._ops[call.name] = OpWatch(call.name, call.parameters(), call.has_fake_kernel)
        return self._ops[call.name].result(call, fake_kernel, self.locator.here)
