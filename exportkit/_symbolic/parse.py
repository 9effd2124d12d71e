"""Reading expressions from text, with `ast` and a list of allowed forms. Nothing is executed.

One grammar covers the three spellings that occur: Python, as in guards and contract files;
sympy's `str`, as in the keys of saved ranges; and sympy's `srepr`, as in saved sizes.
"""

from __future__ import annotations

import ast
import itertools
import reprlib
from collections.abc import Callable
from functools import partial

from exportkit._errors import UnsupportedError
from exportkit._symbolic.expressions import FUNCTIONS, UNDEFINED, Expr, Op, apply, is_whole

MAX_LENGTH = 20_000
MAX_DEPTH = 50
MAX_TERMS = 2_000
"""The most names and numbers in one expression. Python cannot compile a much longer sum."""
MAX_FACTORS = 128
MAX_TOTAL_LENGTH = 1_000_000

Resolver = Callable[[ast.expr], Expr | None]
"""Gives the meaning of a piece of syntax that the grammar lacks, or None."""


def _fraction(numerator: Expr, denominator: Expr) -> Expr:
    """A division that is left unfolded, for `_times` to find."""
    if denominator == 0:
        raise _NotAllowed("it divides by zero")
    return Op("/", (numerator, denominator))


def _times(*factors: Expr) -> Expr:
    """A product in which fractions divide last, so that `s/3` is exact where 3 divides `s`."""
    above: list[Expr] = []
    below: list[Expr] = []
    for factor in factors:
        match factor:
            case Op("/", (int(numerator), denominator)) if is_whole(denominator):
                above.append(numerator)
                below.append(denominator)
            case _:
                above.append(factor)
    product = apply("*", *above)
    return apply("/", product, apply("*", *below)) if below else product


def _to_the(base: Expr, exponent: Expr) -> Expr:
    return apply("/", 1, base) if exponent == -1 else apply("pow", base, exponent)


def _piecewise(value: Expr, test: Expr, otherwise: Expr = 0) -> Expr:
    return value if test is True else apply("if", test, value, otherwise)


_Builder = Callable[..., Expr]
_OPERATORS: dict[type[ast.AST], _Builder] = {
    ast.Add: partial(apply, "+"),
    ast.Sub: lambda left, right: apply("+", left, apply("*", -1, right)),
    ast.USub: partial(apply, "*", -1),
    ast.Mult: partial(apply, "*"),
    ast.Div: partial(apply, "/"),
    ast.FloorDiv: partial(apply, "//"),
    ast.Mod: partial(apply, "%"),
    ast.Pow: partial(apply, "pow"),
    ast.LShift: lambda value, bits: apply("*", value, apply("pow", 2, bits)),
    ast.RShift: lambda value, bits: apply("//", value, apply("pow", 2, bits)),
    ast.BitAnd: partial(apply, "&"),
    ast.BitOr: partial(apply, "|"),
    ast.BitXor: partial(apply, "^"),
    ast.Eq: partial(apply, "=="),
    ast.NotEq: partial(apply, "!="),
    ast.Lt: partial(apply, "<"),
    ast.LtE: partial(apply, "<="),
    ast.Gt: partial(apply, ">"),
    ast.GtE: partial(apply, ">="),
    ast.And: partial(apply, "and"),
    ast.Or: partial(apply, "or"),
    ast.Not: partial(apply, "not"),
    ast.Invert: partial(apply, "not"),  # How sympy prints Not.
}

