"""Reading the head of a `for` loop whose length may vary."""

from __future__ import annotations

import ast
from dataclasses import dataclass, replace

from exportkit._draft.rewrite.editor import Editor
from exportkit._draft.rewrite.sorts import Dependence


@dataclass(frozen=True)
class Rows:
    """The slices of a tensor along its first axis, and the target that takes one in each turn."""

    target: str
    tensor: str
    suffix: str = ""


@dataclass(frozen=True)
class Turns:
    """A loop over `range(start, stop, step)`. In each turn, it may take a slice of some tensors.

    Attributes:
        counter: The user's variable for the number of the turn, if there is one.
        varies: Whether the number of turns may differ between calls.
    """

    stop: str
    start: str = "0"
    step: int = 1
    counter: str | None = None
    rows: tuple[Rows, ...] = ()
    varies: bool = True


def turns_of(editor: Editor, target: ast.expr, iterable: ast.expr) -> Turns | None:
    """How a loop goes, or None unless it is over a range or over tensors."""
    code, sorts = editor.code, editor.sorts
    match target, iterable:
        case ast.Name(name), ast.Call(ast.Name("range"), bounds, []):
            return _range(editor, name, bounds)
        case ast.Name(name), ast.Call(ast.Name("reversed"), [ast.Call(ast.Name("range"), [stop])]):
            turns = _range(editor, name, [stop])
            return turns and replace(turns, start=f"{turns.stop} - 1", stop="-1", step=-1)
        case ast.Tuple([ast.Name(name), item]), ast.Call(ast.Name("enumerate"), [inner], []):
            turns = turns_of(editor, item, inner)
            return replace(turns, counter=name) if turns and not turns.counter else None
        case ast.Tuple(items), ast.Call(ast.Name("zip"), inners):
            return _zipped([turns_of(editor, *pair) for pair in zip(items, inners, strict=False)])
        case _, ast.Call(ast.Attribute(owner, "tolist")):
            rows = Rows(code.inline(target), code.atom(owner), ".item()")
        case _, ast.Call(ast.Attribute(owner, "unbind"), args, named) if sorts.of(owner).is_tensor:
            axes = [code.inline(axis) for axis in (*args, *(each.value for each in named))]
            moved = f".movedim({axes[0]}, 0)" if axes not in ([], ["0"]) else ""
            rows = Rows(code.inline(target), code.atom(owner) + moved)
        case _ if isinstance(iterable, ast.Name | ast.Subscript) or _is_method(iterable):
            if not sorts.of(iterable).is_tensor:
                return None
            rows = Rows(code.inline(target), code.atom(iterable))
        case _:
            return None
    return Turns(f"{rows.tensor}.shape[0]", rows=(rows,))


def _is_method(node: ast.expr) -> bool:
    """Whether this is a call of a method that gives one tensor, if it is called on a tensor."""
    name = getattr(getattr(node, "func", None), "attr", None)
    return name not in (None, "split", "chunk", "unbind", "items", "values")


def _range(editor: Editor, counter: str, bounds: list[ast.expr]) -> Turns | None:
    code, sorts = editor.code, editor.sorts
    match bounds[2:]:
        case []:
            step = 1
        case [ast.Constant(int(step))]:
            pass
        case [ast.UnaryOp(ast.USub(), ast.Constant(int(size)))]:
            step = -size
        case _:
            return None
    texts = [
        f"{code.atom(bound)}.item()" if sorts.of(bound).is_tensor else code.inline(bound)
        for bound in bounds[:2]
    ]
    varies = any(sorts.dependence(bound) is not Dependence.NOTHING for bound in bounds)
    return Turns(texts[-1], texts[0] if len(texts) > 1 else "0", step, counter, varies=varies)


def _zipped(parts: list[Turns | None]) -> Turns | None:
    known = [part for part in parts if part and not part.counter]
    if not known or len(known) < len(parts):
        return None
    stops = ", ".join(part.stop for part in known)
    stop = f"min({stops})" if len(known) > 1 else stops
    return Turns(stop, rows=tuple(rows for part in known for rows in part.rows))
