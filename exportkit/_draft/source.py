"""Finding the syntax of the code that a frame is running, so that a fix can quote it.

The *head* of a compound statement, such as `if` or `for`, is the part before its body. The head of
any other statement is all of it.
"""

from __future__ import annotations

import ast
import dis
import functools
import inspect
import linecache
import re
import tokenize
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import CodeType, FrameType, TracebackType
from typing import Any

import executing

_SCOPES = (ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
# Python may put these between the instruction that computes a value and the one that tests it.
_BOOKKEEPING = ("PRECALL", "EXTENDED_ARG", "COPY", "TO_BOOL", "NOP")


@dataclass(frozen=True)
class Statement:
    """A statement of the model. Its node is shared with later drafts, so it must not be edited."""

    node: ast.stmt
    source: executing.Source

    @property
    def on_its_line(self) -> tuple[list[ast.stmt], list[ast.stmt]]:
        """The statements that `;` joins to this one: those before it, and those after it."""
        block = _block_of(self.node)
        start = end = index = block.index(self.node)
        while start and block[start - 1].end_lineno == block[start].lineno:
            start -= 1
        while end + 1 < len(block) and block[end].end_lineno == block[end + 1].lineno:
            end += 1
        return block[start:index], block[index + 1 : end + 1]

    @property
    def lines_of_head(self) -> tuple[int, int]:
        """The first and last line of the head, with whatever else is on those lines."""
        before, after = self.on_its_line
        last = after[-1].end_lineno if after else None
        return [*before, self.node][0].lineno, last or self._last_line_of_head

    @property
    def is_elif(self) -> bool:
        return bool(re.match(r"\s*elif\b", self.source.lines[self.node.lineno - 1]))

    @property
    def _last_line_of_head(self) -> int:
        if not hasattr(self.node, "body") or self._body_on_head:
            return int(getattr(self.node, "body", [self.node])[-1].end_lineno)
        last = max((node.end_lineno or 0 for node in self.expressions()), default=self.node.lineno)
        while self.source.lines[last].lstrip().startswith(")"):  # The head may end with `):`.
            last += 1
        return last

    @property
    def _body_on_head(self) -> list[ast.stmt]:
        """The body if it is written on the head's line, as in `if a: b`, and otherwise nothing."""
        body = getattr(self.node, "body", [])
        before = self.source.lines[body[0].lineno - 1][: body[0].col_offset] if body else ""
        return body if before.strip() else []

    def expressions(self) -> Iterator[ast.expr]:
        """The expressions in the head, except those inside a comprehension or a lambda."""
        pending = [n for n in ast.iter_child_nodes(self.node) if not isinstance(n, ast.stmt)]
        for node in pending:
            if isinstance(node, ast.expr):
                yield node
            if not isinstance(node, (*_SCOPES, ast.stmt)):
                pending.extend(ast.iter_child_nodes(node))

    def names(self) -> list[str]:
        """The variables and attribute chains that the head reads, from left to right."""
        nodes = [n for n in self.expressions() if isinstance(n, ast.Name | ast.Attribute)]
        read = sorted((n for n in nodes if isinstance(n.ctx, ast.Load)), key=_span)
        texts = dict.fromkeys(map(ast.unparse, read))
        return [text for text in texts if all(map(str.isidentifier, text.split(".")))]

    def preconditions(self, node: ast.expr) -> list[ast.expr]:
        """The operands before `node` in an `and`. Python computes `node` only if they are true."""
        for parent in self.expressions():
            if isinstance(parent, ast.BoolOp) and isinstance(parent.op, ast.And):
                for index, operand in enumerate(parent.values):
                    if node in ast.walk(operand):
                        return parent.values[:index]
        return []

    def head_with(self, replacements: Mapping[ast.expr, ast.expr]) -> str:
        """The source of the head, with some of its expressions replaced."""
        text = ast.unparse(replaced(self.node, replacements)).partition("\n")[0]
        if body := self._body_on_head:
            text += " " + "; ".join(map(ast.unparse, body))
        return f"el{text}" if self.is_elif else text


@dataclass(frozen=True)
class Instruction:
    """A bytecode instruction of the model, and as much of its syntax as could be found.

    Attributes:
        statement: None in a lambda or a comprehension, and when there is no source to read.
        computed: The expression in the statement's head whose value the instruction computes.
        takes_truth: Whether it is the test of an `if`, `while`, `and`, `or` or `not`.
        tested: If it is such a test, the expression whose truth it takes.
        chain: If that is one link of a comparison such as `0 < x < 5`, the whole comparison.
    """

    code: CodeType
    offset: int
    lineno: int
    statement: Statement | None = None
    computed: ast.expr | None = None
    takes_truth: bool = False
    tested: ast.expr | None = None
    chain: ast.Compare | None = None

    def names(self) -> list[str]:
        """The names that the statement reads. Without source, the line's bytecode gives them."""
        if self.statement:
            return self.statement.names()
        spans = [range(start, end) for start, end, n in self.code.co_lines() if n == self.lineno]
        loads = (i for i in _bytecode(self.code) if i.opname.startswith("LOAD"))
        on_line = (i.argval for i in loads if any(i.offset in span for span in spans))
        return [name for name in on_line if isinstance(name, str)]


def instruction_in(frame: FrameType, lineno: int) -> Instruction:
    """The instruction that a frame is running. The result keeps no reference to the frame."""
    code, offset = frame.f_code, frame.f_lasti
    bytecode = _bytecode(code)
    *earlier, current = (each for each in bytecode if each.offset <= offset)
    if current.opname == "PRECALL":  # Python 3.11 may call a builtin one instruction early.
        current = bytecode[len(earlier) + 1]
    takes_truth = "JUMP_" in current.opname or current.opname in ("UNARY_NOT", "TO_BOOL")
    source = _FunctionSource.executing(frame).source

    def node_of(instruction: dis.Instruction) -> Any:
        # `executing` takes a traceback in place of a frame, and one can point at any instruction.
        return _FunctionSource.executing(
            TracebackType(None, frame, instruction.offset, lineno)
        ).node

    previous = (each for each in reversed(earlier) if each.opname not in _BOOKKEEPING)
    computed, tested = node_of(current), node_of(next(previous)) if takes_truth else None
    # From Python 3.13 on, one instruction makes a comparison and takes its truth.
    if current.opname == "COMPARE_OP" and current.argrepr.startswith("bool("):
        computed, takes_truth, tested = None, True, computed
    # A line may hold several statements. In `if a: b`, the first is the likelier cause.
    on_line: list[Any] = sorted(source.statements_at_line(lineno), key=_span)
    if not on_line:
        return Instruction(code, offset, lineno, takes_truth=takes_truth)
    statements = [Statement(node, source) for node in on_line if node in _block_of(on_line[0])]
    holders = (s for s in statements if not {computed, tested}.isdisjoint(s.expressions()))
    statement = next(holders, statements[0])
    own = list(statement.expressions())
    chain = tested if tested in own and len(getattr(tested, "ops", ())) > 1 else None
    computed, tested = (n if n in own and _stands_alone(n) else None for n in (computed, tested))
    return Instruction(code, offset, lineno, statement, computed, takes_truth, tested, chain)


def _block_of(node: ast.stmt) -> list[ast.stmt]:
    fields = (value for _, value in ast.iter_fields(vars(node)["parent"]))
    return next(value for value in fields if isinstance(value, list) and node in value)


def file_lines(code: CodeType) -> list[str]:
    """The lines of the code's file as they are now, since users edit it between two drafts."""
    linecache.checkcache(code.co_filename)
    return linecache.getlines(code.co_filename)


def function_lines(code: CodeType) -> list[str]:
    """The lines of a function, with its decorators. A lambda or a comprehension has none."""
    lines = [] if code.co_name.startswith("<") else file_lines(code)[code.co_firstlineno - 1 :]
    try:
        return list(inspect.getblock(lines))
    except (SyntaxError, tokenize.TokenError):
        return []


def _stands_alone(node: ast.expr) -> bool:
    """Whether a fix could compute the expression by itself, above its statement."""
    match node:
        case ast.Name(ctx=ast.Store()):  # It is the `n` of `n := x.sum()`.
            return False
        case ast.Compare(ops=[_, _, *_]):  # `0 < x < 5` itself takes the truth of `0 < x`.
            return False
    return True


class _FunctionSource(executing.Source):
    """The source of one function, with the lines and columns that it has in its file.

    `executing` would parse the whole file, which fails for a model in a Markdown page, and would
    keep the tree until the process ends. It keeps these smaller trees and the functions' code
    objects instead, and never a frame.
    """

    @classmethod
    def for_frame(cls, frame: FrameType, use_cache: bool = True) -> executing.Source:
        code = frame.f_code
        block = function_lines(code)
        above = ["\n"] * (code.co_firstlineno - 1)
        if block and block[0][0].isspace():
            # An indented function needs a block around it. Python adds the class's name to
            # private names such as `self.__mask`, so it is the real name where that is known.
            classes = re.findall(r"(\w+)\.(?!<locals>)", getattr(code, "co_qualname", ""))
            above[-1:] = [f"class {classes[-1] if classes else '_'}:\n"]
        return _parsed(code.co_filename, (*above, *block))


_parsed = functools.cache(_FunctionSource)


@functools.lru_cache(maxsize=64)
def _bytecode(code: CodeType) -> tuple[dis.Instruction, ...]:
    return tuple(dis.get_instructions(code))


def _span(node: Any) -> tuple[int, int, int, int]:
    return node.lineno, node.col_offset, node.end_lineno, node.end_col_offset


def line_range(first: int, last: int) -> str:
    return f"line {first}" if first == last else f"lines {first}-{last}"


def replaced(node: Any, replacements: Mapping[ast.expr, ast.expr]) -> Any:
    """A copy of a syntax tree, with some of its expressions replaced."""
    # `copy.deepcopy` would follow the `parent` attributes that `executing` adds.
    if isinstance(node, list):
        return [replaced(item, replacements) for item in node]
    if not isinstance(node, ast.AST) or node in replacements:
        return replacements.get(node, node)
    fields = {name: replaced(value, replacements) for name, value in ast.iter_fields(node)}
    return ast.copy_location(type(node)(**fields), node)
