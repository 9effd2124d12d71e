"""The identity of a tensor's memory."""

import torch


def storage_key(value: object) -> int:
    """A number that two live values have in common when they are backed by the same memory."""
    if isinstance(value, torch.Tensor) and torch._C._has_storage(value):
        return int(value.untyped_storage()._cdata)
    return id(value)
