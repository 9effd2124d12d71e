"""Expressions over sizes, as small immutable trees that need neither torch nor sympy.

`apply` keeps them in a normal form, so a condition reads and compares the same whether it came
from a guard string, a live program or a file.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Any, TypeAlias

from exportkit._stored import stored

MAX_BITS = 512
"""No product, power or shift may be longer than this, which bounds the cost of an expression."""


@stored
@dataclass(frozen=True)
class Op:
    """An operator or a function, such as `+` or `min`, applied to its arguments."""

    name: str
    args: tuple[Expr, ...]


Expr: TypeAlias = bool | int | float | str | Op
"""A number, the name of a symbol, or an operation."""


@stored
@dataclass(frozen=True)
class Condition:
    """A test that sizes must pass, with the violation code for sizes that fail it."""

    expr: Expr
    code: str = "guard"
    reason: str = ""
    """For a limit that indexing puts on sizes, what sets it, such as `the rows of wpe.weight`."""


UNDEFINED = (ArithmeticError, ValueError, TypeError)
"""What evaluating raises at sizes where an expression has no value, as in `n % 0`."""


def _power(base: Any, exponent: Any) -> Any:
    if abs(base) > 1 and math.log2(abs(base)) * exponent > MAX_BITS:
        raise OverflowError("the power is too large")
    return base**exponent if isinstance(exponent, int) else math.pow(base, exponent)


def _round(value: Any, digits: int | None = None) -> Any:
    if digits is not None and abs(digits) > MAX_BITS:
        raise OverflowError("too many digits")
    return round(value, digits)


_MATH = ("floor", "ceil", "trunc", "sqrt", "log2", "log", "exp")
_TRIGONOMETRY = ("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh")
FUNCTIONS: dict[str, Callable[..., Any]] = {
    "pow": _power,
    "round": _round,
    "min": min,
    "max": max,
    "abs": abs,
    "float": float,
    **{name: getattr(math, name) for name in (*_MATH, *_TRIGONOMETRY)},
}
"""The operations that are written as calls."""

# Operator -> its precedence in Python, and its meaning.
_OPERATORS: dict[str, tuple[int, Callable[..., Any]]] = {
    "if": (0, lambda test, then, otherwise: then if test else otherwise),
    "or": (1, lambda *values: any(values)),
    "and": (2, lambda *values: all(values)),
    "not": (3, operator.not_),
    "==": (4, operator.eq),
    "!=": (4, operator.ne),
    "<": (4, operator.lt),
    "<=": (4, operator.le),
    ">": (4, operator.gt),
    ">=": (4, operator.ge),
    "|": (5, operator.or_),
    "^": (6, operator.xor),
    "&": (7, operator.and_),
    "+": (8, lambda *values: reduce(operator.add, values, 0)),  # `sum` rounds in another way.
    "*": (9, lambda *values: math.prod(values)),
    "/": (9, operator.truediv),
    "//": (9, operator.floordiv),
    "%": (9, operator.mod),
}
_ATOM = 10
_OPPOSITE = {"==": "!=", "!=": "==", "<": ">=", ">=": "<", ">": "<=", "<=": ">"}
_MIRRORED = {"==": "==", "!=": "!=", "<": ">", ">": "<", "<=": ">=", ">=": "<="}
_WHOLE_IF_ARGUMENTS_ARE = ("+", "*", "//", "%", "min", "max", "abs")

COMPARISONS = tuple(_OPPOSITE)
TESTS = (*COMPARISONS, "and", "or", "not")
"""The operations whose value is true or false."""


def apply(name: str, *args: Expr) -> Expr:
    """The operation in normal form: constants folded, sums and products flat and sorted."""
    if all(map(is_number, args)):
        return _fold(name, args)
    if name in ("+", "*"):
        return _combine(name, args)
    if name in _OPPOSITE:
        return _compare(name, *args)
    match name, args:
        case "min" | "max", _:
            return Op(name, tuple(sorted(args, key=render)))
        case "not", (Op(comparison, sides),) if comparison in _OPPOSITE:
            return apply(_OPPOSITE[comparison], *sides)
        case "pow", (str(base), int(exponent)) if 1 <= exponent <= 4:
            return apply("*", *[base] * exponent)
        case "//" | "%", (left, right) if (quotient := _exact_quotient(left, right)) is not None:
            return quotient if name == "//" else 0
    return Op(name, args)


def is_number(expr: Expr | None) -> bool:
    return isinstance(expr, int | float)


def is_whole(expr: Expr) -> bool:
    """Whether the value is an integer at all sizes."""
    if isinstance(expr, Op):
        return expr.name in ("floor", "ceil", "trunc") or (
            expr.name in _WHOLE_IF_ARGUMENTS_ARE and all(map(is_whole, expr.args))
        )
    return not isinstance(expr, float)


def symbols(expr: Expr | None) -> list[str]:
    """The symbols in an expression, once each, in the order in which they are written."""
    return list(dict.fromkeys(_occurrences(expr)))


def conjuncts(test: Expr) -> list[Expr]:
    """The parts of a test that must all hold."""
    if isinstance(test, Op) and test.name == "and":
        return [part for arg in test.args for part in conjuncts(arg)]
    return [test]


def substitute(expr: Expr, values: Mapping[str, Expr]) -> Expr:
    if isinstance(expr, Op):
        return apply(expr.name, *(substitute(arg, values) for arg in expr.args))
    return values.get(expr, expr) if isinstance(expr, str) else expr


def evaluate(expr: Expr, sizes: Mapping[str, int]) -> Any:
    """The value at these sizes. Raises one of `UNDEFINED` where there is none."""
    match expr:
        case str():
            return sizes[expr]
        # These three skip operands as Python does, so that `n == 0 or m % n == 0` has a value.
        case Op("and", args):
            return all(evaluate(arg, sizes) for arg in args)
        case Op("or", args):
            return any(evaluate(arg, sizes) for arg in args)
        case Op("if", (test, then, otherwise)):
            return evaluate(then if evaluate(test, sizes) else otherwise, sizes)
        case Op(name, args):
            return _meaning(name)(*(evaluate(arg, sizes) for arg in args))
    return expr


def holds(condition: Expr, sizes: Mapping[str, int]) -> bool:
    """Whether a condition is true at these sizes; one that has no value is not."""
    try:
        return bool(evaluate(condition, sizes))
    except UNDEFINED:
        return False


def render(expr: Expr) -> str:
    """Python source for the expression, given `FUNCTIONS` and the symbols as variables."""
    return _render(expr)[0]


def _meaning(name: str) -> Callable[..., Any]:
    return FUNCTIONS[name] if name in FUNCTIONS else _OPERATORS[name][1]


def _fold(name: str, args: tuple[Expr, ...]) -> Expr:
    value: int | float = _meaning(name)(*args)
    if not abs(value) < 2**MAX_BITS:
        raise OverflowError("the number is too large")
    return value


def _operands(name: str, expr: Expr) -> tuple[Expr, ...]:
    return expr.args if isinstance(expr, Op) and expr.name == name else (expr,)


def _combine(name: str, args: tuple[Expr, ...]) -> Expr:
    operands = [operand for arg in args for operand in _operands(name, arg)]
    number = _fold(name, tuple(filter(is_number, operands)))
    rest = [operand for operand in operands if not is_number(operand)]
    rest.sort(key=lambda operand: (_negated(operand) is not None, render(operand)))
    if isinstance(number, float) or number != (0 if name == "+" else 1):
        rest = [*rest, number] if name == "+" else [number, *rest]
    return rest[0] if len(rest) == 1 else Op(name, tuple(rest))


def _compare(name: str, left: Expr, right: Expr) -> Expr:
    if left == right:
        return name in ("==", "<=", ">=")
    if is_number(left):
        return Op(_MIRRORED[name], (right, left))
    return Op(name, (left, right))


def _exact_quotient(dividend: Expr, divisor: Expr) -> Expr | None:
    """`dividend / divisor` where the factors cancel, as they do in the guards of most views."""
    if not (is_whole(dividend) and is_whole(divisor)):
        return None
    factors = list(_operands("*", dividend))
    for factor in _operands("*", divisor):
        first = factors[0] if factors else None
        if isinstance(factor, int) and isinstance(first, int) and factor and first % factor == 0:
            factors[0] = first // factor
        elif factor in factors:
            factors.remove(factor)
        else:
            return None
    return apply("*", *factors)


def _negated(term: Expr) -> Expr | None:
    """`-term`, if the term is written with a minus sign."""
    first, *rest = _operands("*", term)
    if not (isinstance(first, int | float) and first < 0):
        return None
    # The factors are in order already. `apply` would render them again, at each level of nesting.
    factors = rest if rest and first == -1 and isinstance(first, int) else [-first, *rest]
    return factors[0] if len(factors) == 1 else Op("*", tuple(factors))


def _occurrences(expr: Expr | None) -> Iterator[str]:
    if isinstance(expr, str):
        yield expr
    elif isinstance(expr, Op):
        for arg in expr.args:
            yield from _occurrences(arg)


def _render(expr: Expr) -> tuple[str, int]:
    if not isinstance(expr, Op):
        return str(expr), _ATOM
    if expr.name in FUNCTIONS:
        return f"{expr.name}({', '.join(map(render, expr.args))})", _ATOM
    level = _OPERATORS[expr.name][0]

    def operand(arg: Expr, lowest: int = level + 1) -> str:
        text, own_level = _render(arg)
        return text if own_level >= lowest else f"({text})"

    match expr:
        case Op("if", (test, then, otherwise)):
            text = f"{operand(then)} if {operand(test)} else {operand(otherwise)}"
        case Op("not", (test,)):
            text = f"not {operand(test)}"
        case Op("+", (first, *rest)):
            text = operand(first)
            for term in rest:
                negated = _negated(term)
                text += f" + {operand(term)}" if negated is None else f" - {operand(negated)}"
        case Op("*", (int(-1), *factors)):
            text = "-" + "*".join(map(operand, factors))
        case Op("*", factors):
            text = "*".join(map(operand, factors))
        case _:
            text = f" {expr.name} ".join(map(operand, expr.args))
    return text, level
