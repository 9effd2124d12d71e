"""Fake tensors and the modes that own them."""

from __future__ import annotations

from weakref import WeakValueDictionary

import torch
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from exportkit._torch import private_names

with private_names():
    from torch._subclasses.fake_tensor import (
        FakeTensorMode,
        maybe_get_fake_mode,
        unset_fake_temporarily,
    )

__all__ = ["FakeTensorMode", "fake_like", "fake_mode_of", "mode_for", "unset_fake_temporarily"]

_MODES: WeakValueDictionary[int, FakeTensorMode] = WeakValueDictionary()


def fake_mode_of(value: object) -> FakeTensorMode | None:
    """The mode of a fake tensor, even one inside a wrapper, or None for anything else."""
    return maybe_get_fake_mode(value) if isinstance(value, torch.Tensor) else None


def mode_for(shape_env: ShapeEnv) -> FakeTensorMode:
    """A mode over this environment, the same one for as long as anything uses it."""
    return _MODES.setdefault(id(shape_env), FakeTensorMode(shape_env=shape_env))


def fake_like(tensor: torch.Tensor, mode: FakeTensorMode) -> torch.Tensor:
    """A fake of `tensor` with static shapes, which adds no symbol to the mode's environment."""
    # A mode remembers the tensors that it has faked, with the dynamic sizes that they had then.
    with unset_fake_temporarily():
        fresh = tensor.detach()
        if isinstance(tensor, torch.nn.Parameter):
            fresh = torch.nn.Parameter(fresh, tensor.requires_grad)
        return mode.from_tensor(fresh, static_shapes=True)
