"""Expressions in C, with the values that they have in Python.

An operation that overflows or has no value sets the variable `undefined`, and the call is refused.
"""

from __future__ import annotations

from functools import reduce

from exportkit._errors import UnsupportedError
from exportkit._symbolic.expressions import FUNCTIONS, Expr, Op, render

_CHECKED = {"+": "add", "*": "mul", "//": "div", "%": "mod", "pow": "pow"}
_TESTS = ("==", "!=", "<", "<=", ">", ">=")
_ROUNDS = {"floor": "floor", "ceil": "ceil", "trunc": "trunc", "round": "nearbyint"}


def literal(number: int) -> str:
    """A number beyond 64 bits becomes the nearest one, which orders the same against any size."""
    return "INT64_MIN" if number <= -(2**63) else f"INT64_C({min(number, 2**63 - 1):d})"


class CExpressions:
    """Writes expressions as C.

    Attributes:
        names: The C source of each symbol.
    """

    def __init__(self) -> None:
        self.names: dict[str, str] = {}

    def whole(self, expr: Expr) -> str:
        source, is_float = self._typed(expr)
        return f"ek_whole({source}, &undefined)" if is_float else source

    def test(self, expr: Expr) -> str:
        return f"({self._typed(expr)[0]} != 0)"

    def _typed(self, expr: Expr) -> tuple[str, bool]:
        """The source, and whether it is a `double`. Otherwise it is an `int64_t`."""
        if isinstance(expr, str):
            return self.names[expr], False
        if not isinstance(expr, Op):
            return (repr(expr), True) if isinstance(expr, float) else (literal(expr), False)
        name = expr.name
        if name in ("and", "or", "not"):
            tests = list(map(self.test, expr.args))
            joined = (" && " if name == "and" else " || ").join(tests)
            return f"ek_int({'!' if name == 'not' else ''}{joined})", False
        values = expr.args[1:] if name == "if" else expr.args
        # `literal` would change a number beyond 64 bits, and so the result of arithmetic on it.
        if name not in _TESTS and any(isinstance(x, int) and abs(x) >= 2**63 for x in values):
            raise _cannot_compute(expr)
        typed = list(map(self._typed, values))
        operands = [source for source, _ in typed]
        has_float = any(is_float for _, is_float in typed)
        if name == "if":
            return f"({self.test(expr.args[0])} ? {operands[0]} : {operands[1]})", has_float
        if name in _TESTS:
            return f"ek_int({operands[0]} {name} {operands[1]})", False
        if not has_float and (source := _on_ints(name, operands)) is not None:
            return source, False
        return _on_floats(expr, [f"(double){each}" for each in operands])


def _on_ints(name: str, operands: list[str]) -> str | None:
    if name in _CHECKED:
        return reduce(lambda a, b: f"ek_{_CHECKED[name]}({a}, {b}, &undefined)", operands)
    if name in ("min", "max"):
        return reduce(lambda a, b: f"ek_{name}({a}, {b})", operands)
    if name in ("&", "|", "^"):
        return f"ek_int({f' {name} '.join(operands)})"
    if name == "abs":
        return f"ek_abs({operands[0]}, &undefined)"
    return operands[0] if name in _ROUNDS and len(operands) == 1 else None


def _on_floats(expr: Op, operands: list[str]) -> tuple[str, bool]:
    name = expr.name
    if name in _ROUNDS and len(operands) == 1:
        return f"ek_whole({_ROUNDS[name]}({operands[0]}), &undefined)", False
    if name in ("+", "*", "/", "float"):
        source = f" {name} ".join(operands)
    elif name in ("min", "max"):
        source = reduce(lambda a, b: f"f{name}({a}, {b})", operands)
    elif name in FUNCTIONS and name != "round":
        source = f"{'fabs' if name == 'abs' else name}({', '.join(operands)})"
    else:
        raise _cannot_compute(expr)
    return f"ek_finite({source}, &undefined)", True


def _cannot_compute(expr: Op) -> UnsupportedError:
    return UnsupportedError(f"the header cannot compute {render(expr)}")
