"""The user's source files, and the unified diff of edits to them."""

from __future__ import annotations

import ast
import difflib
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from types import CodeType

from exportkit._draft.rewrite.editor import NoRewriteError
from exportkit._draft.rewrite.snippet import first_line

_BOM = "\ufeff"

Lines = list[tuple[str, int]]
"""Lines without their endings, each with the number of the original line that it stands for."""


@dataclass(frozen=True)
class Replacement:
    """New lines for those from `first` to `last`. With `last = first - 1`, they are inserted."""

    first: int
    last: int
    lines: Lines


class SourceFile:
    """A file under the root. Making it raises `NoRewriteError` if it cannot be patched."""

    def __init__(self, filename: str, root: Path) -> None:
        path = Path(filename).resolve()
        if not path.is_file():
            raise NoRewriteError("its code is not in a file")
        if not path.is_relative_to(root):
            raise NoRewriteError("its file is outside the root")
        self.filename, self.name = filename, path.relative_to(root).as_posix()
        if not {"site-packages", "dist-packages"}.isdisjoint(self.name.split("/")):
            raise NoRewriteError("its file belongs to an installed package")
        if re.search(r"[\x00-\x1f]", self.name):
            raise NoRewriteError("a diff cannot name its file, whose path has a control character")
        try:
            text = path.read_bytes().decode()
            self.tree = ast.parse(text.removeprefix(_BOM))
        except (UnicodeDecodeError, SyntaxError):
            raise NoRewriteError("its file is not Python source in UTF-8") from None
        if re.search(r"\r(?!\n)", text):  # Python ends a line there, but a diff does not.
            raise NoRewriteError("its file has a carriage return without a line feed")
        self._bom = _BOM * text.startswith(_BOM)
        self._raw = _split(text)
        self.lines = [line.rstrip("\r\n") for line in _split(text.removeprefix(_BOM))]

    @cached_property
    def names(self) -> set[str]:
        """The names that the file binds outside functions and classes."""
        blocks = (ast.FunctionDef, ast.ClassDef)
        names = {node.name for node in self.tree.body if isinstance(node, blocks)}
        for node in (n for s in self.tree.body if not isinstance(s, blocks) for n in ast.walk(s)):
            if isinstance(node, ast.alias):
                names.add(node.asname or node.name.partition(".")[0])
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                names.add(node.id)
        return names

    @cached_property
    def statement_lines(self) -> set[int]:
        """The lines on which a statement starts."""
        return {node.lineno for node in ast.walk(self.tree) if isinstance(node, ast.stmt)}

    @cached_property
    def compiled(self) -> list[CodeType]:
        return list(codes_in("\n".join(self.lines), self.filename))

    def span(self, code: CodeType) -> tuple[int, int]:
        """The first and last line of a function that is running."""
        if code not in self.compiled:
            raise NoRewriteError("its file has changed since it was imported")
        functions = (n for n in ast.walk(self.tree) if isinstance(n, ast.FunctionDef))
        node = next(each for each in functions if first_line(each) == code.co_firstlineno)
        return code.co_firstlineno, node.end_lineno or node.lineno

    def importing(self, statements: Iterable[str]) -> list[Replacement]:
        """The edit that adds imports, after those of torch or else after those at the top."""
        body = self.tree.body
        imports = [node for node in body if isinstance(node, ast.Import | ast.ImportFrom)]
        group: list[ast.stmt] = [node for node in imports if "torch" in ast.unparse(node)]
        # Code above torch's import may set up its environment, so nothing is put before that.
        start = body.index(group[0]) if group else 0
        group = group or [*imports, *body[: ast.get_docstring(self.tree) is not None]]
        ends = [node.end_lineno or 0 for node in takewhile(group.__contains__, body[start:])]
        last = max(ends, default=first_line(body[0]) - 1)
        lines = [(statement, max(last, 1)) for statement in dict.fromkeys(statements)]
        return [Replacement(last + 1, last, lines)] if lines else []

    def with_edits(self, edits: Iterable[Replacement]) -> Lines:
        lines = [(text, number) for number, text in enumerate(self.lines, 1)]
        for edit in sorted(edits, key=lambda edit: (edit.first, edit.last))[::-1]:
            lines[edit.first - 1 : edit.last] = edit.lines
        return lines

    def diff(self, lines: Lines) -> str:
        """The diff from the file to `lines`. A line ends as the one that it stands for does."""
        usual = "\r\n" if self._raw[0].endswith("\r\n") else "\n"
        endings = [line[len(line.rstrip("\r\n")) :] for line in self._raw]
        new = [text + (endings[origin - 1] or usual) for text, origin in lines]
        new[0] = self._bom + new[0]
        new[-1] = new[-1] if endings[-1] else new[-1].rstrip("\r\n")
        # `patch` reads a name up to a tab, if there is one, and otherwise up to a space.
        name = self.name + "\t" * (" " in self.name)
        parts = difflib.unified_diff(self._raw, new, f"a/{name}", f"b/{name}")
        unended = "\n\\ No newline at end of file\n"
        return "".join(part if part.endswith("\n") else part + unended for part in parts)


def _split(text: str) -> Sequence[str]:
    """The lines with their endings. `str.splitlines` would also split at a form feed."""
    *ended, last = text.split("\n")
    return [f"{line}\n" for line in ended] + [last] * bool(last)


def codes_in(source: str, filename: str) -> Iterator[CodeType]:
    """The code of each function in a module's source. None of it is run."""
    pending = [compile(source, filename, "exec", dont_inherit=True)]
    for code in pending:
        yield code
        pending += [each for each in code.co_consts if isinstance(each, CodeType)]
