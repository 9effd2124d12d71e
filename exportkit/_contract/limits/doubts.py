"""The sizes at which the shapes that torch has recorded may be wrong.

While it traces, torch assumes that a dynamic size is at least 2. So it records 2 rows for `x[:2]`,
and does not drop an axis in `x.squeeze()`. A proof that reads such a shape, or one that follows
from it, holds only at the sizes where that is right.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping

from exportkit._contract.limits.flow import Term, is_from_data, sweep, terms_in
from exportkit._contract.limits.lookups import number_of
from exportkit._symbolic.expressions import UNDEFINED, Expr, apply, evaluate, symbols
from exportkit._symbolic.inequalities import Prover
from exportkit._symbolic.intervals import ASSUMED_MIN


class Doubts:
    """Gives the conditions under which the shapes of a term and all before it are as recorded.

    Args:
        example: A size for each dim at which all shapes are as recorded.
    """

    def __init__(self, prover: Prover, example: Mapping[str, int]) -> None:
        self._prover, self._example = prover, example
        self._small = {dim for dim, (low, _) in prover.ranges.items() if low < ASSUMED_MIN}
        self._known: dict[Term, frozenset[Expr]] = {}

    def __call__(self, start: object) -> frozenset[Expr]:
        if not isinstance(start, Term) or not self._small:
            return frozenset()
        found: frozenset[Expr] = sweep(start, self._known, _operands, self._compute)
        return found

    def of_all(self, terms: Iterable[Term]) -> list[Expr]:
        """The conditions under which all these terms have the recorded shapes."""
        doubted = (term for term in terms if term.op in ("slice", "squeeze") and self._small)
        return sorted({test for term in doubted for test in self._own(term)}, key=str)

    def _compute(self, term: Term) -> frozenset[Expr]:
        return self._own(term).union(*map(self._known.__getitem__, _operands(term)))

    def _own(self, term: Term) -> frozenset[Expr]:
        own = self._sliced(term) if term.op == "slice" else self._squeezed(term)
        return frozenset(test for test in own if not self._prover.proves(test))

    def _squeezed(self, term: Term) -> Iterator[Expr]:
        if term.op == "squeeze" and (shape := term.arguments["self"].shape):
            axes = term.arguments.get("dim", range(len(shape)))
            sizes = (shape[axis] for axis in ([axes] if isinstance(axes, int) else axes))
            dynamic = (size for size in sizes if not self._small.isdisjoint(symbols(size)))
            yield from (apply("!=", size, 1) for size in dynamic if not is_from_data(size))

    def _sliced(self, term: Term) -> Iterator[Expr]:
        arguments, axis = term.arguments, term.arguments.get("dim", 0)
        ends = [arguments.get(name) for name in ("start", "end", "step")]
        sizes = [arguments["self"].shape[axis], term.shape[axis]]
        sizes += [None if end is None else number_of(end) for end in ends]
        dims = {name for size in sizes for name in symbols(size)}
        for dim in dims & self._small if dims <= self._example.keys() else ():
            for value in reversed(range(ASSUMED_MIN)):
                if not _is_as_recorded(sizes, {**self._example, dim: value}):
                    yield apply(">=", dim, value + 1)
                    break


def _is_as_recorded(sizes: list[Expr | None], dims: Mapping[str, int]) -> bool:
    try:
        size, recorded, *ends = (None if each is None else evaluate(each, dims) for each in sizes)
        return len(range(size or 0)[slice(*ends)]) == recorded
    except UNDEFINED:
        return False


def _operands(term: Term) -> Iterator[Term]:
    return terms_in(term.arguments.values())
