"""Checking and copying the example inputs before they are traced.

torch records accidents of the examples in the program. It treats a tensor that is given twice as
one input, and adds guards on the tensor that a view was taken from. Copies have neither problem.
"""

from __future__ import annotations

import dataclasses
from typing import Any, TypeVar

import torch

from exportkit._errors import InputError
from exportkit._torch.trees.pytree import pytree

Tree = TypeVar("Tree")


def independent_copy(examples: Tree) -> Tree:
    """The same values and structure, with each tensor copied to memory of its own."""
    copy: Tree = pytree.tree_map_only(torch.Tensor, _copy, examples)
    return copy


def refuse_unregistered(arguments: dict[str, Any]) -> None:
    """Raise `InputError` if an argument holds a dataclass that is not a pytree node."""
    for name, argument in arguments.items():
        for path, leaf in pytree.tree_leaves_with_path(argument):
            if dataclasses.is_dataclass(leaf) and not _torch_takes(leaf):
                raise InputError(
                    f"{name}{pytree.keystr(path)} is a {type(leaf).__name__}, which is not "
                    "registered; decorate that class with exportkit.register_dataclass"
                )


def _torch_takes(leaf: object) -> bool:
    """Whether torch has its own handling for this dataclass, so that it needs no registration."""
    return isinstance(leaf, torch.nn.Module) or type(leaf).__module__.startswith("torch.")


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    copy = tensor.detach().clone(memory_format=_memory_format(tensor))
    if type(tensor) is torch.Tensor:
        vars(copy).update(vars(tensor))  # `mark_dynamic` stores its marks as attributes.
    return copy.requires_grad_(tensor.requires_grad)


def _memory_format(tensor: torch.Tensor) -> torch.memory_format:
    """Keep channels-last, which users choose on purpose. Any other strides become contiguous."""
    if tensor.layout is not torch.strided or tensor.is_nested:
        return torch.preserve_format
    for candidate in (torch.contiguous_format, torch.channels_last, torch.channels_last_3d):
        if tensor.is_contiguous(memory_format=candidate):
            return candidate
    return torch.contiguous_format
