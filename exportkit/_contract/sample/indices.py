"""Bringing the values of an integer input inside the limits that indexing puts on them."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from exportkit._contract.elements import is_overflow_bound, range_at, stretch_of
from exportkit._contract.spec import ElementLimit
from exportkit._symbolic.search import Sizes

# How many values are drawn next to the only end of a limit.
_NEAR_AN_END = 8


def within_limits(
    tensor: torch.Tensor,
    limits: Sequence[ElementLimit],
    sizes: Sizes,
    generator: torch.Generator,
    *,
    redraw: bool,
    with_ends: bool = True,
) -> torch.Tensor:
    """A tensor like this one that meets the limits.

    Args:
        redraw: Whether to draw every limited element anew, and not only those that break a limit.
        with_ends: Whether to put in the first and the last value of each limit, if there is room.
    """
    if not limits:
        return tensor
    values, dtype = tensor.cpu().long().clone(), torch.iinfo(tensor.dtype)
    lows = torch.full(values.shape, max(dtype.min, 1 - 2**62), device="cpu")
    highs = torch.full(values.shape, min(dtype.max, 2**62 - 1), device="cpu")
    ends = [_drawn_range(limit, sizes, dtype) for limit in limits]
    for limit in limits:  # Stretches may overlap, so each element gets a range of its own.
        low, high = (max(min(end, 2**62), -(2**62)) for end in range_at(limit, sizes))
        stretch_of(lows, limit).clamp_(min=low)
        stretch_of(highs, limit).clamp_(max=high)
    for limit, (low, high) in zip(limits, ends, strict=True):
        part = stretch_of(values, limit)
        drawn = torch.randint(
            low, max(low, high) + 1, part.shape, generator=generator, device="cpu"
        )
        is_kept = (part >= low) & (part <= high) | (part == (limit.ignore_index or low))
        new = drawn if redraw else torch.where(is_kept, part, drawn)
        if with_ends:
            places = torch.randperm(new.numel(), generator=generator, device="cpu")[:2]
            order = torch.randperm(2, generator=generator, device="cpu")[: len(places)]
            new = new.flatten().index_put((places,), torch.tensor([low, high], device="cpu")[order])
        part.copy_(new.view(part.shape))
    ignored, *others = {limit.ignore_index for limit in limits}
    clamped = values.clamp(lows, highs)
    values = clamped if ignored is None or others else clamped.where(values != ignored, ignored)
    if any(limit.offsets for limit in limits):
        values = values.flatten().sort().values.view(values.shape)
        values.view(-1)[:1] = 0
    return values.to(tensor.device, tensor.dtype)


def _drawn_range(limit: ElementLimit, sizes: Sizes, dtype: torch.iinfo) -> tuple[int, int]:
    low, high = range_at(limit, sizes)
    low = -math.inf if is_overflow_bound(limit.min) else low
    high = math.inf if is_overflow_bound(limit.max) else high
    if low == -math.inf:
        low = min(high - _NEAR_AN_END, 0) if high < math.inf else 0
    high = max(low, 0) + _NEAR_AN_END if high == math.inf else high
    return int(max(low, dtype.min, 1 - 2**62)), int(min(high, dtype.max, 2**62 - 1))
