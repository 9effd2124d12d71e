"""Picking the rewrite for a line of a function."""

from __future__ import annotations

import ast
import enum
from collections.abc import Callable, Iterator, Sequence

from exportkit._draft.rewrite import flow
from exportkit._draft.rewrite.branches import rewrite_assert, rewrite_choice, rewrite_if
from exportkit._draft.rewrite.editor import Editor, NoRewriteError
from exportkit._draft.rewrite.loops import rewrite_exit, rewrite_for, rewrite_while
from exportkit._draft.rewrite.numbers import free_a_number, free_an_index
from exportkit._draft.rewrite.snippet import Snippet
from exportkit._draft.rewrite.sorts import Dependence
from exportkit._draft.rewrite.turns import turns_of

# Rewriting a `return` in a nested branch copies the rest of the function, so steps can multiply.
_MOST_STEPS = 200


class Depth(enum.IntEnum):
    """How much of a line to rewrite."""

    NUMBERS = enum.auto()
    """Only `int()`, `float()` and `len()`."""
    DATA = enum.auto()
    """Also a branch or a loop that follows the values in a tensor."""
    SIZES = enum.auto()
    """Also one that follows sizes."""
    INDICES = enum.auto()
    """Also indexing with a scalar tensor, inside a function that a rewrite added."""


def rewrite_line(editor: Editor, line: int, depth: Depth) -> bool:
    """Rewrite the statements that came from a line of the file, and say whether any changed.

    Raises:
        NoRewriteError: One of them needs a rewrite and has none. The editor is then unusable.
    """
    for steps in range(_MOST_STEPS):
        try:
            if not any(_step(editor, each, depth) for each in _statements(editor.code, line)):
                return steps > 0
        except SyntaxError:
            raise NoRewriteError("its layout does not let its parts be moved") from None
    raise NoRewriteError("its rewrite would be too long")


def rewrite_inner_lines(editor: Editor, rewrite: Callable[[int], object]) -> None:
    """Call `rewrite` for each line that now branches on data inside a function that was added.

    torch traces both branches of a `cond`, so it refuses such a line even if the example skips it.
    """
    done: set[tuple[int, str]] = set()
    while pending := [each for each in _inner_tests(editor) if each not in done]:
        done.add(pending[0])
        rewrite(pending[0][0])


def insert_checks(editor: Editor, line: int, conditions: Sequence[str]) -> bool:
    """Put a `torch._check` for each condition above the statement of a line."""
    code = editor.code
    statement = next((s for s in _statements(code, line) if not hasattr(s, "body")), None)
    if statement is not None:
        checks = Snippet.of(line, *(f"torch._check({each})" for each in conditions))
        start = statement.lineno - 1
        lines = checks.indented(code.lines[start].indentation).lines
        editor.update(Snippet(code.lines[:start] + lines + code.lines[start:]))
    return statement is not None


def _inner_tests(editor: Editor) -> Iterator[tuple[int, str]]:
    code = editor.code
    for node in ast.walk(code.tree):
        if isinstance(node, ast.If | ast.While | ast.IfExp):
            is_inner = any(getattr(n, "name", None) in editor.helpers for n in code.ancestors(node))
            is_added = not editor.added.isdisjoint(flow.read([node.test]))
            if (is_inner or is_added) and editor.sorts.dependence(node.test) is Dependence.DATA:
                yield code.origin(node), ast.unparse(node)


def _statements(code: Snippet, line: int) -> list[ast.stmt]:
    """The statements whose heads hold code from a line, outermost first."""

    def holds(statement: ast.stmt) -> bool:
        parts = (n for part in flow.head(statement) for n in ast.walk(part))
        end = max((getattr(part, "end_lineno", 0) for part in parts), default=0)
        return any(each.origin == line for each in code.lines[statement.lineno - 1 : end])

    statements = (node for node in ast.walk(code.tree) if isinstance(node, ast.stmt))
    return [s for s in statements if not isinstance(s, ast.FunctionDef) and holds(s)]


def _step(editor: Editor, node: ast.stmt, depth: Depth) -> bool:
    if free_a_number(editor, node) or (depth is Depth.INDICES and free_an_index(editor, node)):
        return True
    if depth is Depth.NUMBERS:
        return False
    least = Dependence.DATA if depth is Depth.DATA else Dependence.SIZES
    choices = (n for part in flow.head(node) for n in ast.walk(part) if isinstance(n, ast.IfExp))
    if choice := next((c for c in choices if editor.sorts.dependence(c.test) >= least), None):
        rewrite_choice(editor, choice)
        return True
    match node:
        case ast.Assert():
            return rewrite_assert(editor, node)
        case ast.If(test) if editor.sorts.dependence(test) >= least:
            loop = _loop_left_by(editor, node)
            rewrite_exit(editor, loop) if loop else rewrite_if(editor, node)
        case ast.While(test) if editor.sorts.dependence(test) >= least:
            rewrite_while(editor, node)
        case ast.For(target, iterable) if depth >= Depth.SIZES:
            turns = turns_of(editor, target, iterable)
            if turns is None or not turns.varies:
                return False
            rewrite_for(editor, node, turns)
        case _:
            return False
    return True


def _loop_left_by(editor: Editor, branch: ast.If) -> ast.For | ast.While | None:
    if flow.jumps([branch]) or flow.returns([branch]):
        for node in editor.code.ancestors(branch):
            if isinstance(node, ast.FunctionDef):
                break
            if isinstance(node, flow.LOOPS):
                return node
    return None
