"""Example inputs that teach the tracer nothing that ordinary inputs lack."""

from __future__ import annotations

import dataclasses
from typing import Any, TypeVar

import torch

from exportkit._errors import InputError
from exportkit._torch.trees.pytree import pytree

Tree = TypeVar("Tree")


def independent_copy(examples: Tree) -> Tree:
    """The same values, with each tensor in memory of its own.

    torch traces one tensor given twice as a single input, and guards on the base of a view.
    """
    copy: Tree = pytree.tree_map_only(torch.Tensor, _copy, examples)
    return copy


def refuse_unregistered(arguments: dict[str, Any]) -> None:
    """Raise `InputError` if an argument holds a dataclass that is no pytree node."""
    for name, argument in arguments.items():
        for path, leaf in pytree.tree_leaves_with_path(argument):
            if dataclasses.is_dataclass(leaf) and not _torch_takes(leaf):
                raise InputError(
                    f"{name}{pytree.keystr(path)} is a {type(leaf).__name__}, which is not "
                    "registered; decorate that class with exportkit.register_dataclass"
                )


def _torch_takes(leaf: object) -> bool:
    return isinstance(leaf, torch.nn.Module) or type(leaf).__module__.startswith("torch.")


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    copy = tensor.detach().clone(memory_format=_memory_format(tensor))
    if type(tensor) is torch.Tensor:
        vars(copy).update(vars(tensor))  # The marks of `torch._dynamo.mark_dynamic`.
    return copy.requires_grad_(tensor.requires_grad)


def _memory_format(tensor: torch.Tensor) -> torch.memory_format:
    """Channels-last is a choice, and is kept. Other strides come from how an example was made."""
    if tensor.layout is not torch.strided or tensor.is_nested:
        return torch.preserve_format
    for candidate in (torch.contiguous_format, torch.channels_last, torch.channels_last_3d):
        if tensor.is_contiguous(memory_format=candidate):
            return candidate
    return torch.contiguous_format
