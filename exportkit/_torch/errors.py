"""What torch's exceptions say only in an undocumented attribute, or in their text."""

from __future__ import annotations

import torch


def cause_of(error: BaseException) -> BaseException | None:
    """The exception that led to this one. `torch.compile` keeps a back end's in an attribute."""
    inner = getattr(error, "inner_exception", None)
    return inner if isinstance(inner, BaseException) else error.__cause__


def is_out_of_memory(error: RuntimeError) -> bool:
    """Whether an allocation failed. On the CPU, torch raises a plain `RuntimeError` for that."""
    return isinstance(error, torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error)
