"""How tensors lie in memory: the order of their axes, and whether two overlap."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import torch


def axis_order(example: torch.Tensor) -> tuple[int, ...] | None:
    """The axes of a fake tensor from outermost to innermost in memory; None if that is 0, 1, 2...

    Axes of size 1 and broadcast axes have no place of their own, so they stay where they are.
    """
    sizes, strides = [*map(_example_value, example.shape)], [*map(_example_value, example.stride())]
    placed = [axis for axis in range(example.dim()) if sizes[axis] != 1 and strides[axis] != 0]
    moved = dict(zip(placed, sorted(placed, key=lambda axis: -strides[axis]), strict=True))
    order = tuple(moved.get(axis, axis) for axis in range(example.dim()))
    return None if order == tuple(range(example.dim())) else order


def _example_value(size: Any) -> int:
    if isinstance(size, int):
        return size
    if size.node.hint is not None:
        return int(size.node.hint)
    # Reading `size` itself would add a guard. Any sizes above 1 give the same order.
    return int(size.node.expr.subs(dict.fromkeys(size.node.expr.free_symbols, 64)))


def is_plain(example: torch.Tensor) -> bool:
    """Whether a fake tensor fills its memory from the start, as what `in_order` copies does."""
    step = 1
    axes = zip(
        map(_example_value, example.stride()), map(_example_value, example.shape), strict=True
    )
    for stride, size in sorted(axes):
        if size > 1 and stride != step:
            return False
        step *= size
    return _example_value(example.storage_offset()) == 0


def fixed_addressing(example: torch.Tensor) -> tuple[int | None, ...]:
    """The offset and strides of a fake tensor, with None for those that are dynamic."""
    return tuple(n if isinstance(n, int) else None for n in addressing(example))


def addressing(tensor: torch.Tensor) -> tuple[Any, ...]:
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


def overlapping(
    tensors: Mapping[int, torch.Tensor], written: Collection[int]
) -> Iterator[tuple[int, int]]:
    """The keys of each pair of tensors that share a byte, of which the first is in `written`."""
    spans = sorted((*_span(tensor), key) for key, tensor in tensors.items())
    unfinished: list[tuple[int, int]] = []
    for start, end, key in spans:
        unfinished = [(other_end, other) for other_end, other in unfinished if other_end > start]
        for _, other in unfinished:
            pair = (other, key) if other in written else (key, other)
            if pair[0] in written and _overlap(tensors[key], tensors[other]):
                yield pair
        unfinished.append((end, key))


def overlaps_itself(tensor: torch.Tensor) -> bool:
    """Whether two elements have one address, as in the result of `expand` or `unfold`."""
    axes = list(zip(tensor.stride(), tensor.shape, strict=True))
    if tensor.numel() == 0 or not may_overlap_itself(axes):
        return False
    last = sum(step * (size - 1) for step, size in axes)
    used = torch.zeros(last + 1, dtype=torch.bool, device="cpu")
    used.as_strided(tensor.shape, tensor.stride()).fill_(True)
    return int(used.sum()) < tensor.numel()


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    """The address of a tensor's first byte and the one after its last; empty if it has none."""
    if tensor.layout is not torch.strided or type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        return 0, 0
    if tensor.is_meta or tensor.numel() == 0:
        return 0, 0
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()


def _overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether two tensors with intersecting spans share a byte. Interleaved slices do not."""
    (first_start, first_end), (second_start, second_end) = _span(first), _span(second)
    start = min(first_start, second_start)
    used = torch.zeros(max(first_end, second_end) - start, dtype=torch.bool, device="cpu")

    def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
        width = tensor.element_size()
        strides = [step * width for step in tensor.stride()]
        return used.as_strided((*tensor.shape, width), (*strides, 1), tensor.data_ptr() - start)

    bytes_of(first).fill_(True)
    return first.device == second.device and bool(bytes_of(second).any())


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
