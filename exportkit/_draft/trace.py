"""One trace of a model with real values, and the record of the problems that it met."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from types import CodeType
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from exportkit._draft import untraceable
from exportkit._draft.comparisons import TraceableComparisons
from exportkit._draft.data.assertions import explain_assertions_
from exportkit._draft.data.assumptions import Assumption, Origin, assumption
from exportkit._draft.data.findings import data_dependent_finding, inner_finding, needed_checks
from exportkit._draft.data.general import GeneralFix
from exportkit._draft.dims.narrowings import Guard
from exportkit._draft.kernels.watch import OpWatch
from exportkit._draft.places import CodePlace, Locator
from exportkit._draft.result import Finding
from exportkit._draft.source import instruction_in
from exportkit._errors import InputError
from exportkit._text import error_summary
from exportkit._torch.shapes.declared_dims import is_about_the_call, is_dim_violation
from exportkit._torch.tracing.control_flow import frames_in_body
from exportkit._torch.tracing.custom_ops import OpCall
from exportkit._torch.tracing.messages import StopCause, stop_cause
from exportkit._torch.tracing.real_tracing import tracing_with_real_values


class Trace:
    """Runs one export, and is its `Observer`. After `run`, one of the first three is set.

    Attributes:
        program: The program, if the trace gave one.
        violation: torch's reason, if it traced the model but refused the dynamic shapes.
        stop: The `untraceable` finding, if the trace could not go on.
        env: The shape environment, once torch has accepted the call.
        guards: The conditions on the sizes of the inputs that the code relied on, in order.
    """

    def __init__(self, model: torch.nn.Module) -> None:
        self.program: ExportedProgram | None = None
        self.violation: str | None = None
        self.stop: Finding | None = None
        self.env: ShapeEnv | None = None
        self.guards: list[Guard] = []
        self.locator = Locator(model, entry=Trace.run.__code__)
        self._origins: dict[sympy.Symbol, Origin] = {}
        self._assumptions: dict[tuple[str, int], list[Assumption]] = {}
        self._ops: dict[str, OpWatch] = {}
        self._inner_place: CodePlace | None = None

    def run(self, export: Callable[[], ExportedProgram]) -> None:
        try:
            with tracing_with_real_values(self), TraceableComparisons():
                program = export()
        except Exception as error:
            if is_about_the_call(error):
                reason = error_summary(error, untraceable.SUMMARY_LENGTH)
                message = f"torch refuses the example or its dynamic_shapes: {reason}"
                raise InputError(message) from error
            if self.env is None:
                raise
            # Dynamo gives that type of error for a number in a body that follows the data, too.
            if is_dim_violation(error) and not frames_in_body(error):
                self.violation = error_summary(error, untraceable.SUMMARY_LENGTH)
            else:
                self._stop_at(error)
            return
        assumptions = [each for line in self._assumptions.values() for each in line]
        if unchecked := explain_assertions_(program, assumptions):
            self.stop = self.stop or untraceable.of_unchecked(unchecked[0].place)
        if self.stop is None:
            self.program = program

    def _stop_at(self, error: Exception) -> None:
        place = self.locator.of_error(error)
        if self.stop is None and frames_in_body(error):
            if stop_cause(error) is StopCause.NO_REAL_VALUE:
                self._inner_place = place
            elif stop_cause(error) is StopCause.NO_FAKE_KERNEL:
                self.stop = replace(untraceable.of_error(error, place), kind="missing_fake_kernel")
        self.stop = self.stop or untraceable.of_error(error, place)
        # What the failing instruction assumed before it failed is part of the same problem.
        assumed = self._assumptions.get(place.first_line, ())
        if all(each.place.instruction.offset == place.instruction.offset for each in assumed):
            self._assumptions.pop(place.first_line, None)

    def data_dependent_places(self) -> list[CodePlace]:
        inner = [self._inner_place] if self._inner_place else []
        return [line[0].place for line in self._assumptions.values()] + inner

    def findings(self, general: Mapping[tuple[str, int], GeneralFix]) -> list[Finding]:
        """The findings about data-dependent code and about fake kernels."""
        found, taken = [], dict[CodeType, set[str]]()
        for line in self._assumptions.values():
            place = line[0].place
            names = taken.setdefault(place.instruction.code, set())
            fix = general.get(place.line, GeneralFix())
            found.append(data_dependent_finding(line, self._origins, fix, names))
        return found + [op.finding() for op in self._ops.values() if op.faults]

    def last_finding(self, general: Mapping[tuple[str, int], GeneralFix]) -> Finding | None:
        """The finding for the place at which the trace stopped, if it did."""
        if place := self._inner_place:
            return inner_finding(place, general.get(place.line, GeneralFix()))
        return self.stop

    def needed_checks(self) -> dict[tuple[str, int], tuple[str, ...]]:
        """For each line that only needs some `torch._check`s above it, their conditions."""
        lines = self._assumptions.values()
        found = {line[0].place.line: needed_checks(line, self._origins) for line in lines}
        return {line: checks for line, checks in found.items() if checks}

    def started(self, env: ShapeEnv) -> None:
        self.env = env

    def created(self, number: sympy.Basic, axis: int | None) -> None:
        if frame := self.locator.frame():
            (symbol,) = number.free_symbols
            self._origins[symbol] = Origin(number, instruction_in(frame, frame.f_lineno), axis)

    def assumed(self, condition: sympy.Basic) -> None:
        place, frame = self.locator.here(), self.locator.frame()
        assumed = assumption(condition, place, frame.f_locals if frame else {})
        self._assumptions.setdefault(place.first_line, []).append(assumed)

    def guarded(self, condition: sympy.Basic) -> None:
        self.guards.append(Guard(condition, self.locator.here()))

    def failed(self, error: Exception) -> None:
        self.stop = self.stop or untraceable.of_failed_op(error, self.locator.here())

    def custom_op(self, call: OpCall, fake_kernel: Callable[[], Any]) -> Any:
        if call.name not in self._ops:
            self._ops[call.name] = OpWatch(call.name, call.parameters(), call.has_fake_kernel)
        return self._ops[call.name].result(call, fake_kernel, self.locator.here)
