"""The tensors inside a wrapper subclass."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch


def inner_tensors(value: Any) -> Iterator[tuple[tuple[str, ...], torch.Tensor]]:
    """Each tensor that a subclass wraps, at any depth, with the attributes that lead to it."""
    if isinstance(value, torch.Tensor) and hasattr(value, "__tensor_flatten__"):
        for name in value.__tensor_flatten__()[0]:
            if isinstance(inner := getattr(value, name), torch.Tensor):
                yield (name,), inner
                yield from (((name, *path), tensor) for path, tensor in inner_tensors(inner))
