"""Choosing the sizes to try, within a budget of time and memory.

A line is a set of dims that move together while the others stay near the example. Each line is
climbed in long strides and then in short ones, and bisected wherever a size that agreed has a
neighbour that failed.
"""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from exportkit._contract.plan import Plan
from exportkit._errors import (
    UnsupportedError,
    UnsupportedTypeError,
)
from exportkit._symbolic.search import Sizes
from exportkit._verify.runs import RunFailure

# A size one past a power of two is the first to fail for most tables.
_LONG_STRIDES = [3, 4, *(2**k + 1 for k in range(3, 62, 2))]
_SHORT_STRIDES = sorted({5, 7, 8, *(n for k in range(2, 62) for n in (2**k + 1, 3 * 2**k // 2))})
_MOST_PAIRS = 28
# How far a dim with no limit follows the others when all grow together.
_COMPANY = 9
# A step up may take this share of the time left, so that what it finds can be bisected.
_CLIMBING_SHARE = 1 / 4


@dataclass(frozen=True)
class Budget:
    max_seconds: float
    max_bytes: float
    max_size: int

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            kind, noun = (int, "an int") if name == "max_size" else (int | float, "a number")
            if not (isinstance(value, kind) and value >= 0):
                error = UnsupportedError if isinstance(value, kind) else UnsupportedTypeError
                raise error(f"{name} must be {noun} of 0 or more, got {value!r}")


@dataclass(frozen=True)
class SizeTrial:
    sizes: Sizes
    failure: RunFailure | None
    seconds: float
    bytes: int


@dataclass(eq=False)
class _Line:
    tops: dict[str, int]
    """The dims that move, and the size at which each stops."""
    trials: dict[int, SizeTrial] = field(default_factory=dict)
    others: Sizes = field(default_factory=dict)
    """Where the other dims stay, if not at the example."""
    rungs: list[int] = field(default_factory=list)
    seconds: float = 0
    refused: dict[int, str] = field(default_factory=dict)
    """The positions that a budget did not allow, each with that budget."""

    def cut_by(self) -> str | None:
        """The budget that left a position untried, unless all failed from below it onwards."""
        for position, budget in sorted(self.refused.items()):
            below = max((each for each in self.trials if each < position), default=None)
            past_a_limit = below is not None and all(
                trial.failure for each, trial in self.trials.items() if each >= below
            )
            if position not in self.trials and not past_a_limit:
                return budget
        return None

    def gaps(self) -> Iterator[tuple[int, int]]:
        """Neighbours of which one agreed and one failed, with room between them."""
        for low, high in itertools.pairwise(sorted(self.trials)):
            if high - low > 1 and bool(self.trials[low].failure) != bool(self.trials[high].failure):
                yield low, high


class _OverBudget(Exception):
    """Its argument is the name of the budget."""


class Exploration:
    """One search for mismatches.

    Attributes:
        trials: Every run so far, in order.
        cut_short: The budget that kept the search from sizes along a dim, alone or with others.
        at_max_size: The dims that agreed up to `max_size`, and can be larger still.
    """

    def __init__(
        self,
        plan: Plan,
        budget: Budget,
        failure_at: Callable[[Sizes], RunFailure | None],
        bytes_at: Callable[[Sizes], int],
    ) -> None:
        self.trials: dict[tuple[int, ...], SizeTrial] = {}
        self.cut_short: dict[str, str] = {}
        self.at_max_size: tuple[str, ...] = ()
        self._ranges = plan.ranges
        self._search = plan.search
        self._budget = budget
        self._deadline = time.monotonic() + budget.max_seconds
        self._failure_at = failure_at
        self._bytes_at = bytes_at

    def run(self, example: Sizes) -> None:
        """The example's sizes, which must be valid, are tried whatever they cost."""
        self._example = self._measure(example, self._bytes_at(example))
        alone = {dim: self._line_of([dim]) for dim in example}
        # Dims that are equal in the example, such as two batch sizes, are often meant to be.
        equal = [[dim for dim in example if example[dim] == n] for n in set(example.values())]
        lines = [*alone.values(), *(self._line_of(dims) for dims in equal if len(dims) > 1)]
        lines_of_one: list[_Line] = []
        joint: list[_Line] = []
        for position, line in itertools.product((1, 2, 0), lines):
            self._step(line, position, share=1)
        for moved in self._combinations(alone):
            # A combination is a line with one position, at which all its dims have stopped.
            lines_of_one.append(_Line(moved))
            self._step(lines_of_one[-1], max(moved.values()), _CLIMBING_SHARE)
        if not all(trial.failure for trial in self.trials.values()):
            bounded = [line for dim, line in alone.items() if self._ranges[dim][1] < math.inf]
            self._climb(bounded, _LONG_STRIDES, share=1 / 2)
            self._climb(lines, _LONG_STRIDES)
            if len(example) > 1:
                joint = self._joint_lines(lines)
                self._climb(joint, _LONG_STRIDES)
            self._climb(lines, _SHORT_STRIDES)
        cuts = [(line, line.cut_by()) for line in (*lines_of_one, *joint, *lines)]
        budgets = {dim: budget for line, budget in cuts if budget for dim in line.tops}
        self.cut_short = {dim: budgets[dim] for dim in example if dim in budgets}
        self.at_max_size = tuple(dim for dim in example if self._goes_on(dim, alone[dim]))

    def repeat(self) -> None:
        """Run every size again, whatever it costs."""
        for trial in list(self.trials.values()):
            self._measure(trial.sizes, trial.bytes)

    def _goes_on(self, dim: str, line: _Line) -> bool:
        """Whether the last position agreed, and the contract accepts larger sizes."""
        last = line.trials.get(line.tops[dim])
        if last is None or last.failure or self._ranges[dim][1] < math.inf:
            return False
        further = self._nearest({dim: 2 * last.sizes[dim] + 1})
        return further is not None and further[dim] > last.sizes[dim]

    def _nearest(self, moved: Sizes) -> Sizes | None:
        return self._search.nearest({**moved, **self._example.sizes, **moved})

    def _top(self, dim: str) -> int:
        high = self._ranges[dim][1]
        return (
            int(high) if high < math.inf else max(self._budget.max_size, self._example.sizes[dim])
        )

    def _line_of(self, dims: list[str]) -> _Line:
        tops = {dim: self._top(dim) for dim in dims}
        return _Line(tops, {self._example.sizes[dims[0]]: self._example})

    def _combinations(self, alone: dict[str, _Line]) -> Iterator[Sizes]:
        """All dims small, the example scaled, and two dims at a 0 or 1 that agreed for each."""
        example = self._example.sizes
        if len(example) < 2:
            return
        yield from (dict.fromkeys(example, size) for size in (1, 2, 0))
        for factor in (2, 3):
            yield {dim: min(factor * size, self._top(dim)) for dim, size in example.items()}
        fine = {
            dim: [n for n in (1, 0) if n in line.trials and not line.trials[n].failure]
            for dim, line in alone.items()
        }
        for pair in itertools.islice(itertools.combinations(fine, 2), _MOST_PAIRS):
            for sizes in itertools.product(*(fine[dim] for dim in pair)):
                yield dict(zip(pair, sizes, strict=True))

    def _joint_lines(self, lines: list[_Line]) -> list[_Line]:
        """Dims may share a limit: all grow together, and each with a limit grows beside 1s."""
        agreed = [trial.sizes for trial in self.trials.values() if not trial.failure]
        together, least, limited = {}, {}, []
        for dim, usual in self._example.sizes.items():
            sizes = [each[dim] for each in agreed]
            least[dim], together[dim] = max(min(sizes), 1), max(sizes)
            if all(line.trials[max(line.trials)].failure for line in lines if dim in line.tops):
                limited.append(dim)
            elif together[dim] < self._ranges[dim][1]:
                together[dim] = min(together[dim], max(usual, _COMPANY))
        return [_Line(together), *(_Line({dim: self._top(dim)}, others=least) for dim in limited)]

    def _climb(self, lines: list[_Line], ladder: list[int], share: float = _CLIMBING_SHARE) -> None:
        """The line that has used the least time goes next, so that each gets its share."""
        for line in lines:
            low, top = min(self._ranges[dim][0] for dim in line.tops), max(line.tops.values())
            negative = [-1, -2, int(low) if low > -math.inf else -9] if low < 0 else []
            line.rungs = [*negative, *(rung for rung in ladder if rung < top), top]
        waiting = list(lines)
        while waiting:
            line = min(waiting, key=lambda line: line.seconds)
            if not self._advance(line, share):
                waiting.remove(line)

    def _advance(self, line: _Line, share: float) -> bool:
        if gap := next(line.gaps(), None):
            return self._step(line, _between(*gap), share=1)
        return bool(line.rungs) and self._step(line, line.rungs.pop(0), share)

    def _step(self, line: _Line, position: int, share: float) -> bool:
        """Try a position on a line, and say whether the line can go on."""
        below = max((each for each in line.trials if each < position), default=None)
        like = self._example if below is None else line.trials[below]
        moved = {dim: min(position, top) for dim, top in line.tops.items()}
        moved |= {dim: size for dim, size in line.others.items() if dim not in moved}
        started = time.monotonic()
        try:
            trial = self._trial(moved, like, share)
        except _OverBudget as over:
            line.refused[position] = str(over)
            return False
        line.seconds += time.monotonic() - started
        if trial is not None:
            line.trials[position] = trial
        return trial is not None

    def _trial(self, moved: Sizes, like: SizeTrial, share: float) -> SizeTrial | None:
        """Run at the valid sizes nearest to these. `like` is a run that foretells the time."""
        sizes = self._nearest(moved)
        if sizes is None:
            return None
        if known := self.trials.get(tuple(sizes.values())):
            return known
        needed = self._bytes_at(sizes)
        if needed > max(self._budget.max_bytes, self._example.bytes):
            raise _OverBudget("max_bytes")
        # Time grows with memory: in step for most ops, and to the power 1.5 for a square product.
        expected = like.seconds * max(needed / max(like.bytes, 1), 1) ** 1.2
        if expected > share * (self._deadline - time.monotonic()):
            raise _OverBudget("max_seconds")
        try:
            return self._measure(sizes, needed)
        except MemoryError:
            raise _OverBudget("max_bytes") from None

    def _measure(self, sizes: Sizes, needed: int) -> SizeTrial:
        started = time.monotonic()
        failure = self._failure_at(sizes)
        trial = SizeTrial(sizes, failure, time.monotonic() - started, needed)
        self.trials[tuple(sizes.values())] = trial
        return trial


def _between(low: int, high: int) -> int:
    """Where to bisect. Most limits are a power of two, and are then found in a few runs."""
    power = 1 << (high - 1).bit_length() >> 1
    if low < power < high:
        return power
    return low + 1 if low.bit_count() == 1 else (low + high) // 2
