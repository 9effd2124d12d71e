"""Checking and copying the example inputs before they are traced.

torch records accidents of the examples in the program. It treats a tensor that is given twice as
one input, and adds guards on the tensor that a view was taken from. Copies have neither problem.
"""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch

from exportkit._errors import InputError
from exportkit._pytree.fields import REGISTERED
from exportkit._tensors.strides import axis_order, in_order
from exportkit._torch.trees import nodes
from exportkit._torch.trees.pytree import pytree

Tree = TypeVar("Tree")

_FORMATS = (torch.contiguous_format, torch.channels_last, torch.channels_last_3d)
_TAKEN = (torch.Tensor, int, float, str, type(None), enum.Enum, torch.nn.Module, torch.ScriptObject)


def independent_copy(examples: Tree, *, as_they_lie: bool = True) -> Tree:
    """The same values and structure, with each tensor copied to dense memory of its own.

    A copy keeps the order in which the axes lie in memory. Without `as_they_lie` it is contiguous,
    unless it is channels-last.
    """

    def copy(tensor: torch.Tensor) -> torch.Tensor:
        data = tensor.detach().clone(memory_format=_memory_format(tensor, as_they_lie))
        if type(tensor) is torch.Tensor:
            vars(data).update(vars(tensor))  # `mark_dynamic` stores its marks as attributes.
        return data.requires_grad_(tensor.requires_grad)

    copies: Tree = pytree.tree_map_only(torch.Tensor, copy, examples)
    return copies


def _memory_format(tensor: torch.Tensor, as_it_lies: bool) -> torch.memory_format:
    if not _has_strides(tensor):
        return torch.preserve_format
    usual = (form for form in _FORMATS if tensor.is_contiguous(memory_format=form))
    is_kept = as_it_lies and axis_order(tensor) is not None
    return next(usual, torch.preserve_format if is_kept else torch.contiguous_format)


def is_transposed(value: object) -> bool:
    """Whether this is a tensor that is neither contiguous nor channels-last."""
    if not isinstance(value, torch.Tensor) or not _has_strides(value):
        return False
    return not any(value.is_contiguous(memory_format=form) for form in _FORMATS)


def _has_strides(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested


def resized(leaves: Sequence[Any], sizes: Mapping[tuple[int, int | None], int]) -> list[Any]:
    """The leaves with a new size at some `(leaf, axis)`. A tensor is cut, or its values repeat."""
    result = list(leaves)
    for (leaf, axis), size in sizes.items():
        result[leaf] = size if axis is None else _resized(result[leaf], axis, size)
    return result


def _resized(tensor: torch.Tensor, axis: int, size: int) -> torch.Tensor:
    shape = [*tensor.shape[:axis], size, *tensor.shape[axis + 1 :]]
    result = tensor.detach().new_zeros(shape)
    if tensor.numel():
        rows = torch.arange(size, device=tensor.device) % tensor.shape[axis]
        order = axis_order(tensor)
        result = in_order(tensor.detach().index_select(axis, rows), order)
    return result.requires_grad_(tensor.requires_grad)


def refuse_unregistered(arguments: dict[str, Any]) -> None:
    """Raise `InputError` if an argument holds itself, or a dataclass that is not a pytree node."""
    for path, leaf, _ in _leaves(arguments):
        if dataclasses.is_dataclass(leaf) and not _torch_takes(leaf):
            raise InputError(
                f"{path} is a {type(leaf).__name__}, which is not registered; decorate that class "
                "with exportkit.register_dataclass"
            )


def _torch_takes(leaf: object) -> bool:
    """Whether torch has its own handling for this dataclass, so that it needs no registration."""
    return isinstance(leaf, torch.nn.Module) or type(leaf).__module__.startswith("torch.")


def foreign_objects(values: Mapping[str, Any]) -> Iterator[tuple[type, str]]:
    """The class of each leaf that a program may not be able to take or return, and what to do."""
    for path, leaf, owner in _leaves(values):
        if not isinstance(leaf, _TAKEN):
            cls = leaf if isinstance(leaf, type) else type(leaf)
            what = f"the class {cls.__name__}" if cls is leaf else f"a {cls.__name__}"
            way = f"register {cls.__name__} with exportkit.register_class"
            if cls.__module__.partition(".")[0] in ("builtins", "logging", "numpy", "torch"):
                way = "use a tensor, a number or a string"
            if owner is not None:
                way += f", or register {owner[0]} with ignore=[{owner[1]!r}]"
            yield type(leaf), f"{path} is {what}, which a program cannot hold; {way}"


_Owner = tuple[str, Any] | None


def _leaves(values: Mapping[str, Any]) -> Iterator[tuple[str, Any, _Owner]]:
    """Each leaf with its path, and with the innermost class of ours and the field that hold it."""
    inside: dict[int, str] = {}

    def visit(value: Any, path: str, owner: _Owner) -> Iterator[tuple[str, Any, _Owner]]:
        if id(value) in inside:
            way = f"register {owner[0]} with ignore=[{owner[1]!r}]" if owner else "break the cycle"
            raise InputError(f"{path} is {inside[id(value)]} again, so it has no end; {way}")
        if pytree.tree_is_leaf(value):
            yield path, value, owner
            return
        inside[id(value)] = path
        for key, child in nodes.keyed_children(value):
            if type(value) in REGISTERED:
                owner = type(value).__name__, nodes.label_of(key, None)
            yield from visit(child, f"{path}{key}", owner)
        del inside[id(value)]

    for name, value in values.items():
        yield from visit(value, name, None)
