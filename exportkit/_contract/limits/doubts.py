"""The sizes at which the shapes that torch has recorded may be wrong.

While it traces, torch assumes that a dynamic size is at least 2. So it records 2 rows for `x[:2]`,
and does not drop an axis in `x.squeeze()`. A proof that reads such a shape, or one that follows
from it, holds only at the sizes where that is right.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import reduce

from exportkit._contract.limits.flow import Term, is_from_data, sweep
from exportkit._contract.limits.lookups import number_of
from exportkit._symbolic.expressions import UNDEFINED, Expr, Op, apply, evaluate, symbols
from exportkit._symbolic.inequalities import Prover
from exportkit._symbolic.intervals import ASSUMED_MIN

_CHOICES = ("minimum", "maximum")
_CLAMPS = ("slice", "diagonal", "tensor_split", "hsplit", "vsplit", "dsplit", *_CHOICES)


class Doubts:
    """Gives the conditions under which the shapes of a term and all before it are as recorded.

    Args:
        example: A size for each dim at which all shapes are as recorded.

    Attributes:
        small: The dims that may be less than 2.
    """

    def __init__(self, prover: Prover, example: Mapping[str, int]) -> None:
        self._prover, self._example = prover, example
        self.small = {dim for dim, (low, _) in prover.ranges.items() if low < ASSUMED_MIN}
        self._known: dict[Term, frozenset[Expr]] = {}

    def __call__(self, start: object) -> frozenset[Expr]:
        if not isinstance(start, Term) or not self.small:
            return frozenset()
        found: frozenset[Expr] = sweep(start, self._known, Term.operands, self._compute)
        return found

    def of_all(self, terms: Iterable[Term]) -> list[Expr]:
        """The conditions under which all these terms have the recorded shapes."""
        doubted = (term for term in terms if term.op in (*_CLAMPS, "squeeze") and self.small)
        return sorted({test for term in doubted for test in self._own(term)}, key=str)

    def _compute(self, term: Term) -> frozenset[Expr]:
        return self._own(term).union(*map(self._known.__getitem__, term.operands()))

    def _own(self, term: Term) -> frozenset[Expr]:
        own = self._clamped(term) if term.op in _CLAMPS else self._squeezed(term)
        return frozenset(test for test in own if not self._prover.proves(test))

    def _squeezed(self, term: Term) -> Iterator[Expr]:
        if term.op == "squeeze" and (shape := term.arguments["self"].shape):
            axes = term.arguments.get("dim", range(len(shape)))
            sizes = (shape[axis] for axis in ([axes] if isinstance(axes, int) else axes))
            dynamic = (size for size in sizes if not self.small.isdisjoint(symbols(size)))
            yield from (apply("!=", size, 1) for size in dynamic if not is_from_data(size))

    def _clamped(self, term: Term) -> Iterator[Expr]:
        """These ops cut a size down to that of an axis, which torch took to be large enough."""
        arguments, shape = term.arguments, getattr(term.arguments["self"], "shape", ())
        is_right: Callable[..., bool]
        if term.op == "slice":
            axis, ends = arguments.get("dim", 0), map(arguments.get, ("start", "end", "step"))
            sizes = [term.shape[axis], shape[axis], *(x and number_of(x) for x in ends)]
            is_right = _is_length_of_slice
        elif term.op == "diagonal":
            axes = arguments.get("dim1", 0), arguments.get("dim2", 1)
            sizes = [
                term.shape[-1],
                *(shape[x] for x in axes),
                number_of(arguments.get("offset", 0)),
            ]
            is_right = _is_length_of_diagonal
        elif term.op in _CHOICES:
            sizes, is_right = [term.number, term.number], operator.eq
        else:
            sizes, is_right = list(term.shape), _are_sizes
        sizes[:1] = [size and self._as_compiled(size) for size in sizes[:1]]
        dims = {name for size in sizes for name in symbols(size)}
        for dim in dims & self.small if dims <= self._example.keys() else ():
            for value in reversed(range(ASSUMED_MIN)):
                if not _holds(is_right, sizes, {**self._example, dim: value}):
                    yield apply(">=", dim, value + 1)
                    break

    def _as_compiled(self, size: Expr) -> Expr:
        """torch may record `min(2, n)`, but a compiler that also assumes `n >= 2` makes that 2."""
        if not isinstance(size, Op):
            return size
        operands = map(self._as_compiled, size.args)
        if size.name not in ("min", "max"):
            return apply(size.name, *operands)
        large = self._prover.given(apply(">=", dim, ASSUMED_MIN) for dim in self.small)
        return reduce(large.least if size.name == "min" else large.greatest, operands)


def _holds(test: Callable[..., bool], sizes: list[Expr | None], dims: Mapping[str, int]) -> bool:
    try:
        return test(*(None if each is None else evaluate(each, dims) for each in sizes))
    except UNDEFINED:
        return False


def _is_length_of_slice(recorded: int, size: int, *ends: int | None) -> bool:
    return len(range(size)[slice(*ends)]) == recorded


def _is_length_of_diagonal(recorded: int, rows: int, columns: int, offset: int) -> bool:
    return max(min(rows + min(offset, 0), columns - max(offset, 0)), 0) == recorded


def _are_sizes(*recorded: int) -> bool:
    return min(recorded, default=0) >= 0
