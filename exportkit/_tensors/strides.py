"""How a real or fake tensor lies in memory. No function here adds a guard on a dynamic size.

An axis is *expanded* if its stride is 0, as after `expand`. A tensor is *dense* if its elements
fill a block of memory without gaps, whatever the order of its axes.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from exportkit._torch.shapes.symbols import typical_size


def axis_order(value: torch.Tensor) -> tuple[int, ...] | None:
    """The axes from the largest stride to the smallest, or None if that order is 0, 1, 2, ...

    The stride of an expanded axis or one of size 1 means nothing, so such an axis keeps its index.
    The exception is an axis of size 1 beside an expanded one. There its stride affects the order
    that torch gives to the result of an op, so it is placed too.
    """
    placed = _placed_axes(value)
    if expanded_axes(value):
        steps = {axis: _example_axis(value, axis) for axis in range(value.dim())}
        placed = sorted((a for a in steps if steps[a][0]), key=steps.__getitem__, reverse=True)
    moved = dict(zip(sorted(placed), placed, strict=True))
    return None if placed == sorted(placed) else tuple(moved.get(a, a) for a in range(value.dim()))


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


def has_gaps(value: torch.Tensor) -> bool:
    """Whether a tensor may skip some of the memory that it spans, as `x[:, ::2]` does."""
    return not _is_dense(value, _placed_axes(value))


def has_overlapping_windows(value: torch.Tensor) -> bool:
    """Whether a tensor may hold an element twice, other than along an expanded axis."""
    return may_overlap_itself(_example_axis(value, axis) for axis in _placed_axes(value))


def _placed_axes(value: torch.Tensor) -> list[int]:
    """The axes that are neither expanded nor of size 1, with the largest stride first."""
    expanded = expanded_axes(value)
    axes = [
        axis
        for axis, size in enumerate(value.shape)
        if axis not in expanded and not statically_known_true(size == 1)
    ]
    return sorted(axes, key=lambda axis: _example_axis(value, axis), reverse=True)


def _example_axis(value: torch.Tensor, axis: int) -> tuple[int, int]:
    """The stride and the size that an axis had in the example."""
    return typical_size(value.stride(axis)), typical_size(value.shape[axis])


def _is_dense(value: torch.Tensor, order: Sequence[int]) -> bool:
    """Whether the tensor is dense at every size, with its axes in this order."""
    sizes = [value.shape[axis] for axis in order]
    return all(
        statically_known_true(sizes[place] == 1)
        or statically_known_true(value.stride(axis) == math.prod(sizes[place + 1 :]))
        for place, axis in enumerate(order)
    )


def is_plain(example: torch.Tensor) -> bool:
    """Whether a fake tensor's example was dense with offset 0, like a copy from `in_order`."""
    step = 1
    for stride, size in sorted(_example_axis(example, axis) for axis in range(example.dim())):
        if size > 1 and stride != step:
            return False
        step *= size
    return typical_size(example.storage_offset()) == 0


def fixed_addressing(example: torch.Tensor) -> tuple[int | None, ...]:
    """The offset and strides of a fake tensor, with None for those that are dynamic."""
    return tuple(n if isinstance(n, int) else None for n in addressing(example))


def addressing(tensor: torch.Tensor) -> tuple[Any, ...]:
    """The storage offset, followed by the strides."""
    return tensor.storage_offset(), *tensor.stride()


def in_order(tensor: torch.Tensor, order: tuple[int, ...] | None) -> torch.Tensor:
    """The tensor if it is dense with its axes in this order, or else a copy that is."""
    if tensor.layout is not torch.strided:
        return tensor
    if order is None or len(order) != tensor.dim():
        return tensor.contiguous()
    permuted = tensor.permute(order)
    if permuted.is_contiguous():
        return tensor
    return permuted.contiguous().permute([order.index(axis) for axis in range(len(order))])


def may_overlap_itself(axes: Iterable[tuple[int, int]]) -> bool:
    """Whether a tensor with these `(stride, size)` pairs may hold one element twice.

    That is so after `expand`, and after `unfold` with windows that overlap.
    """
    reach = 0
    for stride, size in sorted(axis for axis in axes if axis[1] > 1):
        if stride <= reach:
            return True
        reach += stride * (size - 1)
    return False
