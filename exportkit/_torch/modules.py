"""Where an `nn.Module` keeps its attributes and hooks, and how `to` reaches its tensors."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import nn
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm
from typing_extensions import Self

Conversion: TypeAlias = Callable[[torch.Tensor], torch.Tensor]
"""What `to`, `cuda`, `half`, `to_empty` or `share_memory` does to one tensor."""

WEIGHT_HOOKS = (BasePruningMethod, SpectralNorm, WeightNorm)
"""The hooks that compute a layer's weight before its call, and do not look at its inputs."""


class Convertible(nn.Module):
    """A module that implements `to`, `half` and the like itself, in `_exportkit_convert`."""

    def _exportkit_convert(self, conversion: Conversion, recurse: bool) -> None:
        raise NotImplementedError

    def _apply(self, fn: Conversion, recurse: bool = True) -> Self:
        self._exportkit_convert(fn, recurse)
        return self


def convert_(module: nn.Module, conversion: Conversion) -> None:
    """Convert a module's tensors in place, as `to` does."""
    module._apply(conversion)


def holder_of(module: nn.Module, name: str) -> dict[str, Any]:
    """The dictionary that holds an attribute of a module, or would hold a new plain attribute.

    `to`, `load_state_dict` and `torch.func.functional_call` all update it in place.
    """
    holders: tuple[dict[str, Any], ...] = (module._parameters, module._buffers, module._modules)
    return next((holder for holder in holders if name in holder), vars(module))


def own_tensors(module: nn.Module) -> dict[str, torch.Tensor]:
    """The parameters and buffers of the module itself, under each of their names."""
    tensors = {**module._parameters, **module._buffers}
    return {name: tensor for name, tensor in tensors.items() if tensor is not None}


def share_tensors_(source: nn.Module, target: nn.Module) -> None:
    """Give `target` the very tables in which `source` keeps its own parameters and buffers."""
    target._parameters, target._buffers = source._parameters, source._buffers
    target._non_persistent_buffers_set = source._non_persistent_buffers_set


def share_children_(source: nn.Module, target: nn.Module) -> None:
    """Give `target` the very table in which `source` keeps its submodules."""
    target._modules = source._modules


def with_tensors(root: nn.Module, replacements: Mapping[int, Any]) -> nn.Module:
    """A copy of a module tree in which each tensor is replaced, by its `id`. Ties are kept."""
    copies = {module: copy.copy(module) for module in root.modules()}
    for old, new in copies.items():
        for table in ("_parameters", "_buffers"):
            tensors = vars(old)[table].items()
            vars(new)[table] = {name: replacements.get(id(x), x) for name, x in tensors}
        new._modules = {name: x if x is None else copies[x] for name, x in old._modules.items()}
    return copies[root]


def hooks_of(module: nn.Module) -> list[Any]:
    """The hooks that a call of the module runs, in the forward pass and then in the backward."""
    tables = (
        module._forward_pre_hooks,
        module._forward_hooks,
        module._backward_pre_hooks,
        module._backward_hooks,
    )
    return [hook for table in tables for hook in table.values()]


def read_quickly(
    root: nn.Module, steps: Sequence[tuple[int, str]], places: Sequence[tuple[int, str]], cls: type
) -> list[Any] | None:
    """Read parameters and buffers straight from the modules' tables, which beats `getattr`.

    Args:
        steps: Each submodule as (its parent's number, its name). The root has the number 0.
        places: Each tensor as (its owner's number, its name).
        cls: The class of every submodule.

    Returns:
        The tensors in the order of `places`. The result is None if `getattr` might find something
        else: a name is missing, or a submodule has another class or a pre-hook.
    """
    owners: list[Any] = [root]
    values = []
    try:
        for parent, name in steps:
            owner = owners[parent]._modules[name]
            if type(owner) is not cls or owner._forward_pre_hooks:  # type: ignore[attr-defined]
                return None
            owners.append(owner)
        for number, name in places:
            table = owners[number]._parameters
            values.append(table[name] if name in table else owners[number]._buffers[name])
    except KeyError:
        return None
    return values


def uncompiled(module: torch.nn.Module) -> torch.nn.Module:
    """The module that was given to `torch.compile`, or `module` itself if it is no such wrapper."""
    original: torch.nn.Module = getattr(module, "_orig_mod", module)
    return original
