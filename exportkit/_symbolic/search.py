"""Searching for sizes that meet some ranges and conditions.

Dims that no condition ties together are found apart. Within a group the search fixes one dim at
a time, nearest value first, and uses interval bounds to pass over whole stretches of values. A
*box* has the least and the greatest value that each dim may still take.
"""

from __future__ import annotations

import heapq
import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

from exportkit._errors import InputError, Violation
from exportkit._symbolic.expressions import Condition, Expr, holds, render, symbols
from exportkit._symbolic.intervals import FALSE, Interval, bounds, describe_range, dim_range
from exportkit._text import listed

Sizes: TypeAlias = dict[str, int]
"""The value of each dim, by name."""

_Box: TypeAlias = dict[str, tuple[int, int]]
_T = TypeVar("_T")

MOST_STEPS = 8
"""How many valid sizes above its smallest a picked dim may lie."""

_INT64 = 2**63 - 1
# A search gives up after evaluating this many characters of conditions, a measure of its time.
_MAX_WORK = 1_000_000
_PROBES_PER_VALUE = 64


@dataclass(frozen=True)
class _Test:
    """A condition with its dims and its text, which are worked out once."""

    expr: Expr
    code: str
    dims: tuple[str, ...]
    text: str

    @classmethod
    def of(cls, condition: Condition) -> _Test:
        expr = condition.expr
        return cls(expr, condition.code, tuple(symbols(expr)), render(expr))


class SizeSearch:
    """Finds values for dims that lie in their ranges and meet the conditions."""

    def __init__(self, ranges: Mapping[str, Interval], conditions: Iterable[Condition]) -> None:
        self._ranges = ranges
        self._box = {
            dim: (int(max(low, -_INT64)), int(min(high, _INT64)))
            for dim, (low, high) in ranges.items()
        }
        self._groups = _groups(list(map(_Test.of, conditions)), self._box)

    def nearest(self, wanted: Mapping[str, int]) -> Sizes | None:
        """Valid sizes near `wanted`, which has every dim, or None if none are found.

        Where conditions make dims give way, those that come first in `wanted` move least.
        """
        found: Sizes = {}
        for dims, tests in self._groups:
            sizes = _GroupSearch(wanted).run({dim: self._box[dim] for dim in dims}, tests)
            if sizes is None:
                return None
            found |= sizes
        return {dim: found[dim] for dim in self._box}

    def pick(self, pins: Mapping[str, int], steps: Callable[[], int], start: int) -> Sizes:
        """Small valid sizes: each dim goes `steps()` valid sizes up from the one nearest `start`.

        Raises:
            InputError: No sizes are found with the dims in `pins` at those values.
        """
        self._refuse_out_of_range(pins)
        found: Sizes = {}
        for dims, tests in self._groups:
            box = {dim: (pins[dim], pins[dim]) if dim in pins else self._box[dim] for dim in dims}
            search = _GroupSearch(dict.fromkeys(dims, start))
            sizes = search.run(box, tests)
            if sizes is None:
                raise search.error({dim: pins[dim] for dim in dims if dim in pins}, box)
            box = search.box
            for dim in (dim for dim in dims if dim not in pins):
                sizes, box = _step_up(dim, steps(), sizes, box, tests)
            found |= sizes
        return {dim: found[dim] for dim in self._box}

    def _refuse_out_of_range(self, pins: Mapping[str, int]) -> None:
        ranges = self._ranges
        for dim, size in pins.items():
            if dim not in ranges:
                known = f"its dims are {listed(list(ranges))}" if ranges else "its sizes are fixed"
                message = f"the contract has no dim {dim!r}; {known}"
                raise _error(Violation("signature", "", None, tuple(ranges), dim, message))
            if not self._box[dim][0] <= size <= self._box[dim][1]:
                limits = ranges[dim] if abs(size) <= _INT64 else self._box[dim]
                message = f"{dim} is {size}, but must be {describe_range(limits)}"
                raise _error(Violation("range", "", None, dim_range(dim, limits), size, message))


def _groups(tests: Sequence[_Test], dims: Collection[str]) -> list[tuple[list[str], list[_Test]]]:
    return tied_groups(tests, lambda test: test.dims, dims)


