"""Python source that can be cut, moved and edited, and keeps its comments and its layout."""

from __future__ import annotations

import ast
import io
import tokenize
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import asttokens

_ATOMS = (ast.Name, ast.Attribute, ast.Subscript, ast.Call, ast.List)


@dataclass(frozen=True)
class SourceLine:
    """One line, without its ending.

    Attributes:
        origin: The number of the line in the user's file that it came from or was written for.
        in_string: Whether it continues a string, so that its indentation is part of a value.
    """

    text: str
    origin: int
    in_string: bool = False

    @property
    def indentation(self) -> str:
        return self.text[: len(self.text) - len(self.text.lstrip())]

    @property
    def is_code(self) -> bool:
        return self.in_string or self.text.strip()[:1] not in ("", "#")

    def moved(self, old: str, new: str) -> SourceLine:
        """The line with the indentation `new` in the place of `old`."""
        if self.in_string or not self.text.strip():
            return self
        rest = self.text[len(old) :] if self.text.startswith(old) else self.text.lstrip()
        return replace(self, text=new + rest)


@dataclass(frozen=True)
class Snippet:
    """Statements that start in the first column. Methods take nodes of the snippet's own `tree`."""

    lines: tuple[SourceLine, ...] = ()

    @classmethod
    def of(cls, origin: int, *texts: str) -> Snippet:
        """New code, written for the line `origin`."""
        return cls(tuple(SourceLine(line, origin) for text in texts for line in text.split("\n")))

    @classmethod
    def read(cls, texts: Sequence[str], first: int) -> Snippet:
        """The lines of a file from line number `first` on, which may be indented."""
        inside = {
            number
            for token in _tokens("\n".join(texts))
            for number in range(token.start[0], token.end[0])
        }
        lines = [SourceLine(text, first + i, i in inside) for i, text in enumerate(texts)]
        return cls(tuple(line.moved(lines[0].indentation, "") for line in lines))

    def __add__(self, other: Snippet) -> Snippet:
        return Snippet(self.lines + other.lines)

    def __bool__(self) -> bool:
        return any(line.is_code for line in self.lines)

    def __str__(self) -> str:
        return "\n".join(line.text for line in self.lines)

    @cached_property
    def tree(self) -> ast.Module:
        return ast.parse(f"{self}\n")

    @property
    def body(self) -> list[ast.stmt]:
        return self.tree.body

    @cached_property
    def parents(self) -> dict[ast.AST, ast.AST]:
        return {child: n for n in ast.walk(self.tree) for child in ast.iter_child_nodes(n)}

    @cached_property
    def _positions(self) -> asttokens.ASTText:
        import asttokens

        return asttokens.ASTText(f"{self}\n", self.tree)

    def ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        while node in self.parents:
            node = self.parents[node]
            yield node

    def siblings(self, node: ast.stmt) -> list[ast.stmt]:
        """The block that holds a statement."""
        fields = (value for _, value in ast.iter_fields(self.parents[node]))
        return next(value for value in fields if isinstance(value, list) and node in value)

    def following(self, node: ast.stmt) -> list[ast.stmt]:
        block = self.siblings(node)
        return block[block.index(node) + 1 :]

    def origin(self, node: ast.stmt | ast.expr) -> int:
        return self.lines[node.lineno - 1].origin

    def is_elif(self, node: ast.stmt) -> bool:
        return isinstance(node, ast.If) and self.text(node).startswith("elif")

    def text(self, node: ast.AST) -> str:
        return self._positions.get_text(node, padded=False) or ast.unparse(node)

    def inline(self, node: ast.expr) -> str:
        """The source of an expression, on one line."""
        text = self.text(node)
        return ast.unparse(node) if "\n" in text else text

    def atom(self, node: ast.expr) -> str:
        """The same, in parentheses if it needs them before a dot or beside an operator."""
        return self.inline(node) if isinstance(node, _ATOMS) else f"({self.inline(node)})"

    def indented(self, indentation: str) -> Snippet:
        return Snippet(tuple(line.moved("", indentation) for line in self.lines))

    def part(self, statements: Sequence[ast.stmt]) -> Snippet:
        """Neighbouring statements, with the comments above them. An `elif` becomes an `if`."""
        if not statements:
            return Snippet()
        head = start = first_line(statements[0]) - 1
        while start and not self.lines[start - 1].is_code:
            start -= 1
        while not self.lines[start].text.strip():
            start += 1
        old = self.lines[head].indentation
        lines = [line.moved(old, "") for line in self.lines[start : statements[-1].end_lineno]]
        if self.is_elif(statements[0]):
            lines[head - start] = replace(lines[head - start], text=lines[head - start].text[2:])
        return Snippet(tuple(lines))

    def spliced(self, statements: Sequence[ast.stmt], new: Snippet) -> Snippet:
        """The snippet with `new` in the place of neighbouring statements."""
        start, end = first_line(statements[0]) - 1, statements[-1].end_lineno
        indentation, lines = self.lines[start].indentation, new.lines
        above = self.lines[start - 1]
        if lines and not lines[0].text and (above.text.endswith(":") or not above.is_code):
            lines = lines[1:]
        moved = Snippet(lines).indented(indentation).lines
        return Snippet(self.lines[:start] + moved + self.lines[end:])

    def edited(self, texts: Mapping[Any, str]) -> Snippet:
        """The snippet with other source for some nodes, of which none may hold another."""
        span = self._positions.get_text_range
        return self._replaced((*span(node, padded=False), text) for node, text in texts.items())

    def one_statement_per_line(self, indent: str) -> Snippet:
        """The snippet with `a; b` and `if a: b` spread over lines of their own."""
        statements = (node for node in ast.walk(self.tree) if isinstance(node, ast.stmt))
        for node in sorted(statements, key=lambda node: (node.lineno, node.col_offset)):
            before = self.lines[node.lineno - 1].text.encode()[: node.col_offset].decode()
            if not before.strip():
                continue
            start = self._positions.get_text_range(node, padded=False)[0]
            block = self.siblings(node)
            is_first = node is block[0]
            owner: Any = self.parents[node] if is_first else block[0]
            indentation = self.lines[owner.lineno - 1].indentation + indent * is_first
            gap = len(before) - len(before.rstrip(" \t;"))
            spread = self._replaced([(start - gap, start, f"\n{indentation}")])
            return spread.one_statement_per_line(indent)
        return self

    def with_comments_of(self, old: Snippet) -> Snippet:
        """This edit of `old`, with any comment that it lost above the first line that changed."""
        lost = _comments(old) - _comments(self)
        if not lost:
            return self
        pairs = enumerate(zip(self.lines, old.lines, strict=False))
        start = next((i for i, (a, b) in pairs if a != b and a.text), len(self.lines) - 1)
        while self.lines[start].in_string:
            start -= 1
        line = self.lines[start]
        kept = Snippet.of(line.origin, *lost.elements()).indented(line.indentation)
        return Snippet(self.lines[:start] + kept.lines + self.lines[start:])

    def _replaced(self, edits: Iterable[tuple[int, int, str]]) -> Snippet:
        import asttokens.util

        source, lines = str(self), list(self.lines)
        for start, end, text in sorted(edits, reverse=True):
            first, last = source.count("\n", 0, start), source.count("\n", 0, end)
            source = asttokens.util.replace(source, [(start, end, text)])
            old, new = lines[first : last + 1], source.split("\n")[first:][: text.count("\n") + 1]
            olds = [*old, *[SourceLine("", old[-1].origin)] * len(new)]
            lines[first : last + 1] = [replace(a, text=b) for a, b in zip(olds, new, strict=False)]
        return Snippet(tuple(lines))


def first_line(node: ast.stmt) -> int:
    """The line on which a statement starts, which is that of its first decorator if it has any."""
    return min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))


def tuple_of(texts: Sequence[str]) -> str:
    """The source of a tuple of these expressions."""
    return f"({', '.join(texts)}{',' * (len(texts) == 1)})"


def _tokens(source: str) -> Iterator[tokenize.TokenInfo]:
    return tokenize.generate_tokens(io.StringIO(f"{source}\n").readline)


def _comments(snippet: Snippet) -> Counter[str]:
    return Counter(t.string for t in _tokens(str(snippet)) if t.type == tokenize.COMMENT)
