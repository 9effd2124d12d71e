"""The syntax of the statement that was running, for fixes in the user's own words."""

from __future__ import annotations

import ast
import copy
import dis
import functools
import inspect
import linecache
import re
import tokenize
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import CodeType

_SCOPES = (ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_BOOKKEEPING = ("PRECALL", "EXTENDED_ARG", "COPY", "TO_BOOL", "NOP")


@dataclass(frozen=True)
class Statement:
    """One statement. The head of a compound statement is the part before its body."""

    node: ast.stmt
    following: tuple[ast.stmt, ...]
    """The rest of its block."""
    code: CodeType

    @property
    def is_elif(self) -> bool:
        line = linecache.getline(self.code.co_filename, self.node.lineno)
        return bool(re.match(r"\s*elif\b", line))

    @property
    def last_line_of_head(self) -> int:
        if not hasattr(self.node, "body") or self._body_is_on_head:
            return int(getattr(self.node, "body", [self.node])[-1].end_lineno)
        ends = (node.end_lineno or 0 for node in self.expressions())
        return self._line_of_colon(max(ends, default=self.node.lineno))

    @property
    def _body_is_on_head(self) -> bool:
        first = getattr(self.node, "body", [self.node])[0]
        before = linecache.getline(self.code.co_filename, first.lineno)[: first.col_offset]
        return bool(before.strip())

    def _line_of_colon(self, lineno: int) -> int:
        """The head may end with a lone `):` below its last expression."""
        following = linecache.getline(self.code.co_filename, lineno + 1).strip()
        return self._line_of_colon(lineno + 1) if following.startswith(")") else lineno

    def expressions(self) -> Iterator[ast.expr]:
        """Those of the head, but for the inside of comprehensions and lambdas."""
        pending = [n for n in ast.iter_child_nodes(self.node) if not isinstance(n, ast.stmt)]
        for node in pending:
            if isinstance(node, ast.expr):
                yield node
            if not isinstance(node, (*_SCOPES, ast.stmt)):
                pending.extend(ast.iter_child_nodes(node))

    def names(self) -> list[str]:
        """The variables and attribute chains that the head reads, from left to right."""
        nodes = [n for n in self.expressions() if isinstance(n, ast.Name | ast.Attribute)]
        read = sorted((n for n in nodes if isinstance(n.ctx, ast.Load)), key=span)
        texts = dict.fromkeys(map(ast.unparse, read))
        return [text for text in texts if all(map(str.isidentifier, text.split(".")))]

    def computed_at(self, offset: int) -> ast.expr | None:
        """The expression whose value the instruction at `offset` gives."""
        return self._expression(_instructions_up_to(self.code, offset)[-1])

    def tested_at(self, offset: int) -> ast.expr | None:
        """The expression whose truth the instruction at `offset` takes, if it does that."""
        if not takes_truth(self.code, offset):
            return None
        earlier = _instructions_up_to(self.code, offset)[:-1]
        operand = next(i for i in reversed(earlier) if i.opname not in _BOOKKEEPING)
        return self._expression(operand)

    def shields(self, node: ast.expr) -> list[ast.expr]:
        """The operands before `node` in an `and`, which must hold for it to be computed."""
        for parent in self.expressions():
            if isinstance(parent, ast.BoolOp) and isinstance(parent.op, ast.And):
                for index, operand in enumerate(parent.values):
                    if node in ast.walk(operand):
                        return parent.values[:index]
        return []

    def head_with(self, replacements: Mapping[ast.expr, ast.expr]) -> str:
        """The source of the head, with some of its expressions replaced."""
        text = ast.unparse(replaced(self.node, replacements)).partition("\n")[0]
        if hasattr(self.node, "body") and self._body_is_on_head:
            text += " " + "; ".join(map(ast.unparse, self.node.body))
        return f"el{text}" if self.is_elif else text

    def _expression(self, instruction: dis.Instruction) -> ast.expr | None:
        at = getattr(instruction, "positions", None)  # Python 3.10 keeps no columns.
        wanted = at and (at.lineno, at.col_offset, at.end_lineno, at.end_col_offset)
        return next((node for node in self.expressions() if span(node) == wanted), None)


def takes_truth(code: CodeType, offset: int) -> bool:
    """Whether an instruction is the test of an `if`, `while`, `and`, `or` or `not`."""
    name = _instructions_up_to(code, offset)[-1].opname
    return "JUMP_" in name or name in ("UNARY_NOT", "TO_BOOL")


def _instructions_up_to(code: CodeType, offset: int) -> list[dis.Instruction]:
    return [each for each in _instructions(code) if each.offset <= offset]


@functools.lru_cache(maxsize=64)
def _instructions(code: CodeType) -> tuple[dis.Instruction, ...]:
    return tuple(dis.get_instructions(code))


def line_range(first: int, last: int) -> str:
    return f"line {first}" if first == last else f"lines {first}-{last}"


def span(node: ast.expr) -> tuple[int, int, int | None, int | None]:
    return node.lineno, node.col_offset, node.end_lineno, node.end_col_offset


def replaced(node: ast.AST, replacements: Mapping[ast.expr, ast.expr]) -> ast.AST:
    """A copy of `node` with other expressions in the place of some."""
    return copy.deepcopy(node, {id(old): new for old, new in replacements.items()})


def statement_at(code: CodeType, lineno: int) -> Statement | None:
    """The innermost statement of `code` on a line, or None when there is no source to read."""
    if code.co_name.startswith("<"):  # A lambda or a comprehension holds no statements.
        return None
    lines = linecache.getlines(code.co_filename)[code.co_firstlineno - 1 :]
    try:
        tree = _parse("".join(inspect.getblock(lines)), code.co_firstlineno)
    except (SyntaxError, tokenize.TokenError):
        return None
    found = None
    for block in _blocks(tree):
        for index, node in enumerate(block):
            if node.lineno <= lineno <= (node.end_lineno or 0):
                candidate = Statement(node, tuple(block[index + 1 :]), code)
                # In `if a: b` the head comes first, and is the likelier cause.
                if found is None or node.lineno > found.node.lineno:
                    found = candidate
    return found


@functools.lru_cache(maxsize=64)
def _parse(function: str, first_line: int) -> ast.AST:
    """The tree of a function, with the lines and columns that it has in its file."""
    if not function[:1].isspace():
        return ast.increment_lineno(ast.parse(function), first_line - 1)
    return ast.increment_lineno(ast.parse(f"if True:\n{function}").body[0], first_line - 2)


def _blocks(tree: ast.AST) -> Iterator[list[ast.stmt]]:
    for node in ast.walk(tree):
        for name in ("body", "orelse", "finalbody"):
            if isinstance(block := getattr(node, name, None), list):
                yield block
