"""Seeing whether a weight has been written, without reading all of it in every call.

torch counts the writes to a tensor, but not those through `.data` or NumPy, nor any to an inference
tensor. So a watch also compares a sample of the elements in each call, and goes through the rest a
block at a time.
"""

from __future__ import annotations

import itertools
import warnings

import torch

from exportkit._torch.storage import write_count

ALWAYS_READ = 4096
"""A weight with at most this many elements is compared in full in every call."""

SAMPLES = 64
BLOCKS = 16
CALLS_PER_BLOCK = 16

# Each watch starts at another point, so that they do not all read a block in the same call.
_starts = itertools.cycle(range(CALLS_PER_BLOCK))

_BITS = {2: torch.int16, 4: torch.int32}


class WeightWatch:
    """Watches a weight of 2 or 4 bytes an element that has no gaps. It never changes the weight."""

    def __init__(self, weight: torch.Tensor) -> None:
        self._weight, self._writes = weight.detach(), write_count(weight)
        self._calls = next(_starts)
        count = weight.numel()
        bits = self._weight.as_strided((count,), (1,)).view(_BITS[weight.element_size()])
        # An odd step does not keep to one column of a matrix whose width is even.
        self._sample = bits if count <= ALWAYS_READ else bits[:: count // SAMPLES | 1]
        self._expected = self._sample.clone()
        self._blocks = bits.chunk(BLOCKS) if count > ALWAYS_READ else ()
        self._sums = [_checksum(block) for block in self._blocks]

    def is_unchanged(self, weight: torch.Tensor) -> bool:
        """Whether this is the same view of the same memory, and no write to it has been seen."""
        own = self._weight
        is_same = weight.is_cpu and weight.dtype is own.dtype and weight.layout is torch.strided
        return (
            is_same
            and weight.is_set_to(own)
            and write_count(weight) == self._writes
            and weight.untyped_storage().nbytes() >= own.nbytes  # Offloading frees the memory.
            and torch.equal(self._sample, self._expected)
            and self._next_block_is_unchanged()
        )

    def _next_block_is_unchanged(self) -> bool:
        self._calls += 1
        turn, wait = divmod(self._calls, CALLS_PER_BLOCK)
        if wait or not self._blocks:
            return True
        index = turn % len(self._blocks)
        if _checksum(self._blocks[index]) == self._sums[index]:
            return True
        warnings.warn(
            "a packed weight was written in part, and recent calls may have used its old values; "
            "torch does not count a write through .data or NumPy, or to a weight that was made in "
            "inference mode, so make it outside that mode and write to it under torch.no_grad()",
            RuntimeWarning,
            stacklevel=1,
        )
        return False


def _checksum(bits: torch.Tensor) -> int:
    """The sum of the running sums, which unlike a plain sum changes when elements trade places."""
    return int(bits.cumsum(0).sum())
