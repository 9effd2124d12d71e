"""How a call is checked whose arrays are torch's tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from exportkit._contract.check.elements import all_within, violation
from exportkit._contract.check.library import ArrayLibrary
from exportkit._contract.spec import Alias, TensorLeaf
from exportkit._errors import FormatError, UnsupportedError
from exportkit._formats import constants

# The symbolic types let a checked module be traced again.
NUMBER_TYPES: dict[str, tuple[type, ...]] = {
    "int": (int, torch.SymInt),
    "float": (float, torch.SymFloat),
    "bool": (bool, torch.SymBool),
}


def torch_value(kind: str, name: str) -> Any:
    """The dtype, layout or device of this name, as a real tensor would report it."""
    if kind == "device" and name.startswith(("cpu:", "meta:")):
        name = name.partition(":")[0]  # A fake tensor keeps the index that a real one drops.
    try:
        return constants.decode({kind: name})
    except FormatError as error:
        raise UnsupportedError(f"the contract cannot be checked here: {error}") from None


def has_strides(tensor: torch.Tensor, strides: Sequence[int | None]) -> bool:
    """Strides of axes of size 1, and of empty tensors, mean nothing and may be anything."""
    return tensor.numel() == 0 or all(
        wanted is None or size == 1 or actual == wanted
        for size, actual, wanted in zip(tensor.shape, tensor.stride(), strides, strict=True)
    )


def can_stand_for(first: torch.Tensor, second: torch.Tensor, alias: Alias) -> bool:
    """Whether a graph that reads only one of two tensors is right for both."""
    if first is second:
        return True
    if (first.shape, first.dtype, first.device) != (second.shape, second.dtype, second.device):
        return False
    if first.is_meta:
        return True
    if alias.mutated:
        return first.is_set_to(second)
    first, second = first.detach().to_dense(), second.detach().to_dense()
    return bool(((first == second) | ((first != first) & (second != second))).all())


def filled(leaf: TensorLeaf, shape: Sequence[int], value: int) -> torch.Tensor:
    dtype, device = torch_value("dtype", leaf.dtype), torch_value("device", leaf.device)
    return torch.full(shape, value, dtype=dtype, device=device)


TENSORS = ArrayLibrary(
    array=torch.Tensor,
    number_types=NUMBER_TYPES,
    attributes=("dtype", "device", "layout"),
    value_of=torch_value,
    has_strides=has_strides,
    all_within=all_within,
    violation=violation,
    can_stand_for=can_stand_for,
    filled=filled,
    is_traced=torch.compiler.is_dynamo_compiling,
    to_convert="torch.as_tensor",
)