_ONE, _TWO, _THREE, _MANY = (1,), (2,), (3,), range(2, MAX_LENGTH)
# The spellings of a function -> how many arguments it takes, and what it builds.
_SPELLINGS: dict[str, tuple[tuple[int, ...] | range, _Builder]] = {
    **{
        f"{name} math.{name} OpaqueUnaryFn_{name} torch._sym_{name}": (_ONE, partial(apply, name))
        for name in FUNCTIONS.keys() - {"pow", "round", "min", "max"}
    },
    "Integer Identity": (_ONE, lambda value: value),
    "Rational": (_TWO, _fraction),
    "Add": (_MANY, _OPERATORS[ast.Add]),
    "Mul": (_MANY, _times),
    "pow Pow PowByNatural FloatPow": (_TWO, _to_the),
    "IntTrueDiv FloatTrueDiv": (_TWO, _OPERATORS[ast.Div]),
    "FloorDiv CleanDiv": (_TWO, _OPERATORS[ast.FloorDiv]),
    "Mod PythonMod": (_TWO, _OPERATORS[ast.Mod]),
    "ModularIndexing": (_THREE, lambda value, by, of: apply("%", apply("//", value, by), of)),
    "min Min torch.sym_min": (_MANY, partial(apply, "min")),
    "max Max torch.sym_max": (_MANY, partial(apply, "max")),
    "Abs": (_ONE, partial(apply, "abs")),
    "FloorToInt": (_ONE, partial(apply, "floor")),
    "CeilToInt ceiling": (_ONE, partial(apply, "ceil")),
    "TruncToInt": (_ONE, partial(apply, "trunc")),
    "TruncToFloat": (_ONE, lambda value: apply("float", apply("trunc", value))),
    "ToFloat torch.sym_float": (_ONE, partial(apply, "float")),
    "round RoundToInt RoundDecimal": ((1, 2), partial(apply, "round")),
    "BitwiseFn_bitwise_and": (_TWO, _OPERATORS[ast.BitAnd]),
    "BitwiseFn_bitwise_or": (_TWO, _OPERATORS[ast.BitOr]),
    "BitwiseFn_bitwise_xor": (_TWO, _OPERATORS[ast.BitXor]),
    "Eq Equality": (_TWO, _OPERATORS[ast.Eq]),
    "Ne Unequality": (_TWO, _OPERATORS[ast.NotEq]),
    "StrictLessThan": (_TWO, _OPERATORS[ast.Lt]),
    "LessThan": (_TWO, _OPERATORS[ast.LtE]),
    "StrictGreaterThan": (_TWO, _OPERATORS[ast.Gt]),
    "GreaterThan": (_TWO, _OPERATORS[ast.GtE]),
    "And": (_MANY, _OPERATORS[ast.And]),
    "Or": (_MANY, _OPERATORS[ast.Or]),
    "Not torch.sym_not": (_ONE, _OPERATORS[ast.Not]),
    "Where": (_THREE, partial(apply, "if")),
}
_CALLS = {name: form for names, form in _SPELLINGS.items() for name in names.split()}


class _NotAllowed(Exception):
    pass


def parse(text: str, resolve: Resolver | None = None) -> Expr:
    """The expression that `text` spells. Raises `UnsupportedError` if it is not an allowed one.

    A bare name is a symbol, unless `resolve` is given: then that alone gives names a meaning.
    """
    try:
        if len(text) > MAX_LENGTH:
            raise _NotAllowed(f"it is longer than {MAX_LENGTH:,} characters")
        return _read(ast.parse(text.strip(), mode="eval").body, resolve or _symbol)
    except (_NotAllowed, SyntaxError, RecursionError, MemoryError, *UNDEFINED) as cause:
        shown = text if len(text) <= 200 else reprlib.repr(text)
        raise UnsupportedError(f"cannot understand the size condition {shown}: {cause}") from None


class Parser:
    """Parses the expressions of one contract, each text once, and bounds their total length."""

    def __init__(self, resolve: Resolver | None = None) -> None:
        self._resolve = resolve
        self._parsed: dict[str, Expr] = {}
        self._length = 0

    def parse(self, text: str) -> Expr:
        if text not in self._parsed:
            self._parsed[text] = parse(text, self._resolve)
            self._length += len(text)
        if self._length > MAX_TOTAL_LENGTH:
            raise UnsupportedError(
                f"the size conditions are longer than {MAX_TOTAL_LENGTH:,} characters in all, "
                "which is the limit; export with fewer dynamic dims"
            )
        return self._parsed[text]


