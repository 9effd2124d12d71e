"""Seeing whether a weight has been written, without reading it.

A tensor's version counter misses a write through `.data`, and an inference tensor has none. So the
weight's memory is marked copy-on-write instead. It has no other owner, so nothing is ever copied:
torch only takes the mark off as soon as anything asks for the memory in order to write it.
"""

from __future__ import annotations

import threading
from weakref import WeakKeyDictionary

import torch

from exportkit._torch import private_names

with private_names():
    from torch import _lazy_clone
    from torch._C import _is_cow_tensor  # type: ignore[attr-defined]

_LOCK = threading.Lock()
_WRITES: WeakKeyDictionary[torch.UntypedStorage, list[int]] = WeakKeyDictionary()
"""How often each storage has been marked. A new mark must not hide a write from other watches."""


def can_watch(weight: torch.Tensor) -> bool:
    """It is false for memory that torch does not own, such as NumPy's or a mapped file's."""
    try:
        WeightWatch(weight)
    except RuntimeError:
        return False
    return True


class WeightWatch:
    """Making it raises `RuntimeError` if the weight cannot be watched."""

    def __init__(self, weight: torch.Tensor) -> None:
        self._weight = weight.detach()
        with _LOCK:
            self._marks = _WRITES.setdefault(weight.untyped_storage(), [0])
            if not _is_cow_tensor(weight):
                self._marks[0] += 1
                _lazy_clone(self._weight)
            self._mark = self._marks[0]

    def is_unchanged(self, weight: torch.Tensor) -> bool:
        """Whether this is the same view of the same memory, and nothing has written to that."""
        return (
            weight.is_cpu
            and weight.dtype is self._weight.dtype
            and weight.layout is torch.strided
            and _is_cow_tensor(weight)
            and self._marks[0] == self._mark
            and weight.is_set_to(self._weight)
        )
