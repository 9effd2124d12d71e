"""Finding the place in the model's own code at which something happened during a trace."""

from __future__ import annotations

import ast
import inspect
import linecache
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import takewhile
from traceback import walk_stack, walk_tb
from types import CodeType, FrameType
from typing import Any

import torch

from exportkit._draft.describe import describe
from exportkit._draft.result import Finding, Frame, Kind
from exportkit._draft.rewrite.sorts import Dependence, Sort, Sorts, sorts_in, traced_in
from exportkit._draft.source import Instruction, file_lines, instruction_in
from exportkit._torch.tracing.control_flow import (
    frames_in_body,
    is_graph_of_a_body,
    is_guard_of_a_body,
)
from exportkit._torch.tracing.real_tracing import is_op_boundary

_LIBRARIES = {"torch", "exportkit", "sympy", "numpy", "typing_extensions", *sys.stdlib_module_names}

_Frames = list[tuple[FrameType, int]]
"""Frames with their line numbers, outermost first."""


@dataclass(frozen=True)
class CodePlace:
    """A point in the model's code. It keeps no frame and no tensor alive.

    Attributes:
        stack: The model's own calls, outermost first.
        instruction: What the innermost of them was running.
        library_calls: The calls of library code that the instruction was in. They tell apart the
            events that one instruction causes.
        shapes: A description of each tensor and size that the statement reads, by name.
        sorts: What each variable held.
        traced: The variables that held symbolic numbers.
    """

    stack: tuple[Frame, ...]
    instruction: Instruction
    library_calls: tuple[tuple[CodeType, int], ...] = ()
    shapes: dict[str, str] = field(default_factory=dict)
    sorts: dict[str, Sort] = field(default_factory=dict)
    traced: dict[str, Dependence] = field(default_factory=dict)

    @property
    def line(self) -> tuple[str, int]:
        return self.stack[-1].filename, self.stack[-1].lineno

    @property
    def first_line(self) -> tuple[str, int]:
        """The line on which the statement starts."""
        statement = self.instruction.statement
        return (self.line[0], statement.node.lineno) if statement else self.line

    @property
    def expression_sorts(self) -> Sorts:
        """What the expressions of the statement are, judging by what the variables held."""
        return Sorts(ast.Pass(), {name: {sort} for name, sort in self.sorts.items()}, self.traced)

    def finding(self, kind: Kind, message: str, fix: str, count: int = 1) -> Finding:
        *callers, here = self.stack
        return Finding(
            kind=kind,
            filename=here.filename,
            lineno=here.lineno,
            message=message,
            fix=fix,
            count=count,
            function=here.function,
            source=here.source,
            stack=tuple(callers),
            shapes=self.shapes,
        )


@dataclass(frozen=True)
class Locator:
    """Finds the model's frames on the stack. It looks only at those that `entry` has called."""

    model: torch.nn.Module
    entry: CodeType
    _lines: dict[tuple[str, int], int] = field(default_factory=dict)

    def frame(self) -> FrameType | None:
        """The innermost frame of the model that is running now."""
        own, _ = _split(self._running())
        return own[-1][0] if own else None

    def here(self) -> CodePlace:
        place = self._place(self._running())
        self._lines.setdefault(place.line, len(self._lines))
        return place

    def of_error(self, error: BaseException) -> CodePlace:
        place = self._place(list(walk_tb(error.__traceback__)))
        # The function of a `torch.cond` is read and not run, so it has no frame in the traceback.
        inner = [
            Frame(
                f.filename,
                f.lineno or 0,
                f.name,
                linecache.getline(f.filename, f.lineno or 0).strip(),
            )
            for f in frames_in_body(error)
        ]
        if not inner:
            return place
        instruction = Instruction(place.instruction.code, 0, inner[-1].lineno)
        return CodePlace(
            (*place.stack, *inner), instruction, sorts=place.sorts, traced=place.traced
        )

    def order(self, finding: Finding) -> int:
        """A key that sorts findings by when `here` first saw their line."""
        return self._lines.get((finding.filename, finding.lineno), -1)

    def _running(self) -> _Frames:
        stack = walk_stack(inspect.currentframe())
        return list(takewhile(lambda each: each[0].f_code is not self.entry, stack))[::-1]

    def _place(self, frames: _Frames) -> CodePlace:
        own, library = _split(frames)
        if not own:
            return forward_definition(self.model)
        frame, lineno = own[-1]
        instruction = instruction_in(frame, lineno)
        return CodePlace(
            stack=tuple(_frame(f.f_code, line) for f, line in own),
            instruction=instruction,
            library_calls=tuple((f.f_code, line) for f, line in library),
            shapes=_described(instruction.names(), frame.f_locals),
            sorts=sorts_in(frame.f_locals),
            traced=traced_in(frame.f_locals),
        )


def forward_definition(model: torch.nn.Module) -> CodePlace:
    """The `def` line of `forward`, which is the place of a finding that has no line of its own."""
    forward = inspect.unwrap(model.forward)
    code = getattr(getattr(forward, "func", forward), "__code__", forward_definition.__code__)
    lineno = code.co_firstlineno
    while _line(code, lineno).startswith("@"):
        lineno += 1
    return CodePlace((_frame(code, lineno),), Instruction(code, 0, lineno))


def _split(frames: _Frames) -> tuple[_Frames, _Frames]:
    """The model's own frames, and the frames that the last of them has called."""
    end = next((i for i, (f, _) in enumerate(frames) if is_op_boundary(f)), len(frames))
    own = [i for i in range(end) if is_own(frames[i][0])]
    # A model may be made of torch's layers alone. Their `forward`s then count as its code.
    own = own or [i for i in range(end) if _is_layer(frames[i][0])]
    return [frames[i] for i in own], frames[own[-1] + 1 :] if own else []


def is_own(frame: FrameType) -> bool:
    """Whether a frame runs the model's code, and not that of torch or of Python."""
    if is_guard_of_a_body(frame) or is_graph_of_a_body(frame):
        return False
    if "__name__" not in frame.f_globals:  # torch.fx calls `forward` through a generated lambda.
        return frame.f_code.co_name != "<lambda>"
    return frame.f_globals["__name__"].partition(".")[0] not in _LIBRARIES


def _is_layer(frame: FrameType) -> bool:
    module = frame.f_globals.get("__name__", "")
    return frame.f_code.co_name == "forward" and module.startswith("torch.nn.")


def _frame(code: CodeType, lineno: int) -> Frame:
    return Frame(code.co_filename, lineno, code.co_name, _line(code, lineno))


def _line(code: CodeType, lineno: int) -> str:
    return "".join(file_lines(code)[lineno - 1 : lineno]).strip()


def _described(names: Iterable[str], variables: Any) -> dict[str, str]:
    return {name: text for name in names if (text := describe(_look_up(name, variables)))}


def _look_up(name: str, variables: Any) -> Any:
    """The value of `x` or `self.weight`, found without running a property."""
    first, *attributes = name.split(".")
    value = variables.get(first)
    for attribute in attributes:
        found = dict(getattr(value, "__dict__", {}))
        if isinstance(value, torch.nn.Module):
            found.update(value.named_parameters(recurse=False))
            found.update(value.named_buffers(recurse=False))
            found.update(value.named_children())
        value = found.get(attribute)
    return value
