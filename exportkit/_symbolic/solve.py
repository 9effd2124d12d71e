"""Finding a dim from a size that is derived from it, such as `d` from `3*d + 1`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from exportkit._symbolic.expressions import Expr, Op, apply, evaluate, symbols

SIZE = "<size>"
"""The symbol that stands for the observed size in a solution."""

_MAX_DEGREE = 8


@dataclass(frozen=True)
class Polynomial:
    """A size that grows with a dim, such as `n*n`: its coefficients, highest power first."""

    coefficients: tuple[int, ...]

    def __call__(self, size: int) -> int:
        """The least value of the dim that gives at least this size."""
        low, high = 0, abs(size) + abs(self.coefficients[-1])
        while low < high:
            middle = (low + high) // 2
            value = sum(c * middle**power for power, c in enumerate(reversed(self.coefficients)))
            low, high = (middle + 1, high) if value < size else (low, middle)
        return low


Solution = Expr | Polynomial
"""How to get a dim from a size. It is only a candidate: put it back to see if the size is met."""


@lru_cache(maxsize=1024)
def solve(size: Expr, dim: str) -> Solution | None:
    """Solve `size == SIZE` for `dim`, given the other dims. None if a size may not fix it."""
    if size == dim:
        return SIZE
    if not 0 < _degree(size, dim) <= _MAX_DEGREE:
        return None
    import sympy  # Slow to import, and only derived sizes need it.

    others: dict[Expr, Any] = {}
    unknown = sympy.Dummy()

    def to_sympy(expr: Expr) -> Any:
        if isinstance(expr, Op) and dim in symbols(expr):
            return (sympy.Add if expr.name == "+" else sympy.Mul)(*map(to_sympy, expr.args))
        if expr == dim or isinstance(expr, int):
            return unknown if expr == dim else sympy.Integer(expr)
        return others.setdefault(expr, sympy.Dummy())

    def from_sympy(expr: Any) -> Expr:
        if expr.is_Integer:
            return int(expr)
        if expr.is_Symbol:
            return next(original for original, stand_in in others.items() if stand_in == expr)
        name = "+" if expr.is_Add else "*" if expr.is_Mul else "pow"
        return apply(name, *map(from_sympy, expr.args))

    coefficients = sympy.Poly(to_sympy(size), unknown).all_coeffs()
    if len(coefficients) == 2:
        slope, offset = map(from_sympy, coefficients)
        return apply("//", apply("+", SIZE, apply("*", -1, offset)), slope)
    whole = all(coefficient.is_Integer for coefficient in coefficients)
    if whole and len(coefficients) > 2 and min(coefficients[:-1]) >= 0:
        return Polynomial(tuple(map(int, coefficients)))
    return None


def candidate(solution: Solution, size: int, dims: dict[str, int]) -> int:
    """The value of the dim that a solution gives for an observed size."""
    if isinstance(solution, Polynomial):
        return solution(size)
    value: int = evaluate(solution, {**dims, SIZE: size})
    return value


def _degree(expr: Expr, dim: str) -> float:
    """The degree in `dim`; infinite if it is no polynomial, or one too costly to expand."""
    if dim not in symbols(expr):
        return 0
    if not isinstance(expr, Op):
        return 1
    combine: dict[str, Callable[[list[float]], float]] = {"+": max, "*": sum}
    if expr.name not in combine or len(expr.args) > _MAX_DEGREE:
        return float("inf")
    return combine[expr.name]([_degree(arg, dim) for arg in expr.args])