def tied_groups(
    tests: Sequence[_T], dims_of: Callable[[_T], Iterable[str]], dims: Collection[str]
) -> list[tuple[list[str], list[_T]]]:
    """The sets of dims that tests tie together, with those tests. Each keeps the given order."""
    group_of = {dim: {dim} for dim in dims}
    for test in tests:
        tied = sorted((group_of[dim] for dim in dims_of(test) if dim in group_of), key=len)
        for smaller in (group for group in tied if group is not tied[-1]):
            tied[-1].update(smaller)
            group_of.update(dict.fromkeys(smaller, tied[-1]))
    groups: dict[int, tuple[list[str], list[_T]]] = defaultdict(lambda: ([], []))
    for test in tests:
        group = next((group_of[dim] for dim in dims_of(test) if dim in group_of), None)
        groups[id(group)][1].append(test)
    for dim, members in group_of.items():
        groups[id(members)][0].append(dim)
    return list(groups.values())


def _step_up(
    dim: str, steps: int, sizes: Sizes, box: _Box, tests: Sequence[_Test]
) -> tuple[Sizes, _Box]:
    """Valid sizes with `dim` this many valid sizes higher, and a box that keeps it there."""
    # Valid sizes may lie far apart, as the multiples of 4096 do.
    most = min(box[dim][1], sizes[dim] + max(4 * MOST_STEPS, min(3 * sizes[dim], 256)))
    for _ in range(steps):
        search = _GroupSearch({dim: sizes[dim], **sizes})
        higher = search.run({**box, dim: (sizes[dim] + 1, most)}, tests, narrowed=dim)
        if higher is None:
            break
        sizes, box = higher, search.box
    return sizes, {**box, dim: (sizes[dim], sizes[dim])}


class _OutOfWork(Exception):
    pass


