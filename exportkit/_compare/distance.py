"""How far one tensor is from another, as a share of its size."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch

from exportkit._tensors.compare import flat_values

# Attention masks are filled with numbers from -10,000 down, which say nothing about the others.
_MASK_FILL = -1e4
# The largest float32 rounds to infinity in the narrower types, and stands for it in masks.
_AS_GOOD_AS_INFINITE = 1e30


class Distance(NamedTuple):
    """Two summaries of the elements' errors.

    An element's error is `|actual - expected| / (|expected| + mean |expected|)`.

    Attributes:
        peak: The largest, which shows a fault in a single element.
        rms: The root mean square, which shows a small fault in all of them.
    """

    peak: float
    rms: float


EQUAL = Distance(0.0, 0.0)
INFINITE = Distance(math.inf, math.inf)
_LEAST = Distance(2.0**-53, 2.0**-53)


def worst(distances: Iterable[Distance]) -> Distance:
    """The largest of each summary."""
    return Distance(*map(max, zip(EQUAL, EQUAL, *distances, strict=True)))


def distance(actual: torch.Tensor, expected: torch.Tensor, *, finite: bool = False) -> Distance:
    """How far `actual` is from `expected`.

    The distance is infinite if the shapes differ, or if a NaN or an infinity is on one side only.
    With `finite`, such elements are left out instead.
    """
    if actual.shape != expected.shape:
        return INFINITE
    got, wanted = _numbers(actual), _numbers(expected)
    if torch.equal(got, wanted):
        # Two large integers that differ may round to the same float.
        large = actual.dtype == expected.dtype == torch.int64
        same = not large or torch.equal(actual.to_dense().cpu(), expected.to_dense().cpu())
        return EQUAL if same else _LEAST
    if wanted.is_floating_point() and not (got.abs() + wanted.abs()).max() < _AS_GOOD_AS_INFINITE:
        got, wanted = (
            x.where(~(x.abs() > _AS_GOOD_AS_INFINITE), x * math.inf) for x in (got, wanted)
        )
    both = got.isfinite() & wanted.isfinite()
    if not both.all():
        if not finite and not torch.isclose(got, wanted, equal_nan=True)[~both].all():
            return INFINITE
        got, wanted = got[both], wanted[both]
    gaps, sizes = (got - wanted).abs(), wanted.abs()
    if not gaps.any():
        return EQUAL
    typical = sizes[wanted.real > _MASK_FILL].mean().nan_to_num()
    sizes = sizes + (typical if typical > 0 else gaps.max())
    errors = (gaps / sizes).double()
    return Distance(errors.max().item(), errors.square().mean().sqrt().item())


def _numbers(tensor: torch.Tensor) -> torch.Tensor:
    """The elements, in a floating type that holds them and in which they can be subtracted."""
    tensor = flat_values(tensor).cpu()
    if tensor.is_complex():
        return tensor.to(torch.complex128)
    return (
        tensor.float() if tensor.is_floating_point() and tensor.itemsize <= 4 else tensor.double()
    )
