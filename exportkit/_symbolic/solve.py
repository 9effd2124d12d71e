"""Finding a dim from a size that is derived from it, such as `d` from `3*d + 1`."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache

from exportkit._symbolic.expressions import Expr, apply, evaluate, symbols
from exportkit._symbolic.polynomials import Terms, expression_of, terms_of, without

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
    by_power: dict[int, Terms] = {}
    for atoms, factor in terms_of(size).items():
        others = without(atoms, dim)
        if any(dim in symbols(atom) for atom in others):  # It is no polynomial, as in `d // 2`.
            return None
        by_power.setdefault(atoms.count(dim), {})[others] = factor
    if not 0 < (degree := max(by_power, default=0)) <= _MAX_DEGREE:
        return None
    coefficients = [expression_of(by_power.get(power, {})) for power in range(degree, -1, -1)]
    if degree == 1:
        slope, offset = coefficients
        return apply("//", apply("+", SIZE, apply("*", -1, offset)), slope)
    numbers = tuple(each for each in coefficients if isinstance(each, int))
    is_rising = len(numbers) == len(coefficients) and min(numbers[:-1]) >= 0
    return Polynomial(numbers) if is_rising else None


def candidate(solution: Solution, size: int, dims: dict[str, int]) -> int:
    """The value of the dim that a solution gives for an observed size."""
    if isinstance(solution, Polynomial):
        return solution(size)
    value: int = evaluate(solution, {**dims, SIZE: size})
    return value
