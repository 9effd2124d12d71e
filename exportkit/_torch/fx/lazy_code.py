"""Generating a graph module's code when it is next needed, so that many edits pay for it once."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from torch.fx import GraphModule


def recompile_later_(module: GraphModule) -> None:
    """Have `forward` and `code` follow the graph as it is when one of them is next read.

    Each graph module has a class of its own. `recompile` puts a new `forward` on that class and a
    new `_code` on the module, which replaces the first stand-in and hides the second.
    """
    for name in ("forward", "_code"):
        setattr(type(module), name, _Stale(module, name))
    vars(module).pop("_code", None)
    for name, method in _PICKLERS.items():
        setattr(type(module), name, method)


def _pickler(name: str) -> Callable[..., Any]:
    """fx's method of this name saves the `_code` that it finds before it calls `recompile`."""

    def pickle(module: GraphModule, *args: Any) -> Any:
        module.recompile()
        return getattr(super(type(module), module), name)(*args)

    return pickle


_PICKLERS = {name: _pickler(name) for name in ("__reduce__", "__reduce_package__")}


class _Stale:
    def __init__(self, module: GraphModule, name: str) -> None:
        self._module, self._name = weakref.ref(module), name

    def __get__(self, instance: GraphModule | None, owner: type) -> Any:
        if (module := self._module() if instance is None else instance) is None:
            raise AttributeError(self._name)
        if instance is None and self._name == "_code":
            return self
        module.recompile()
        return getattr(owner if instance is None else instance, self._name)
