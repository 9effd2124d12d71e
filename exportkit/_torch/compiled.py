"""The module behind the wrapper that `torch.compile` returns."""

import torch


def uncompiled(module: torch.nn.Module) -> torch.nn.Module:
    """The module that was given to `torch.compile`, or `module` itself if it is no such wrapper."""
    original: torch.nn.Module = getattr(module, "_orig_mod", module)
    return original
