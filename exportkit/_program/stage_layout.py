"""How a fake tensor lies in memory, read without adding a guard to its shape environment."""

from __future__ import annotations

import math

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true


def example_size(size: int | torch.SymInt) -> int:
    """A size as it was in the program's example."""
    return size if isinstance(size, int) else int(size.node.hint)


def is_contiguous(value: torch.Tensor) -> bool:
    """Whether a tensor is contiguous at every size."""
    return all(
        statically_known_true(size == 1)
        or statically_known_true(value.stride(axis) == math.prod(value.shape[axis + 1 :]))
        for axis, size in enumerate(value.shape)
    )


def memory_order(value: torch.Tensor) -> list[int] | None:
    """The axes from outermost in memory to innermost, or None if that is their own order."""
    steps = {
        axis: example_size(step)
        for axis, (size, step) in enumerate(zip(value.shape, value.stride(), strict=True))
        if example_size(size) != 1 and example_size(step) != 0
    }
    order = sorted(steps, key=lambda axis: -steps[axis])
    if order == list(steps):
        return None
    return [*(axis for axis in range(value.dim()) if axis not in steps), *order]
