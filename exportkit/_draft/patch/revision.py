"""Making the text of the user's files with a set of fixes in it."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from types import CodeType

from exportkit._draft.patch.files import Lines, Replacement, SourceFile
from exportkit._draft.patch.kernels import KernelFix
from exportkit._draft.patch.watch import LineWatch
from exportkit._draft.result import Finding
from exportkit._draft.rewrite.api import Depth, insert_checks, rewrite_inner_lines, rewrite_line
from exportkit._draft.rewrite.editor import Editor, NoRewriteError, Style
from exportkit._draft.rewrite.sorts import Dependence

Spot = tuple[str, int]
"""A file's name as Python has it, and a line of the original file."""


@dataclass
class LineFix:
    """What is being tried for one line.

    Attributes:
        finding: The problem. It is None if the line needs a fix only because another fix has moved
            it into an inner function.
        checks: The conditions that an op on the line needs. If there are any, they are the fix.
        reason: Why the first attempt failed, as a clause.
        traced: The variables that were symbolic on the line.
        keeps_shapes: As for `Editor`.
        style: The way of writing the fix that is being tried, or None once all have failed.
    """

    finding: Finding | None = None
    depth: Depth = Depth.DATA
    style: Style | None = Style.PLAIN
    checks: tuple[str, ...] = ()
    reason: str = ""
    keeps_shapes: bool = False
    traced: dict[str, Dependence] = field(default_factory=dict)

    def fail(self, reason: str) -> None:
        """Go on to the next style."""
        self.reason = self.reason or reason
        later = [style for style in Style if self.style and style.value > self.style.value]
        self.style = later[0] if later else None


class FixError(Exception):
    """The fix for a spot cannot be written in its present style."""

    def __init__(self, spot: Spot, reason: str) -> None:
        self.spot, self.reason = spot, reason


@dataclass
class RevisedFile:
    """The edits to one file. `functions` has the one for each function that changes."""

    source: SourceFile
    functions: dict[CodeType, Replacement] = field(default_factory=dict)
    kernels: list[KernelFix] = field(default_factory=list)
    imports: list[str] = field(default_factory=list)

    @property
    def _edits(self) -> list[Replacement]:
        return [*self.functions.values(), *(kernel.edit for kernel in self.kernels)]

    @property
    def lines(self) -> Lines:
        return self.source.with_edits([*self.source.importing(self.needed_imports), *self._edits])

    @property
    def needed_imports(self) -> list[str]:
        uses_torch = any("torch." in text for edit in self._edits for text, _ in edit.lines)
        return ["import torch"] * (uses_torch and "torch" not in self.source.names) + self.imports


class Revision:
    """The files with the fixes in them. Making it raises `FixError` if one cannot be written.

    Attributes:
        extents: For each fix that changed something, the original lines that it changed or moved.
        inner: The fixes that are only there because another fix has moved their lines.
    """

    def __init__(
        self,
        fixes: Mapping[Spot, LineFix],
        kernels: Iterable[KernelFix],
        watch: LineWatch,
        open_file: Callable[[str], SourceFile],
    ) -> None:
        self.files: dict[str, RevisedFile] = {}
        self.extents: dict[Spot, set[int]] = {}
        self.inner: set[Spot] = set()
        self._fixes, self._watch = fixes, watch
        functions: dict[tuple[str, CodeType], list[int]] = {}
        for (filename, line), fix in sorted(fixes.items()):
            if fix.style and fix.finding:
                try:
                    source = open_file(filename)
                    if (code := watch.function_at(filename, line)) is None:
                        raise NoRewriteError("it is in no function that the inputs reached")
                    source.span(code)
                except NoRewriteError as error:
                    raise FixError((filename, line), str(error)) from None
                functions.setdefault((filename, code), []).append(line)
        for (filename, code), lines in functions.items():
            self._rewrite(open_file(filename), code, lines)
        for kernel in kernels:
            self._file(kernel.file).kernels.append(kernel)

    def diff(self) -> str:
        files = sorted(self.files.values(), key=lambda file: file.source.name)
        return "".join(file.source.diff(file.lines) for file in files)

    def _file(self, source: SourceFile) -> RevisedFile:
        return self.files.setdefault(source.filename, RevisedFile(source))

    def _rewrite(self, source: SourceFile, code: CodeType, lines: list[int]) -> None:
        filename, (first, last) = source.filename, source.span(code)
        seen = self._watch.sorts_between(filename, first, last)
        editor = Editor(source.lines[first - 1 : last], first, seen, source.names & {"scan"})

        def rewrite_inner(line: int) -> None:
            spot = (filename, line)
            fix = self._fixes.get(spot, LineFix())
            if fix.style is None:
                raise NoRewriteError(f"line {line} would move with it, and there {fix.reason}")
            if fix.finding or self._watch.ways_out_of(*spot):
                self.inner.add(spot)
                self._apply(editor, spot, fix)

        for line in lines:
            try:
                self._apply(editor, (filename, line), self._fixes[filename, line])
                rewrite_inner_lines(editor, rewrite_inner)
            except NoRewriteError as error:
                raise FixError((filename, line), str(error)) from None
        if editor.is_changed:
            self._file(source).functions[code] = Replacement(first, last, editor.result())
            self._file(source).imports += editor.imports

    def _apply(self, editor: Editor, spot: Spot, fix: LineFix) -> None:
        (filename, line), before, helpers = spot, set(editor.code.lines), set(editor.helpers)
        editor.traced.update(fix.traced)
        editor.keeps_shapes = fix.keeps_shapes
        editor.style = fix.style or Style.PLAIN
        try:
            is_changed = rewrite_line(editor, line, fix.depth)
            is_changed |= bool(fix.checks) and insert_checks(editor, line, fix.checks)
        except NoRewriteError as error:
            raise FixError(spot, str(error)) from None
        for doubted, ways in editor.unproved.items():
            if self._watch.ways_out_of(filename, doubted) < ways:
                raise FixError(spot, f"no input was found that tests its rewrite of line {doubted}")
        if is_changed:
            moved = {each.origin for each in before.symmetric_difference(editor.code.lines)}
            # A line that goes from a branch into a function may keep its text and its indentation.
            for node in ast.walk(editor.code.tree):
                if isinstance(node, ast.FunctionDef) and node.name in editor.helpers - helpers:
                    inside = editor.code.lines[node.lineno : node.end_lineno]
                    moved.update(each.origin for each in inside)
            self.extents.setdefault(spot, set()).update(moved)
