"""Taking `break`, `continue` and `return` out of a loop, since an inner function cannot jump."""

from __future__ import annotations

import ast
from dataclasses import dataclass

from exportkit._draft.rewrite import flow
from exportkit._draft.rewrite.editor import Editor, NoRewriteError
from exportkit._draft.rewrite.predicates import TRUE, scalar_predicate
from exportkit._draft.rewrite.snippet import Snippet
from exportkit._draft.rewrite.sorts import Dependence, Sort


@dataclass(frozen=True)
class StraightLoop:
    """A loop whose body runs to its end.

    Attributes:
        done: The variable that the body sets where the loop used to be left, if it ever was.
        after: The statements that finish what leaving the loop did, and those of its `else`.
    """

    body: Snippet
    done: str | None
    after: Snippet


def straightened(editor: Editor, loop: ast.For | ast.While) -> StraightLoop:
    code, origin = editor.code, editor.code.origin(loop)
    body, on_exit = code.part(loop.body), Snippet()
    if flow.returns(body.body):
        body, on_exit = _break_for_return(editor, loop, body)
    if not any(isinstance(each, ast.Break) for each in flow.jumps(body.body)):
        return StraightLoop(_without_jumps(editor, body, ""), None, code.part(loop.orelse))
    done = editor.new_name("done", Sort.BOOL_TENSOR)
    if on_exit:
        origin = on_exit.lines[0].origin
    otherwise = code.part(loop.orelse)
    after = on_exit if is_endless(loop) else _choice(editor, origin, done, on_exit, otherwise)
    return StraightLoop(_without_jumps(editor, body, done), done, after)


def is_endless(loop: ast.For | ast.While) -> bool:
    return isinstance(loop, ast.While) and getattr(loop.test, "value", None) in (True, 1)


def _break_for_return(
    editor: Editor, loop: ast.For | ast.While, body: Snippet
) -> tuple[Snippet, Snippet]:
    """The body with `break` for its one `return`, and the statements that then return."""
    statement, *others = flow.returns(body.body)
    branch = body.parents[statement]
    has_break = any(isinstance(each, ast.Break) for each in flow.jumps(body.body))
    if others or has_break or branch not in body.body or not isinstance(branch, ast.If):
        raise NoRewriteError("its loop has several ways out, or returns from a nested block")
    block, origin = body.siblings(statement), body.origin(statement)
    leave = Snippet.of(origin, "break")
    if flow.read(block).isdisjoint(flow.assigned(flow.head(loop))):
        return body.spliced(block, leave), body.part(block)
    if len(block) > 1 or statement.value is None or isinstance(statement.value, ast.Tuple):
        raise NoRewriteError("what it returns needs the variable of its loop")
    result = editor.new_name("result", editor.sorts.of(statement.value))
    computed = Snippet.of(origin, f"{result} = {body.inline(statement.value)}")
    index = body.body.index(branch)
    body = body.spliced(block, leave)
    parts = body.part(body.body[:index]) + computed + body.part(body.body[index:])
    return parts, Snippet.of(origin, f"return {result}")


def _without_jumps(editor: Editor, block: Snippet, done: str) -> Snippet:
    """The block, with the statements that a jump would skip moved into the other branch."""
    node = next((each for each in block.body if flow.jumps([each])), None)
    if node is None:
        return block
    index, origin = block.body.index(node), block.origin(node)
    before, rest = block.part(block.body[:index]), block.part(block.body[index + 1 :])
    match node:
        case ast.Continue():
            return before
        case ast.Break():
            return before + Snippet.of(origin, f"{done} = {TRUE}")
        case ast.If(test, [*work, last], orelse):
            other = _without_jumps(editor, block.part(orelse) + rest, done)
            is_traced = editor.sorts.dependence(test) is Dependence.DATA
            if isinstance(last, ast.Break) and is_traced and not flow.jumps(work):
                flag = Snippet.of(origin, f"{done} = {scalar_predicate(test, editor.sorts)}")
                return before + flag + _choice(editor, origin, done, block.part(work), other)
            first = _without_jumps(editor, block.part(node.body) + rest, done)
            return before + _choice(editor, origin, block.inline(test), first, other)
    raise NoRewriteError("its loop is left from inside a `with`, `try` or `match`")


def _choice(editor: Editor, origin: int, test: str, first: Snippet, second: Snippet) -> Snippet:
    """An `if` statement that has no empty branch."""
    if not first:
        match ast.parse(test, mode="eval").body:
            case ast.UnaryOp(ast.Not(), opposite):
                pass
            case node:
                opposite = ast.UnaryOp(ast.Not(), node)
        return editor.block(origin, f"if {ast.unparse(opposite)}:", second) if second else second
    otherwise = editor.block(origin, "else:", second) if second else second
    return editor.block(origin, f"if {test}:", first) + otherwise
