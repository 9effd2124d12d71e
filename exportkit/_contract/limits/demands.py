"""Following a need backward: the limits on inputs and sizes under which a term lies in a range.

A *need* is a range in which the elements of a term must lie. Each rule turns the need for an op's
result into needs for its operands, such that meeting those meets it. A need is *exact* if the
reverse holds too: an operand that breaks its need is sure to make the result break the first one.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from exportkit._contract.limits import ops
from exportkit._contract.limits.arithmetic import Bounds
from exportkit._contract.limits.bounds import (
    Forward,
    branches,
    clamps,
    comparisons,
    keeps_all,
    sources,
)
from exportkit._contract.limits.flow import Term, is_from_data, sweep, terms_in
from exportkit._contract.limits.ramps import long_axes
from exportkit._contract.spec import ElementLimit, Stretch
from exportkit._symbolic.expressions import Expr, apply, conjuncts, is_whole
from exportkit._symbolic.inequalities import Prover, add, multiply, subtract
from exportkit._torch.spellings import OPEN_END

_MAX_STEPS = 100_000
_LEAST_INTEGERS = {least for least, _ in ops.INTEGERS.values() if least}
_CLAMPS = {"clamp", "clamp_min", "clamp_max", "relu", "minimum", "maximum"}
_INVERTIBLE = {
    *_CLAMPS,
    *("add", "sub", "rsub", "neg", "mul", "div", "floor_divide", "abs", "where", "masked_fill"),
}


@dataclass(frozen=True)
class Need:
    """The elements of a term must lie between `low` and `high`. None is no limit.

    Attributes:
        ignore_index: A value that is allowed too.
        stretch: The part of the term that this is about, or None for all of it.
        offsets: Whether the elements must also start at 0 and never decrease.
    """

    low: Expr | None
    high: Expr | None
    exact: bool = True
    ignore_index: int | None = None
    stretch: Stretch | None = None
    offsets: bool = False


@dataclass
class Demands:
    """What a call must meet for a need to be met. Each limit comes with whether it is exact.

    Attributes:
        premises: Conditions on sizes on which both kinds of limit rest.
        sizes_passed: The sizes of the terms on the way. If one is 0, a limit may not be exact.
    """

    conditions: list[tuple[Expr, bool]] = field(default_factory=list)
    elements: list[tuple[ElementLimit, bool]] = field(default_factory=list)
    premises: set[Expr] = field(default_factory=set)
    sizes_passed: dict[Expr, None] = field(default_factory=dict)


_Needs: TypeAlias = Iterator[tuple[Any, Need]]


class _UnmetError(Exception):
    """No limits were found that meet a need."""


class Backward:
    """Follows needs from an indexing op back to the inputs."""

    def __init__(self, forward: Forward) -> None:
        self._forward = forward
        self._prover = forward.prover
        self._from_input: dict[Term, bool] = {}

    def demands(self, term: Any, need: Need, prover: Prover) -> Demands | None:
        """None if no limits are found. `prover` knows the sizes at which the need arises."""
        for follow in (True, False):
            try:
                return self._search(term, need, prover, follow)
            except _UnmetError:
                continue
        return None

    def _search(self, start: Any, first: Need, prover: Prover, follow: bool) -> Demands:
        """Follow the need to the inputs. Without `follow`, try to meet it by limiting sizes."""
        found, pending, seen = Demands(), [(start, first)], set()
        while pending:
            term, need = item = pending.pop()
            if item in seen:
                continue
            seen.add(item)
            if (bounds := self._forward(term)) is None or len(seen) > _MAX_STEPS:
                raise _UnmetError
            rest = _unproved(need, bounds, prover)
            is_followed = follow and self._is_from_input(term)
            if rest != need or not is_followed:
                found.premises |= bounds.premises
            found.sizes_passed |= dict.fromkeys(getattr(term, "shape", ()))
            if rest.low is None and rest.high is None and not rest.offsets:
                continue
            if not is_followed:
                found.conditions += _conditions(rest, bounds, prover)
            elif term.op == "input":
                found.elements.append((_limit(term, rest), rest.exact))
            else:
                pending += self._operand_needs(term, rest, found)
        return found

    def _is_from_input(self, argument: Any) -> bool:
        """Whether the elements of an input reach a term through ops that can be followed back."""

        def operands(term: Term) -> list[Term]:
            given = sources(term) or (term.arguments.values() if term.op in _INVERTIBLE else ())
            return list(terms_in(given)) if term.dtype in ops.INTEGERS else []

        def compute(term: Term) -> bool:
            is_input = term.op == "input" and term.dtype in ops.INTEGERS and term.number is None
            return is_input or any(map(self._from_input.__getitem__, operands(term)))

        return isinstance(argument, Term) and sweep(argument, self._from_input, operands, compute)

    def _operand_needs(self, term: Term, need: Need, found: Demands) -> _Needs:
        # Both ends are kept inside the dtype, so that nothing on the way wraps around.
        limits = ops.INTEGERS[term.dtype]
        need = self._inside(need, *limits)
        parts = sources(term)
        if parts is None and need.offsets:
            raise _UnmetError
        needs = self._inverted(term, need, found) if parts is None else _taken(term, parts, need)
        for operand, each in needs:
            own = ops.INTEGERS.get(getattr(operand, "dtype", ""), limits)
            exact = each.exact and limits[0] <= own[0] and own[1] <= limits[1]
            each = replace(self._inside(each, *limits), exact=exact)
            if parts is None and getattr(operand, "shape", ()) != term.shape:
                each = _everywhere(each)
            yield operand, each

    def _inside(self, need: Need, least: int, most: int) -> Need:
        low = least if need.low is None else self._prover.greatest(need.low, least)
        high = most if need.high is None else self._prover.least(need.high, most)
        is_held = need.ignore_index is not None and least <= need.ignore_index <= most
        return replace(
            need, low=low, high=high, ignore_index=need.ignore_index if is_held else None
        )

    def _inverted(self, term: Term, need: Need, found: Demands) -> _Needs:
        if term.op in ("where", "masked_fill"):
            yield from self._selected(term, need, found)
            return
        operands = [each for each in term.arguments.values() if self._is_from_input(each)]
        if len(operands) != 1:
            raise _UnmetError

        def other(argument: Any) -> Bounds:
            bounds = self._forward(argument)
            least, most = ops.INTEGERS[term.dtype]
            if bounds is None or not all(map(is_whole, (bounds.low, bounds.high))):
                raise _UnmetError
            if _unproved(Need(least, most), bounds, self._prover) != Need(None, None):
                raise _UnmetError
            found.premises |= bounds.premises
            return bounds

        (operand,) = operands
        is_first = term.arguments["self"] is operand
        rest = term.arguments.get("other" if is_first else "self")
        if term.op in ("add", "sub", "rsub", "neg"):
            yield operand, self._shifted(term, operand, need, other(0 if rest is None else rest))
            return
        if need.ignore_index is not None:
            need = replace(need, exact=False, ignore_index=None)
        if term.op in _CLAMPS and (is_first or (rest is not None and "other" in term.arguments)):
            limits = clamps(term) if rest is None else [(term.op, rest)]
            yield operand, self._clamped(need, [(name, other(limit)) for name, limit in limits])
        elif term.op == "abs" and self._prover.at_most(need.low or 0, 0):
            # `abs` leaves the least integer negative, so a need that reaches down to it allows it.
            exact = need.exact and need.low not in _LEAST_INTEGERS
            yield operand, replace(need, low=subtract(0, need.high or 0), exact=exact)
        elif is_first or term.op == "mul":
            yield operand, _scaled(term, need, None if rest is None else other(rest).constant)
        else:
            raise _UnmetError

    def _shifted(self, term: Term, operand: Term, need: Need, other: Bounds) -> Need:
        """The need for `operand`, where the term is plus or minus it, and plus or minus `other`."""
        if term.arguments.get("alpha", 1) != 1 or need.low is None or need.high is None:
            raise _UnmetError
        is_first = term.arguments["self"] is operand
        sign = -1 if (term.op, is_first) in (("neg", True), ("sub", False), ("rsub", True)) else 1
        shifts = other.low, other.high
        if term.op != "add" and sign == 1:
            shifts = subtract(0, other.high), subtract(0, other.low)
        ends = [
            multiply(sign, subtract(*pair))
            for pair in zip((need.low, need.high), shifts, strict=True)
        ]
        low, high = ends[::sign]
        ignored = None
        if (
            need.ignore_index is not None
            and other.constant is not None
            and isinstance(shifts[0], int)
        ):
            ignored = sign * (need.ignore_index - shifts[0])
        # A single element meets every element of `other`, so it meets the extreme ones.
        is_sharp = other.constant is not None or (
            other.reached and not long_axes(operand.shape) and need.stretch is None
        )
        shifted = replace(need, low=low, high=high, ignore_index=ignored)
        # Elements past the end of the dtype stand for others, which wrap around into the range.
        wraps = self._inside(shifted, *ops.INTEGERS[term.dtype]) != shifted
        is_kept = (ignored is None) == (need.ignore_index is None)
        return replace(shifted, exact=need.exact and is_sharp and is_kept and not wraps)

    def _clamped(self, need: Need, limits: list[tuple[str, Bounds]]) -> Need:
        at_most = self._prover.at_most
        low, high, exact = need.low, need.high, need.exact
        for name, limit in reversed(limits):
            if name == "minimum":
                if low is not None and not at_most(low, limit.low):
                    raise _UnmetError
                high = None if high is None or at_most(limit.high, high) else high
                exact = exact and (high is None or at_most(add(high, 1), limit.low))
            else:
                if high is not None and not at_most(limit.high, high):
                    raise _UnmetError
                low = None if low is None or at_most(low, limit.low) else low
                exact = exact and (low is None or at_most(add(limit.high, 1), low))
        return replace(need, low=low, high=high, exact=exact)

    def _selected(self, term: Term, need: Need, found: Demands) -> _Needs:
        """Each branch must meet the need, but for what its test already rules out."""
        test, *values = branches(term)
        for holds, value in zip((True, False), values, strict=True):
            rest = replace(need, exact=False)
            if (bounds := self._forward.in_branch(term, holds)) is not None:
                found.premises |= bounds.premises
                rest = _unproved(rest, bounds, self._prover)
            for left, relation, right in comparisons(test, holds):
                if left is value and relation == "ne" and type(right) is int:
                    # This is how a decomposed loss passes over its `ignore_index`.
                    least, most = ops.INTEGERS.get(left.dtype, (0, -1))
                    exact = need.exact and test.op in ops.COMPARISONS and least <= right <= most
                    exact = exact and need.ignore_index in (None, right)
                    rest = replace(rest, ignore_index=right, exact=exact)
            yield value, rest


def _unproved(need: Need, bounds: Bounds, prover: Prover) -> Need:
    """The need without the ends that these bounds meet."""
    if need.ignore_index is not None and bounds.constant == need.ignore_index:
        return replace(need, low=None, high=None)
    low = None if need.low is None or prover.at_most(need.low, bounds.low) else need.low
    high = None if need.high is None or prover.at_most(bounds.high, need.high) else need.high
    offsets = need.offsets and not (bounds.ascending and bounds.low == 0)
    return replace(need, low=low, high=high, offsets=offsets)


def _conditions(need: Need, bounds: Bounds, prover: Prover) -> list[tuple[Expr, bool]]:
    pairs = ((need.low, bounds.low), (bounds.high, need.high))
    if need.offsets or not (is_whole(bounds.low) and is_whole(bounds.high)):
        raise _UnmetError
    tests = [prover.condition(a, b) for a, b in pairs if a is not None and b is not None]
    if any(test is False or is_from_data(test) for test in tests):
        raise _UnmetError
    is_reached = bounds.reached or bounds.constant is not None
    exact = need.exact and is_reached and need.stretch is None and need.ignore_index is None
    return [(part, exact) for test in tests for part in conjuncts(test)]


def _limit(term: Term, need: Need) -> ElementLimit:
    if is_from_data(need.low) or is_from_data(need.high):
        raise _UnmetError
    path = term.arguments["path"]
    return ElementLimit(path, need.low, need.high, need.stretch, need.ignore_index, need.offsets)


def _everywhere(need: Need) -> Need:
    return need if need.stretch is None else replace(need, stretch=None, exact=False)


def _taken(term: Term, parts: list[Any], need: Need) -> _Needs:
    """The needs for the arguments from which a term takes its elements."""
    stays = term.op in ops.CASTS or (
        term.op in ops.SLICES | ops.RESHAPES and term.shape == parts[0].shape
    )
    stretch = _stretch(term) if term.op in ops.SLICES and not keeps_all(term) else None
    if need.offsets and not stays and not (stretch and stretch.start == 0 and term.op == "slice"):
        raise _UnmetError
    if not stays:
        need = _everywhere(need)
    if stretch and not need.offsets:
        need = replace(
            need, stretch=stretch, exact=need.exact and term.arguments.get("step", 1) == 1
        )
    elif not keeps_all(term):
        need = replace(need, exact=False)
    return ((part, need) for part in parts)


def _stretch(term: Term) -> Stretch | None:
    """The part of `self` that a slice takes, if the sizes do not move it."""
    arguments, shape = term.arguments, term.arguments["self"].shape
    axis = arguments.get("dim", 0) % len(shape)
    start, stop = arguments.get("start") or 0, arguments.get("end")
    length = 1 if term.op in ("select", "unbind") else term.shape[axis]
    if term.op in ("select", "unbind"):
        start = arguments.get("index", term.result)
    elif term.op not in ("slice", "narrow"):
        sizes = arguments.get("split_sizes", arguments.get("split_size"))
        if term.op == "chunk" and isinstance(shape[axis], int):
            sizes = -(-shape[axis] // arguments["chunks"])
        before = sizes[: term.result] if isinstance(sizes, list) else [sizes] * term.result
        start = sum(before) if all(isinstance(size, int) for size in before) else None
    if term.op != "slice":
        if not (isinstance(start, int) and isinstance(length, int) and length):
            return None
        stop = start + length or None
    if not (isinstance(start, int) and isinstance(stop, int | None)):
        return None
    stop = None if stop == OPEN_END else stop
    if isinstance(size := shape[axis], int):
        start, stop, _ = slice(start, stop).indices(size)
    return Stretch(axis, start, stop)


def _scaled(term: Term, need: Need, factor: Expr | None) -> Need:
    """The need for the operand of a product with a number, or of a division by one."""
    low, high = need.low, need.high
    if not isinstance(factor, int) or not factor or low is None or high is None:
        raise _UnmetError
    if term.op == "mul":
        if factor < 0:
            low, high = subtract(0, high), subtract(0, low)
        low = apply("//", add(low, abs(factor) - 1), abs(factor))
        high = apply("//", high, abs(factor))
        # A product that overflows may land in the range again.
        return replace(need, low=low, high=high, exact=need.exact and factor == 1)
    if factor < 0:
        raise _UnmetError
    last = add(multiply(high, factor), factor - 1)
    if term.arguments.get("rounding_mode") != "trunc":
        return replace(need, low=multiply(low, factor), high=last)
    # Rounding toward 0 gives 0 for small negative numbers too.
    is_natural = isinstance(high, int) and high >= 0
    is_plain = is_natural and isinstance(low, int)
    first = subtract(multiply(low, factor), (factor - 1) * (isinstance(low, int) and low <= 0))
    last = last if is_natural else multiply(high, factor)
    return replace(need, low=first, high=last, exact=need.exact and is_plain)
