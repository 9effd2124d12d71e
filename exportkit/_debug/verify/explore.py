"""Choosing the sizes to try, within a budget of time and memory.

A line is a set of dims that move together while the others stay near the example. Each line is
climbed by a ladder of sizes, and bisected wherever two neighbours have different verdicts.
"""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from exportkit._debug.verify.runs import Failure
from exportkit._errors import UnsupportedError
from exportkit._inputs.plan import Plan
from exportkit._inputs.sizes import Sizes, SizeSearch

# A size one past a power of two is the first to fail for most tables.
_LADDER = sorted({*range(9), *(n for k in range(2, 62) for n in (2**k + 1, 3 * 2 ** (k - 1)))})
_MOST_PAIRS = 28
# How far a dim with no limit follows the others when all grow together.
_COMPANY = 33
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
                raise UnsupportedError(f"{name} must be {noun} of 0 or more, got {value!r}")


@dataclass(frozen=True)
class Trial:
    sizes: Sizes
    failure: Failure | None
    seconds: float
    bytes: int


@dataclass
class _Line:
    tops: dict[str, int]
    """The dims that move, and the size at which each stops."""
    rungs: list[int]
    trials: dict[int, Trial] = field(default_factory=dict)
    seconds: float = 0

    def gaps(self) -> Iterator[tuple[int, int]]:
        """Each position that agreed and its neighbour that failed, with room between them."""
        for low, high in itertools.pairwise(sorted(self.trials)):
            agreed = [position for position in (low, high) if not self.trials[position].failure]
            if len(agreed) == 1 and high - low > 1:
                yield agreed[0], low + high - agreed[0]


class _OverBudget(Exception):
    """Its argument is the name of the budget."""


class Exploration:
    """One search for mismatches.

    Attributes:
        trials: Every run so far, in order.
        cut_short: The budget that ended the search along a dim.
    """

    def __init__(
        self,
        plan: Plan,
        budget: Budget,
        failure_at: Callable[[Sizes], Failure | None],
        bytes_at: Callable[[Sizes], int],
    ) -> None:
        self.trials: dict[tuple[int, ...], Trial] = {}
        self.cut_short: dict[str, str] = {}
        self._ranges = plan.ranges
        self._search = SizeSearch(plan)
        self._budget = budget
        self._deadline = time.monotonic() + budget.max_seconds
        self._failure_at = failure_at
        self._bytes_at = bytes_at

    def run(self, example: Sizes) -> None:
        """The example's sizes, which must be valid, are tried whatever they cost."""
        self._example = self._measure(example, self._bytes_at(example))
        lines = {dim: self._line_of(dim) for dim in example}
        for position in (1, 2, 0):
            for line in lines.values():
                self._step(line, position, share=1)
        self._combine_small(lines)
        if all(trial.failure for trial in self.trials.values()):
            return
        self._climb(list(lines.values()))
        if len(lines) > 1:
            tops = {dim: self._company(dim, line) for dim, line in lines.items()}
            top = max(tops.values())
            self._climb([_Line(tops, [rung for rung in _LADDER if 2 < rung < top] + [top])])

    def _line_of(self, dim: str) -> _Line:
        size, (low, high) = self._example.sizes[dim], self._ranges[dim]
        top = int(high) if high < math.inf else max(self._budget.max_size, size)
        negative = [-1, -2, int(low) if low > -math.inf else -9] if low < 0 else []
        rungs = [*negative, *(rung for rung in _LADDER if 2 < rung < top), top]
        return _Line({dim: top}, rungs, {size: self._example})

    def _combine_small(self, lines: dict[str, _Line]) -> None:
        """Sizes 0 and 1 on two dims at once, and on all, where each agreed alone."""
        fine = {
            dim: [n for n in (1, 0, 2) if n in line.trials and not line.trials[n].failure]
            for dim, line in lines.items()
        }
        wanted = [{dim: n for dim in fine if n in fine[dim]} for n in (1, 2, 0)]
        for pair in itertools.islice(itertools.combinations(fine, 2), _MOST_PAIRS):
            both = itertools.product(*(fine[dim] for dim in pair))
            wanted += [dict(zip(pair, each, strict=True)) for each in both if 2 not in each]
        for moved in wanted:
            try:
                self._trial(moved, self._example, share=_CLIMBING_SHARE)
            except _OverBudget as over:
                self.cut_short |= dict.fromkeys(moved, str(over))

    def _company(self, dim: str, line: _Line) -> int:
        """How far a dim goes when all grow together, as two may share one limit."""
        agreed = [trial.sizes[dim] for trial in line.trials.values() if not trial.failure]
        largest = max(agreed, default=self._example.sizes[dim])
        limited = any(trial.sizes[dim] > largest for trial in line.trials.values())
        return largest if limited or largest == self._ranges[dim][1] else min(largest, _COMPANY)

    def _climb(self, lines: list[_Line]) -> None:
        """The line that has used the least time goes next, so that each gets its share."""
        while lines:
            line = min(lines, key=lambda line: line.seconds)
            if not self._advance(line):
                lines.remove(line)

    def _advance(self, line: _Line) -> bool:
        if gap := next(line.gaps(), None):
            agreed, failed = gap
            just_below = failed > agreed and failed in _LADDER and (failed - 1).bit_count() == 1
            return self._step(line, failed - 1 if just_below else (agreed + failed) // 2, share=1)
        return bool(line.rungs) and self._step(line, line.rungs.pop(0), share=_CLIMBING_SHARE)

    def _step(self, line: _Line, position: int, share: float) -> bool:
        """Try a position on a line, and say whether the line can go on."""
        below = max((each for each in line.trials if each < position), default=None)
        like = self._example if below is None else line.trials[below]
        moved = {dim: min(position, top) for dim, top in line.tops.items()}
        started = time.monotonic()
        try:
            trial = self._trial(moved, like, share)
        except _OverBudget as over:
            past_a_limit = like.failure and not any(line.gaps())
            if len(line.tops) == 1 and not past_a_limit:
                self.cut_short |= dict.fromkeys(line.tops, str(over))
            return False
        line.seconds += time.monotonic() - started
        if trial is not None:
            line.trials[position] = trial
        return trial is not None

    def _trial(self, moved: Sizes, like: Trial, share: float) -> Trial | None:
        """Run at the valid sizes nearest to these. `like` is a run that foretells the time."""
        sizes = self._search.nearest({**moved, **self._example.sizes, **moved})
        if sizes is None:
            return None
        if known := self.trials.get(tuple(sizes.values())):
            return known
        needed = self._bytes_at(sizes)
        if needed > max(self._budget.max_bytes, self._example.bytes):
            raise _OverBudget("max_bytes")
        # A matrix product takes time that grows with this power of its memory.
        expected = like.seconds * max(needed / max(like.bytes, 1), 1) ** 1.5
        if expected > share * (self._deadline - time.monotonic()):
            raise _OverBudget("max_seconds")
        try:
            return self._measure(sizes, needed)
        except MemoryError:
            raise _OverBudget("max_bytes") from None

    def _measure(self, sizes: Sizes, needed: int) -> Trial:
        started = time.monotonic()
        failure = self._failure_at(sizes)
        trial = Trial(sizes, failure, time.monotonic() - started, needed)
        self.trials[tuple(sizes.values())] = trial
        return trial