def _symbol(node: ast.expr) -> Expr | None:
    match node:
        case ast.Name("true" | "false" as truth):
            return truth == "true"
        case ast.Name(name) | ast.Call(ast.Name("Symbol"), [ast.Constant(str(name))]):
            return name if name.isidentifier() else None
    return None


def _read(root: ast.expr, resolve: Resolver) -> Expr:
    # Terms are counted as they are read, since `a < b < c` reads `b` twice.
    terms = itertools.count(1)

    def read(node: ast.expr, depth: int) -> Expr:
        if depth > MAX_DEPTH:
            raise _NotAllowed(f"it is nested more than {MAX_DEPTH} levels deep")
        resolved = resolve(node)
        build, operands = _form(node) if resolved is None else (lambda: resolved, [])
        if not operands and next(terms) > MAX_TERMS:
            raise _NotAllowed(f"it has more than {MAX_TERMS:,} names and numbers")
        expr = build(*(read(operand, depth + 1) for operand in operands))
        if isinstance(expr, Op) and expr.name == "*" and len(expr.args) > MAX_FACTORS:
            raise _NotAllowed(f"it has a product of more than {MAX_FACTORS} factors")
        return expr

    return read(root, 1)


def _form(node: ast.expr) -> tuple[_Builder, list[ast.expr]]:
    match node:
        case ast.Constant(bool(truth)):
            return lambda: truth, []
        case ast.Constant(int(number) | float(number)):
            return partial(apply, "+", number), []
        case ast.Call(ast.Name("Float"), [ast.Constant(str(digits))]):
            return partial(apply, "+", float(digits)), []
        case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)], [operand]
        case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
            return _chain(op, left, right)
        case ast.BoolOp(op, values):
            return _OPERATORS[type(op)], values
        case ast.Compare(left, [op], [right]) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)], [left, right]
        case ast.Compare(left, ops, others) if len(ops) > 1:
            links = zip([left, *others], ops, others, strict=False)
            return _OPERATORS[ast.And], [ast.Compare(a, [op], [b]) for a, op, b in links]
        case ast.IfExp(test, then, otherwise):
            return partial(apply, "if"), [test, then, otherwise]
        case ast.Call(function, args, []):
            return _call(ast.unparse(function), args)
    raise _NotAllowed(f"{ast.unparse(node)[:80]} is not a known form")


def _chain(op: ast.operator, left: ast.expr, right: ast.expr) -> tuple[_Builder, list[ast.expr]]:
    """Reads `a + b + c` as one level, however long it is."""
    operands = [right]
    while isinstance(op, ast.Add | ast.Mult) and isinstance(left, ast.BinOp):
        if type(left.op) is not type(op):
            break
        operands.append(left.right)
        left = left.left
    return _OPERATORS[type(op)], [left, *reversed(operands)]


def _call(name: str, args: list[ast.expr]) -> tuple[_Builder, list[ast.expr]]:
    if name == "Piecewise" and args:  # Each further pair lies one level deeper in the result.
        rest = [ast.Call(ast.Name(name), args[1:], [])] if args[1:] else []
        return _piecewise, [*_pair(args[0]), *rest]
    if name not in _CALLS or len(args) not in _CALLS[name][0]:
        raise _NotAllowed(f"{name[:80]} with {len(args)} arguments is not a known function")
    return _CALLS[name][1], args


def _pair(node: ast.expr) -> list[ast.expr]:
    match node:
        case ast.Tuple([value, test]) | ast.Call(ast.Name("ExprCondPair"), [value, test]):
            return [value, test]
    raise _NotAllowed("Piecewise takes pairs of a value and a condition")
