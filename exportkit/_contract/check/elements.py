"""Holding the elements of tensors to their limits, with one pass over each tensor."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import torch

from exportkit._contract.elements import bad_element, stretch_of
from exportkit._contract.limits.ops import INTEGERS
from exportkit._contract.spec import ElementLimit
from exportkit._errors import Violation
from exportkit._torch.modes import has_values

ElementTest: TypeAlias = tuple[torch.Tensor, float, float, ElementLimit]
"""A tensor, the least and the greatest value that it may hold, and the limit that gave those."""

_Piece: TypeAlias = tuple[torch.Tensor, float, float]

_INTEGER_DTYPES = {getattr(torch, name) for name in INTEGERS}
_INDEX_DTYPES = (torch.int64, torch.int32)


def all_within(*tests: ElementTest) -> bool:
    """Whether every test passes. All the tensors on one accelerator cost one synchronization."""
    waiting: list[_Piece] = []
    for tensor, low, high, limit in tests:
        if limit.is_plain and tensor.is_cpu and tensor.dtype in _INDEX_DTYPES:
            if tensor.layout is torch.strided and has_values(tensor) and tensor.numel():
                least, most = torch.aminmax(tensor)
                if least.item() < low or most.item() > high:
                    return False
        elif _is_readable(tensor):
            waiting += _pieces(tensor, low, high, limit)
    return not waiting or _are_within(waiting)


def violation(
    tensor: torch.Tensor, low: float, high: float, limit: ElementLimit
) -> Violation | None:
    """The first element that breaks the limit, if one does."""
    if all_within((tensor, low, high, limit)):
        return None
    values, low = tensor.detach().long(), _least(tensor, low)
    part = stretch_of(values, limit)
    bad = torch.zeros(values.shape, dtype=torch.bool, device=values.device)
    least, most = INTEGERS["int64"]
    outside = (part < min(max(low, least), most)) | (part > max(min(high, most), least))
    if limit.ignore_index is not None:
        outside &= part != limit.ignore_index
    stretch_of(bad, limit).copy_(outside)
    if not (is_outside := bool(bad.any())):
        if not limit.offsets:
            return None
        flat = values.flatten()
        bad = torch.cat([flat[:1] != 0, flat[1:] < flat[:-1]]).view(values.shape)
    position = bad.nonzero()[0].tolist()
    value = int(tensor[tuple(position)].item())
    return bad_element(limit, (low, high), position, value, is_outside)


def _is_readable(tensor: torch.Tensor) -> bool:
    """A tensor of another dtype or layout than the contract's is reported for that instead."""
    is_plain = tensor.dtype in _INTEGER_DTYPES and tensor.layout is torch.strided
    return is_plain and has_values(tensor) and tensor.numel() > 0


def _least(tensor: torch.Tensor, low: float) -> float:
    """Elements are compared as int64, in which the upper half of uint64 is negative."""
    return max(low, 0) if tensor.dtype is torch.uint64 else low


def _pieces(tensor: torch.Tensor, low: float, high: float, limit: ElementLimit) -> Iterator[_Piece]:
    """Tensors whose plain bounds together say what the limit does."""
    part, low = stretch_of(tensor, limit), _least(tensor, low)
    part = part if part.dtype in _INDEX_DTYPES and limit.ignore_index is None else part.long()
    if limit.offsets:
        flat = part.flatten()
        yield flat[:1], 0, 0
        yield flat.diff(), 0, math.inf
    if limit.ignore_index is not None:
        part = part.masked_fill(part == limit.ignore_index, max(low, min(high, 0)))
    yield part, low, high


def _are_within(pieces: Sequence[_Piece]) -> bool:
    by_device: dict[torch.device, list[_Piece]] = defaultdict(list)
    for piece in pieces:
        if piece[0].numel():
            by_device[piece[0].device].append(piece)
    for group in by_device.values():
        ends = torch.stack([end for tensor, _, _ in group for end in torch.aminmax(tensor)])
        for (_, low, high), (least, most) in zip(group, ends.view(-1, 2).tolist(), strict=True):
            if least < low or most > high:
                return False
    return True
