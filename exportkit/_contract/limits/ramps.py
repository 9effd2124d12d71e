"""Tensors whose elements rise or fall evenly along each axis, as those of `arange` do.

Knowing where each value lies, and not only their range, gives exact bounds for a slice such as
`positions[:, :seq]` and for a difference such as `query[:, None] - key`.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from exportkit._contract.limits import ops
from exportkit._contract.limits.flow import Term
from exportkit._contract.limits.lookups import number_of
from exportkit._symbolic.expressions import Expr
from exportkit._symbolic.inequalities import Prover, add, multiply, subtract


@dataclass(frozen=True)
class Ramp:
    """The element at a position is `start` plus the sum of each coordinate times its step."""

    start: Expr
    steps: tuple[int, ...]
    shape: tuple[Expr, ...]

    def ends(self) -> tuple[Expr, Expr]:
        """The least and the greatest element, unless the tensor is empty."""
        pairs = zip(self.steps, self.shape, strict=True)
        spans = [(step, multiply(step, subtract(size, 1))) for step, size in pairs if step]
        low = add(self.start, *(span for step, span in spans if step < 0))
        return low, add(self.start, *(span for step, span in spans if step > 0))

    def scaled(self, factor: int) -> Ramp:
        steps = tuple(step * factor for step in self.steps)
        return Ramp(multiply(self.start, factor), steps, self.shape)

    def broadcast(self, shape: tuple[Expr, ...]) -> Ramp | None:
        new = len(shape) - len(self.shape)
        if new < 0 or any(
            old not in (1, size) for old, size in zip(self.shape, shape[new:], strict=True)
        ):
            return None
        kept = (0 if size == 1 else step for step, size in zip(self.steps, self.shape, strict=True))
        return Ramp(self.start, (*[0] * new, *kept), shape)

    def plus(self, other: Ramp, shape: tuple[Expr, ...]) -> Ramp | None:
        left, right = self.broadcast(shape), other.broadcast(shape)
        if left is None or right is None:
            return None
        steps = tuple(map(sum, zip(left.steps, right.steps, strict=True)))
        return Ramp(add(left.start, right.start), steps, shape)

    def reshaped(self, shape: tuple[Expr, ...]) -> Ramp | None:
        """The ramp with axes of size 1 added or taken away, or None for any other change."""
        if long_axes(shape) != long_axes(self.shape):
            return None
        steps = (step for step, size in zip(self.steps, self.shape, strict=True) if size != 1)
        return Ramp(self.start, tuple(0 if size == 1 else next(steps) for size in shape), shape)


def long_axes(shape: Sequence[Expr]) -> list[Expr]:
    return [size for size in shape if size != 1]


def ramp_of(elements: Sequence[int], shape: tuple[int, ...]) -> Ramp | None:
    """The ramp that has these elements in row-major order, if there is one."""
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    pairs = zip(strides, shape, strict=True)
    steps = tuple(elements[stride] - elements[0] if size > 1 else 0 for stride, size in pairs)
    axes = ([step * i for i in range(size)] for step, size in zip(steps, shape, strict=True))
    offsets = map(sum, itertools.product(*axes))
    is_ramp = all(each == elements[0] + at for each, at in zip(elements, offsets, strict=True))
    return Ramp(elements[0], steps, shape) if is_ramp else None


def viewed(ramp: Ramp, term: Term, prover: Prover) -> Ramp | None:
    """The ramp of `term`, which rearranges or slices a tensor that is `ramp`."""
    if term.op in ops.CASTS | ops.RESHAPES:
        return ramp.reshaped(term.shape)
    if term.op in ops.EXPANDS:
        return ramp.broadcast(term.shape)
    if term.op in ("slice", "select", "narrow"):
        return _sliced(ramp, term, prover)
    order = _axis_order(term, len(ramp.shape))
    if order is None:
        return None
    return Ramp(ramp.start, tuple(ramp.steps[axis] for axis in order), term.shape)


def _axis_order(term: Term, rank: int) -> Sequence[int] | None:
    if term.op == "permute":
        return list(term.arguments["dims"])
    order = list(range(rank))
    if term.op == "transpose" and rank:
        first, second = term.arguments["dim0"], term.arguments["dim1"]
        order[first], order[second] = order[second], order[first]
        return order
    return order[::-1] if term.op in ("t", "numpy_T") else None


def _sliced(ramp: Ramp, term: Term, prover: Prover) -> Ramp | None:
    axis, stride = term.arguments.get("dim", 0), term.arguments.get("step", 1)
    first = number_of(term.arguments.get("index" if term.op == "select" else "start") or 0)
    if prover.at_most(first, -1):
        first = prover.greatest(add(ramp.shape[axis], first), 0)
    if not (prover.at_most(0, first) and isinstance(stride, int)):
        return None
    steps = list(ramp.steps)
    start = add(ramp.start, multiply(first, steps[axis]))
    steps[axis] *= stride
    if term.op == "select":
        del steps[axis]
    return Ramp(start, tuple(steps), term.shape)
