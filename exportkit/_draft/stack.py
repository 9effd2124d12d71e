"""Where in the model's own code something happened."""

from __future__ import annotations

import dis
import inspect
import linecache
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from traceback import walk_stack, walk_tb
from types import CodeType, FrameType
from typing import Any

import torch

from exportkit._draft.describe import describe
from exportkit._draft.result import Finding, Frame, Kind
from exportkit._draft.source import Statement, statement_at
from exportkit._torch.tracing.real_tracing import is_op_boundary

_LIBRARIES = {"torch", "exportkit", "sympy", "numpy", "typing_extensions", *sys.stdlib_module_names}


@dataclass(frozen=True)
class CodePlace:
    """A point in the model's code. It holds no frame and no tensor."""

    stack: tuple[Frame, ...]
    code: CodeType
    offset: int
    """The bytecode instruction that was running."""
    path: tuple[tuple[CodeType, int], ...] = ()
    """The library lines below it, which tell apart the events of one instruction."""
    shapes: dict[str, str] = field(default_factory=dict)

    @property
    def line(self) -> tuple[str, int]:
        return self.stack[-1].filename, self.stack[-1].lineno

    def statement(self) -> Statement | None:
        return statement_at(self.code, self.stack[-1].lineno)

    def first_line(self) -> tuple[str, int]:
        """The line on which the statement starts."""
        statement = self.statement()
        return (self.line[0], statement.node.lineno) if statement else self.line

    def finding(self, kind: Kind, message: str, fix: str, count: int = 1) -> Finding:
        *above, here = self.stack
        return Finding(
            kind=kind,
            filename=here.filename,
            lineno=here.lineno,
            message=message,
            fix=fix,
            count=count,
            function=here.function,
            source=here.source,
            stack=tuple(above),
            shapes=self.shapes,
        )


@dataclass(frozen=True)
class Locator:
    """Finds the model's frames among those that are below the call that traces it."""

    model: torch.nn.Module
    entry: CodeType
    _lines: dict[tuple[str, int], int] = field(default_factory=dict)

    def frame(self) -> FrameType | None:
        """The innermost frame of the model that is running now."""
        own, _ = self._split(self._running())
        return own[-1][0] if own else None

    def here(self) -> CodePlace:
        site = self._site(self._running())
        self._lines.setdefault(site.line, len(self._lines))
        return site

    def order(self, finding: Finding) -> int:
        """A key that sorts findings by when their line first came up."""
        return self._lines.get((finding.filename, finding.lineno), -1)

    def of_error(self, error: BaseException) -> CodePlace:
        return self._site(walk_tb(error.__traceback__))

    def _running(self) -> Iterator[tuple[FrameType, int]]:
        frames = []
        for frame, lineno in walk_stack(inspect.currentframe()):
            if frame.f_code is self.entry:
                break
            frames.append((frame, lineno))
        return reversed(frames)

    def _split(
        self, frames: Iterable[tuple[FrameType, int]]
    ) -> tuple[list[tuple[FrameType, int]], list[tuple[FrameType, int]]]:
        """The model's frames, and the frames below the last of them."""
        frames = list(frames)
        end = next((i for i, (f, _) in enumerate(frames) if is_op_boundary(f)), len(frames))
        # A model may be made of torch's layers alone.
        own = [i for i in range(end) if _is_own(frames[i][0])] or [
            i for i in range(end) if _is_layer(frames[i][0])
        ]
        return [frames[i] for i in own], frames[own[-1] + 1 :] if own else []

    def _site(self, frames: Iterable[tuple[FrameType, int]]) -> CodePlace:
        own, below = self._split(frames)
        if not own:
            return definition(self.model)
        frame, lineno = own[-1]
        return CodePlace(
            stack=tuple(_frame(f.f_code, line) for f, line in own),
            code=frame.f_code,
            offset=frame.f_lasti,
            path=tuple((f.f_code, line) for f, line in below),
            shapes=self._shapes(frame, lineno),
        )

    def _shapes(self, frame: FrameType, lineno: int) -> dict[str, str]:
        """The tensors and sizes that the statement reads."""
        statement = statement_at(frame.f_code, lineno)
        names = statement.names() if statement else _names_on_line(frame.f_code, lineno)
        described = {name: describe(_look_up(name, frame.f_locals)) for name in names}
        return {name: text for name, text in described.items() if text}


def definition(model: torch.nn.Module) -> CodePlace:
    """The head of `forward`, for what belongs to no one line."""
    forward = inspect.unwrap(model.forward)
    code = getattr(getattr(forward, "func", forward), "__code__", definition.__code__)
    lineno = code.co_firstlineno
    while linecache.getline(code.co_filename, lineno).lstrip().startswith("@"):
        lineno += 1
    return CodePlace((_frame(code, lineno),), code, 0)


def _is_own(frame: FrameType) -> bool:
    if "__name__" not in frame.f_globals:  # torch.fx calls `forward` through a generated lambda.
        return frame.f_code.co_name != "<lambda>"
    return frame.f_globals["__name__"].partition(".")[0] not in _LIBRARIES


def _is_layer(frame: FrameType) -> bool:
    module = frame.f_globals.get("__name__", "")
    return frame.f_code.co_name == "forward" and module.startswith("torch.nn.")


def _frame(code: CodeType, lineno: int) -> Frame:
    source = linecache.getline(code.co_filename, lineno).strip()
    return Frame(code.co_filename, lineno, code.co_name, source)


def _names_on_line(code: CodeType, lineno: int) -> list[str]:
    spans = [range(start, end) for start, end, line in code.co_lines() if line == lineno]
    on_line = (i for i in dis.get_instructions(code) if any(i.offset in span for span in spans))
    return [i.argval for i in on_line if i.opname.startswith("LOAD") and isinstance(i.argval, str)]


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
