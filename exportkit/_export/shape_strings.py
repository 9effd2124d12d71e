"""Reading a shape such as `"batch _ past+seq ..."`. Nothing in it is executed."""

from __future__ import annotations

import ast
import keyword
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache

from exportkit._errors import UnsupportedError
from exportkit._symbolic.expressions import Expr, Op
from exportkit._symbolic.parse import parse
from exportkit._text import clipped, counted

MAX_LENGTH = 1000

_FIXED, _SEVERAL = "_", "..."


@dataclass(frozen=True, eq=False)
class SizeFormula:
    """The size of one axis or int in terms of named dims, as a leaf of `dynamic_shapes`."""

    expr: Expr


def read_shape(text: str, rank: int) -> list[SizeFormula | None]:
    """The size of each axis, or None for one that is fixed. Raises `ValueError` with the cause."""
    words = list(_words(text))
    if words.count(_SEVERAL) > 1:
        raise ValueError("it has ... twice; keep one")
    if _SEVERAL in words and len(words) <= rank + 1:
        at = words.index(_SEVERAL)
        words[at : at + 1] = [_FIXED] * (rank + 1 - len(words))
    if len(words) != rank:
        count = len(words) - (_SEVERAL in words)
        cause = f"axis {count} is left out" if count < rank else f"there is no axis {rank}"
        raise ValueError(
            f"it has {counted(count, 'axis', 'axes')} and the example has {rank}, so {cause}; "
            "write _ for a fixed axis, and ... for several"
        )
    return [_size_at(axis, word) for axis, word in enumerate(words)]


def _size_at(axis: int, word: str) -> SizeFormula | None:
    try:
        return read_size(word)
    except ValueError as error:
        raise ValueError(f"at axis {axis}, {error}") from None


def read_size(text: str) -> SizeFormula | None:
    """The size of one axis, or None if it is fixed. Raises `ValueError` with the cause."""
    if text.strip() == _FIXED:
        return None
    if keyword.iskeyword(text):
        raise ValueError(f"{text!r} is a Python keyword; give the dim another name")
    try:
        expr = parse(text, _dim_name) if len(text) <= MAX_LENGTH else None
    except UnsupportedError:
        expr = None
    if expr is None or not _is_size(expr):
        raise ValueError(
            f"{clipped(text)!r} is no size; write a name, a number, _, or a formula with +, -, * "
            "and //, such as 2*d or past+seq"
        )
    return SizeFormula(expr)


@lru_cache(maxsize=256)
def _words(text: str) -> tuple[str, ...]:
    """Axes are separated by spaces or by commas, and the whole may be in brackets."""
    if len(text) > MAX_LENGTH:
        raise ValueError(f"it is longer than {MAX_LENGTH:,} characters, which is the limit")
    text = text.replace("\N{HORIZONTAL ELLIPSIS}", _SEVERAL).strip()
    if inside := re.fullmatch(r"\[(.*)\]|\(([^()]*)\)", text, re.DOTALL):
        text = inside[1] or inside[2] or ""
    if several := re.search(r"(?:^|[\s,])(\*[^\s,*]+)", text):
        # jaxtyping reads "a *b" as two parts, and arithmetic reads it as a product.
        raise ValueError(f"{several[1]} would name several axes; name each of them, or write ...")
    text = re.sub(r"\s*([-+*/])\s*", r"\1", " ".join(text.split()))
    return tuple(text.replace("( ", "(").replace(" )", ")").replace(",", " ").split())


def _dim_name(syntax: ast.expr) -> Expr | None:
    return syntax.id if isinstance(syntax, ast.Name) and syntax.id != _FIXED else None


def _is_size(expr: Expr) -> bool:
    if isinstance(expr, Op):
        return expr.name in ("+", "*", "//") and all(map(_is_size, expr.args))
    return type(expr) in (str, int)


def names_in(specs: Iterable[object]) -> set[str]:
    """The words in those specs that are strings. Every dim that they name is among them."""
    return {word for spec in specs if isinstance(spec, str) for word in re.findall(r"\w+", spec)}
