"""Choosing the sizes to try, within a budget of time and memory.

A line is a set of dims that grow together while the others stay near the example. A position on a
line is the size that those dims are given. To climb a line is to try the positions of a ladder in
turn, first a coarse one and then a fine one. Wherever a position that agreed is next to one that
failed, the gap between them is bisected.
"""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from exportkit._contract.plan import Plan
from exportkit._errors import UnsupportedError, UnsupportedTypeError
from exportkit._progress import Deadline
from exportkit._symbolic.search import Sizes
from exportkit._verify.checks import RunFailure

# Most embedding tables have a power of two as their length, so the next size is the first to fail.
_COARSE_LADDER = [3, 4, *(2**k + 1 for k in range(3, 62, 2))]
_FINE_LADDER = sorted({5, 7, 8, *(n for k in range(2, 62) for n in (2**k + 1, 3 * 2**k // 2))})
_MOST_PAIRS = 28  # Every pair of eight dims.
# When all dims grow together, one whose limit was not found stops here, to keep the runs cheap.
_UNLIMITED_JOINT_SIZE = 9
# One run on a ladder may take this share of the time left. The rest is kept for bisecting.
_CLIMBING_SHARE = 1 / 4


@dataclass(frozen=True)
class Budget:
    """The options of `verify` that limit its search."""

    max_seconds: float | None
    max_bytes: float
    max_size: int

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name == "max_seconds" and value is None:
                continue
            kind, noun = (int, "an int") if name == "max_size" else (int | float, "a number")
            if not (isinstance(value, kind) and value >= 0):
                error = UnsupportedError if isinstance(value, kind) else UnsupportedTypeError
                raise error(f"{name} must be {noun} of 0 or more, got {value!r}")


@dataclass(frozen=True)
class SizeTrial:
    """The verdict at some sizes, with the time that it took and its estimated memory."""

    sizes: Sizes
    failure: RunFailure | None
    seconds: float
    bytes: int


@dataclass(eq=False)
class _Line:
    """The state of the search along one line.

    Attributes:
        tops: The dims that grow, and the size at which each stops.
        trials: The trial at each position that has been tried.
        others: The sizes at which the other dims stay, if not those of the example.
        rungs: The positions of the current ladder that are still to be tried.
        seconds: The time spent on this line.
        refused: The positions that a budget did not allow, each with the name of that budget.
    """

    tops: dict[str, int]
    trials: dict[int, SizeTrial] = field(default_factory=dict)
    others: Sizes = field(default_factory=dict)
    rungs: list[int] = field(default_factory=list)
    seconds: float = 0
    refused: dict[int, str] = field(default_factory=dict)

    def limiting_budget(self) -> str | None:
        """The budget that left a position untried. Positions past a known limit do not count."""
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
    """A run would cost too much. The argument is the name of the budget that forbids it."""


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
        self._deadline = Deadline(budget.max_seconds)
        self._failure_at = failure_at
        self._bytes_at = bytes_at

    def run(self, example: Sizes) -> None:
        """Search, starting at the example's sizes. They must be valid, and are always tried."""
        self._example = self._measure(example, self._bytes_at(example))
        line_of_dim = {dim: self._line_of([dim]) for dim in example}
        # Dims that are equal in the example, such as two batch sizes, often must stay equal.
        equal = [[dim for dim in example if example[dim] == n] for n in set(example.values())]
        lines = [*line_of_dim.values(), *(self._line_of(dims) for dims in equal if len(dims) > 1)]
        combinations: list[_Line] = []
        joint: list[_Line] = []
        for position, line in itertools.product((1, 2, 0), lines):
            self._step(line, position, share=1)
        for moved in self._combinations(line_of_dim):
            # A combination is a line that is tried only at its top.
            combinations.append(_Line(moved))
            self._step(combinations[-1], max(moved.values()), _CLIMBING_SHARE)
        if not all(trial.failure for trial in self.trials.values()):
            bounded = [line for dim, line in line_of_dim.items() if self._ranges[dim][1] < math.inf]
            self._climb(bounded, _COARSE_LADDER, share=1 / 2)
            self._climb(lines, _COARSE_LADDER)
            if len(example) > 1:
                joint = self._joint_lines(lines)
                self._climb(joint, _COARSE_LADDER)
            self._climb(lines, _FINE_LADDER)
        cuts = [(line, line.limiting_budget()) for line in (*combinations, *joint, *lines)]
        budgets = {dim: budget for line, budget in cuts if budget for dim in line.tops}
        self.cut_short = {dim: budgets[dim] for dim in example if dim in budgets}
        self.at_max_size = tuple(
            dim for dim in example if self._stopped_at_max_size(dim, line_of_dim[dim])
        )

    def repeat(self) -> None:
        """Run every size again, whatever it costs."""
        for trial in list(self.trials.values()):
            self._measure(trial.sizes, trial.bytes)

    def _stopped_at_max_size(self, dim: str, line: _Line) -> bool:
        """Whether an unbounded dim agreed at its top, and the contract accepts larger sizes."""
        last = line.trials.get(line.tops[dim])
        if last is None or last.failure or self._ranges[dim][1] < math.inf:
            return False
        further = self._nearest({dim: 2 * last.sizes[dim] + 1})
        return further is not None and further[dim] > last.sizes[dim]

    def _nearest(self, moved: Sizes) -> Sizes | None:
        """The valid sizes nearest to the example with these dims moved. They give way last."""
        return self._search.nearest({**moved, **self._example.sizes, **moved})

    def _top(self, dim: str) -> int:
        high = self._ranges[dim][1]
        return (
            int(high) if high < math.inf else max(self._budget.max_size, self._example.sizes[dim])
        )

    def _line_of(self, dims: list[str]) -> _Line:
        tops = {dim: self._top(dim) for dim in dims}
        return _Line(tops, {self._example.sizes[dims[0]]: self._example})

    def _combinations(self, line_of_dim: dict[str, _Line]) -> Iterator[Sizes]:
        """Sizes that move several dims at once.

        They are: all dims at 1, 2 or 0; the example times 2 or 3; and each pair of dims at a 0 or a
        1 that agreed when only that dim was moved.
        """
        example = self._example.sizes
        if len(example) < 2:
            return
        yield from (dict.fromkeys(example, size) for size in (1, 2, 0))
        for factor in (2, 3):
            yield {dim: min(factor * size, self._top(dim)) for dim, size in example.items()}
        agreed = {
            dim: [n for n in (1, 0) if n in line.trials and not line.trials[n].failure]
            for dim, line in line_of_dim.items()
        }
        for pair in itertools.islice(itertools.combinations(agreed, 2), _MOST_PAIRS):
            for sizes in itertools.product(*(agreed[dim] for dim in pair)):
                yield dict(zip(pair, sizes, strict=True))

    def _joint_lines(self, lines: list[_Line]) -> list[_Line]:
        """Lines that find a limit which several dims share, such as `m + n <= 512`.

        On the first, all dims grow together. On each of the others, a dim whose limit was found
        grows again while the rest are as small as they can be.
        """
        agreed = [trial.sizes for trial in self.trials.values() if not trial.failure]
        together, least, limited = {}, {}, []
        for dim, usual in self._example.sizes.items():
            sizes = [each[dim] for each in agreed]
            least[dim], together[dim] = max(min(sizes), 1), max(sizes)
            if all(line.trials[max(line.trials)].failure for line in lines if dim in line.tops):
                limited.append(dim)
            elif together[dim] < self._ranges[dim][1]:
                together[dim] = min(together[dim], max(usual, _UNLIMITED_JOINT_SIZE))
        return [_Line(together), *(_Line({dim: self._top(dim)}, others=least) for dim in limited)]

    def _climb(self, lines: list[_Line], ladder: list[int], share: float = _CLIMBING_SHARE) -> None:
        """Climb these lines by turns. The one that has used the least time goes next."""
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
        """Bisect a gap, or else try the next rung. Say whether the line can go on."""
        if gap := next(line.gaps(), None):
            return self._step(line, _bisection_point(*gap), share=1)
        return bool(line.rungs) and self._step(line, line.rungs.pop(0), share)

    def _step(self, line: _Line, position: int, share: float) -> bool:
        """Try a position on a line, and say whether the line can go on."""
        below = max((each for each in line.trials if each < position), default=None)
        reference = self._example if below is None else line.trials[below]
        moved = {dim: min(position, top) for dim, top in line.tops.items()}
        moved |= {dim: size for dim, size in line.others.items() if dim not in moved}
        started = time.monotonic()
        try:
            trial = self._trial(moved, reference, share)
        except _OverBudget as over:
            line.refused[position] = str(over)
            return False
        line.seconds += time.monotonic() - started
        if trial is not None:
            line.trials[position] = trial
        return trial is not None

    def _trial(self, moved: Sizes, reference: SizeTrial, share: float) -> SizeTrial | None:
        """Run at the nearest valid sizes, if any. The time is estimated from `reference`."""
        sizes = self._nearest(moved)
        if sizes is None:
            return None
        if known := self.trials.get(tuple(sizes.values())):
            return known
        needed = self._bytes_at(sizes)
        if needed > max(self._budget.max_bytes, self._example.bytes):
            raise _OverBudget("max_bytes")
        # Time is linear in memory for most ops, and has the power 1.5 for a matrix product.
        expected = reference.seconds * max(needed / max(reference.bytes, 1), 1) ** 1.2
        if expected > share * self._deadline.seconds_left():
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


def _bisection_point(low: int, high: int) -> int:
    """Where to bisect. Powers of two are tried first, since most limits are one."""
    power = 1 << (high - 1).bit_length() >> 1
    if low < power < high:
        return power
    return low + 1 if low.bit_count() == 1 else (low + high) // 2