class _GroupSearch:
    """One search for the sizes of one group.

    Attributes:
        box: The box of the last run, narrowed to where valid sizes may lie.
    """

    def __init__(self, wanted: Mapping[str, int]) -> None:
        self.box: _Box = {}
        self._wanted = wanted
        self._work = _MAX_WORK
        self._width = 0
        self._complete = True
        self._failed: dict[str, _Test] = {}

    def run(self, box: _Box, tests: Sequence[_Test], narrowed: str | None = None) -> Sizes | None:
        """Valid sizes in the box, or None.

        A dim may have endless values that all fail. So the search tries a few values of each dim,
        and starts again with four times as many until it has an answer or runs out of work.

        Args:
            narrowed: The one dim in which `box` differs from that of an earlier search, if any.
        """
        if any(low > high for low, high in box.values()):
            return None
        try:
            if self._refuted(box, [t for t in tests if narrowed is None or narrowed in t.dims]):
                return None
            self.box = box = self._shaved(box, tests, narrowed)
            nearest = {dim: min(max(self._wanted[dim], box[dim][0]), box[dim][1]) for dim in box}
            if all(holds(test.expr, nearest) for test in tests):
                return nearest
            for self._width in (2 * 4**power for power in itertools.count()):
                self._complete = True
                sizes = self._solve(box, [dim for dim in self._wanted if dim in box], tests)
                if sizes is not None or self._complete:
                    return sizes
        except _OutOfWork:
            self._complete = False
        return None

    def error(self, pins: Sizes, box: _Box) -> InputError:
        """Why `run` found nothing."""
        tests = list(self._failed.values())
        if not tests:
            empty = next(dim for dim, (low, high) in box.items() if low > high)
            message = f"no size is {describe_range(box[empty])}, as {empty} must be"
            return _error(Violation("range", "", None, dim_range(empty, box[empty]), pins, message))
        needed = listed([test.text for test in tests])
        dims = dict.fromkeys(dim for test in tests for dim in test.dims)
        facts = listed([f"{dim} is {_shown(box[dim])}" for dim in dims])
        if not facts:
            reason = "that never holds"
        elif all(dim in pins for dim in dims):
            reason = facts
        elif self._complete:
            reason = f"that cannot hold when {facts}"
        else:
            reason = f"no such sizes were found where {facts}; pin more dims with sizes="
        message = f"the program needs {needed}, but {reason}"
        return _error(Violation(tests[0].code, "", None, needed, pins, message))

    def _refuted(self, box: _Box, tests: Sequence[_Test]) -> bool:
        """Whether some test is sure to fail everywhere in the box."""
        for test in tests:
            self._work -= len(test.text)
            if self._work < 0:
                self._failed[test.text] = test
                raise _OutOfWork
            point = {dim: box[dim][0] for dim in test.dims if box[dim][0] == box[dim][1]}
            fixed = len(point) == len(test.dims)
            if not holds(test.expr, point) if fixed else bounds(test.expr, box) == FALSE:
                self._failed[test.text] = test
                return True
        return False

    def _shaved(self, box: _Box, tests: Sequence[_Test], narrowed: str | None) -> _Box:
        """The box with impossible values cut off its ends: `a >= b >= 999` starts `a` at 999."""
        box = dict(box)
        own: dict[str, list[_Test]] = defaultdict(list)
        for test in tests:
            for dim in test.dims:
                own[dim].append(test)

        def neighbours(dim: str) -> set[str]:
            return {other for test in own[dim] for other in test.dims if other != dim}

        order = list(box)
        pending = set(order) if narrowed is None else {narrowed, *neighbours(narrowed)}
        for _ in range(len(box) - 1):
            for dim in filter(pending.__contains__, order):
                pending.remove(dim)
                before = low, high = box[dim]
                low = self._inner_end(box, dim, low, high, own[dim])
                box[dim] = low, self._inner_end(box, dim, high, low, own[dim])
                if box[dim] != before:
                    pending.update(neighbours(dim))
            if not pending:
                break
            order.reverse()  # Lower bounds travel one way along a chain, and upper ones the other.
        return box

    def _inner_end(self, box: _Box, dim: str, end: int, other: int, tests: list[_Test]) -> int:
        """Move `end` toward `other`, past values that are sure to fail, in doubling strides."""
        direction, stride = 1 if other > end else -1, 1
        for _ in range(256):
            stride = min(stride, abs(other - end))
            if stride == 0:
                break
            last = end + direction * (stride - 1)
            if self._refuted({**box, dim: (min(end, last), max(end, last))}, tests):
                end, stride = last + direction, 2 * stride
            else:
                stride //= 2
        return end

    def _solve(self, box: _Box, free: list[str], tests: Sequence[_Test]) -> Sizes | None:
        found: Sizes = {}
        for (dim, *others), own in (group for group in _groups(tests, free) if group[0]):
            for size in self._candidates(box, dim, [test for test in own if dim in test.dims]):
                rest = self._solve({**box, dim: (size, size)}, others, own)
                if rest is not None:
                    found |= {dim: size, **rest}
                    break
            else:
                return None
        return found

    def _candidates(self, box: _Box, dim: str, tests: list[_Test]) -> Iterator[int]:
        """The values of a dim that no test rules out, nearest to the wanted one first."""
        low, high = box[dim]
        centre = min(max(self._wanted[dim], low), high)
        # A stretch is its distance from the centre, its side, and the distance of its far end.
        stretches = [(0, -1, 0), (1, -1, high - centre), (1, 1, centre - low)]
        tries, probes = self._width, self._width * _PROBES_PER_VALUE
        while stretches:
            near, side, far = heapq.heappop(stretches)
            if near > far:
                continue
            if not tries or not probes:
                self._complete = False
                return
            ends = centre - side * near, centre - side * far
            if self._refuted({**box, dim: (min(ends), max(ends))}, tests):
                probes -= 1
            elif near == far:
                tries -= 1
                yield ends[0]
            else:
                cut = min((near + far) // 2, 2 * near)
                heapq.heappush(stretches, (near, side, cut))
                heapq.heappush(stretches, (cut + 1, side, far))


def _shown(limits: tuple[int, int]) -> str:
    low, high = (end if abs(end) < _INT64 else end * float("inf") for end in limits)
    return describe_range((low, high))


def _error(violation: Violation) -> InputError:
    return InputError(f"cannot sample these sizes: {violation.message}", [violation])
