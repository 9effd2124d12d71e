"""The identity of a tensor's memory."""

from collections.abc import Hashable

import torch

_is_alias_of = vars(torch._C)["_is_alias_of"]


def storage_key(value: object) -> int:
    """A number that two live values have in common when they are backed by the same memory."""
    if isinstance(value, torch.Tensor) and torch._C._has_storage(value):
        return int(value.untyped_storage()._cdata)
    return id(value)


def shares_storage(value: object, tensors: list[torch.Tensor]) -> bool:
    """Whether one of the tensors is backed by the value's memory. It is quicker than their keys."""
    if isinstance(value, torch.Tensor) and torch._C._has_storage(value):
        for tensor in tensors:
            if torch._C._has_storage(tensor) and _is_alias_of(value, tensor):
                return True
    return False


def storage_use_count(value: object) -> int:
    """A number that grows by one with each tensor that comes to use the value's memory."""
    if isinstance(value, torch.Tensor) and torch._C._has_storage(value):
        return int(torch._C._storage_Use_Count(storage_key(value)))
    return 0


def view_key(value: object) -> Hashable:
    """What two live values have in common when they are the same elements of the same memory."""
    if not isinstance(value, torch.Tensor) or value.layout is not torch.strided:
        return id(value)
    return storage_key(value), value.dtype, value.shape, value.stride(), value.storage_offset()
