"""The module behind the wrapper that `torch.compile` returns."""

import torch


def uncompiled(module: torch.nn.Module) -> torch.nn.Module:
    """The module that was given to `torch.compile`, or `module` itself if it is no such wrapper."""
    original = module._modules.get("_orig_mod")
    return module if original is None else original
