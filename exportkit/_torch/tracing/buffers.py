"""Tracing a model that fills a buffer on first use."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from exportkit._torch import private_names

with private_names():
    from torch.nn.modules.module import _global_buffer_registration_hooks as _hooks


@contextmanager
def with_lazy_buffers(model: torch.nn.Module) -> Iterator[None]:
    """Trace a buffer that starts as None as an ordinary value, which each call computes.

    When the model assigns to one of its own buffers, torch (2.10 to 2.16) copies the value to the
    placeholder at that buffer's position. A buffer that is None has no placeholder, so the value
    goes into another buffer or into an input. The caller must restore the model afterwards.
    """
    buffers, users_hooks = model._buffers, set(_hooks)
    filled = {name for name, value in buffers.items() if value is not None}
    for name in [name for name in buffers if name not in filled]:
        buffers[name] = buffers.pop(name)  # At the end, it shifts no other buffer.

    def hide_lazy_buffers(*_: Any) -> None:
        for key in _hooks.keys() - users_hooks:

            def hook(module: Any, name: str, value: Any, torchs: Any = _hooks[key]) -> Any:
                is_lazy = module._buffers is model._buffers and name not in filled
                return value if is_lazy else torchs(module, name, value)

            _hooks[key] = hook

    def empty_lazy_buffers(*_: Any) -> None:
        model._buffers.update(dict.fromkeys(model._buffers.keys() - filled))

    with (
        model.register_forward_pre_hook(hide_lazy_buffers, prepend=True),
        model.register_forward_hook(empty_lazy_buffers),
    ):
        yield
