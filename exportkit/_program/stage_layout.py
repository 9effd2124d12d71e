"""How a fake tensor lies in memory, read without adding a guard to its shape environment."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from exportkit._tensors.overlap import may_overlap_itself

# Stands for a number that is read from data. Any number above 1 gives the same order of axes.
_SOME_SIZE = 64


def example_size(size: int | torch.SymInt) -> int:
    """A size or stride as it was in the program's example."""
    if isinstance(size, int):
        return size
    if size.node.hint is not None:
        return int(size.node.hint)
    expression = size.node.expr
    return int(expression.subs(dict.fromkeys(expression.free_symbols, _SOME_SIZE)))


def is_contiguous(value: torch.Tensor) -> bool:
    """Whether a tensor is contiguous at every size."""
    return _is_dense(value, range(value.dim()))


def expanded_axes(value: torch.Tensor) -> list[int]:
    """The axes along which a tensor repeats one element."""
    return [
        axis
        for axis, (size, step) in enumerate(zip(value.shape, value.stride(), strict=True))
        if statically_known_true(step == 0) and not statically_known_true(size == 1)
    ]


def memory_order(value: torch.Tensor) -> list[int] | None:
    """The axes from outermost in memory to innermost, or None if that is their own order."""
    order = _placed_axes(value)
    if order == sorted(order):
        return None
    return [*(axis for axis in range(value.dim()) if axis not in order), *order]


def has_gaps(value: torch.Tensor) -> bool:
    """Whether a tensor may skip some of the memory that it spans, as `x[:, ::2]` does."""
    return not _is_dense(value, _placed_axes(value))


def has_overlapping_windows(value: torch.Tensor) -> bool:
    """Whether a tensor may hold an element twice, other than along an expanded axis."""
    return may_overlap_itself(_example_axis(value, axis) for axis in _placed_axes(value))


def _placed_axes(value: torch.Tensor) -> list[int]:
    """The axes that have a place in memory, outermost first. Expanded and unit axes have none."""
    expanded = expanded_axes(value)
    axes = [
        axis
        for axis, size in enumerate(value.shape)
        if axis not in expanded and not statically_known_true(size == 1)
    ]
    return sorted(axes, key=lambda axis: _example_axis(value, axis), reverse=True)


def _example_axis(value: torch.Tensor, axis: int) -> tuple[int, int]:
    return example_size(value.stride(axis)), example_size(value.shape[axis])


def _is_dense(value: torch.Tensor, order: Sequence[int]) -> bool:
    """Whether these axes, outermost first, fill their memory at every size."""
    sizes = [value.shape[axis] for axis in order]
    return all(
        statically_known_true(sizes[place] == 1)
        or statically_known_true(value.stride(axis) == math.prod(sizes[place + 1 :]))
        for place, axis in enumerate(order)
    )
