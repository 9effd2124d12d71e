"""A tensor's memory: its identity, the writes to it, and the tensors that a subclass wraps."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator
from functools import partial
from itertools import chain
from typing import Any

import torch

from exportkit._torch import private_names

with private_names():
    from torch._subclasses.fake_tensor import FakeTensor
    from torch.utils._python_dispatch import is_traceable_wrapper_subclass

_is_alias_of = vars(torch._C)["_is_alias_of"]


def storage_key(value: object) -> int:
    """A number that two live values have in common when they are backed by the same memory."""
    if isinstance(value, torch.Tensor) and torch._C._has_storage(value):
        return int(value.untyped_storage()._cdata)
    return id(value)


def storages_of(tensor: torch.Tensor) -> list[torch.UntypedStorage]:
    """The storage of a dense tensor, or nothing for a tensor that has no memory of its own."""
    is_wrapper = is_traceable_wrapper_subclass(tensor) or isinstance(tensor, FakeTensor)
    if is_wrapper or tensor.is_meta or tensor.layout != torch.strided:
        return []
    return [tensor.untyped_storage()]


def shares_storage(value: object, tensors: list[torch.Tensor]) -> bool:
    """Whether one of the tensors has the value's storage. This is quicker than `storage_key`."""
    if isinstance(value, torch.Tensor) and torch._C._has_storage(value):
        for tensor in tensors:
            if torch._C._has_storage(tensor) and _is_alias_of(value, tensor):
                return True
    return False


def is_tied(value: object, *groups: Iterable[Any]) -> bool:
    """Whether `value`, which is in one of the groups, shares its memory with another member."""
    if isinstance(value, torch.Tensor) and torch._C._has_storage(value):
        storage = value.untyped_storage()
        # `value` and `storage` are two users. Without a third, no other tensor is a view of it.
        if torch._C._storage_Use_Count(storage._cdata) > 2:
            dense = filter(torch._C._has_storage, filter(torch.is_tensor, chain(*groups)))
            return sum(map(partial(_is_alias_of, value), dense)) > 1
    return len([None for group in groups for other in group if other is value]) > 1


def view_key(value: object) -> Hashable:
    """A key that is equal for two live values if they are the same view of the same memory."""
    if not isinstance(value, torch.Tensor) or value.layout is not torch.strided:
        return id(value)
    return storage_key(value), value.dtype, value.shape, value.stride(), value.storage_offset()


def write_count(tensor: torch.Tensor) -> int:
    """How often a tensor was written in place.

    torch does not count writes through `.data` or NumPy, nor any to an inference tensor.
    """
    return 0 if tensor.is_inference() else tensor._version


def inner_tensors(value: Any) -> Iterator[tuple[tuple[str, ...], torch.Tensor]]:
    """Each tensor that a subclass wraps, at any depth, with the attributes that lead to it."""
    if isinstance(value, torch.Tensor) and hasattr(value, "__tensor_flatten__"):
        for name in value.__tensor_flatten__()[0]:
            if isinstance(inner := getattr(value, name), torch.Tensor):
                yield (name,), inner
                yield from (((name, *path), tensor) for path, tensor in inner_tensors(inner))
