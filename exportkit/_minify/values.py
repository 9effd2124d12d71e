"""Copying real values, telling them apart, and keeping them for later."""

from __future__ import annotations

import copy
import hashlib
import uuid
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.fx import GraphModule

from exportkit._errors import UnsupportedError
from exportkit._graph.copy import copy_graph_module
from exportkit._graph.walk import (
    attributes_of,
    graph_modules,
)
from exportkit._tensors.copy import TensorCopier
from exportkit._tensors.restore import reachable
from exportkit._torch.trees.pytree import pytree

Load = Callable[[], Any]
Store = Callable[[Any], Load]


class Copier:
    """Copies values and modules, so that no edit of a copy reaches its original.

    Tensors are copied by one `TensorCopier`, those inside modules too, and so keep their ties.
    """

    def __init__(self) -> None:
        self._tensors = TensorCopier()
        self._memo: dict[int, Any] = {}
        self._originals: list[object] = []  # The memo is keyed by `id`, so they must stay alive.

    def __call__(self, value: Any) -> Any:
        return pytree.tree_map(self._leaf, value)

    def _leaf(self, value: Any) -> Any:
        if id(value) not in self._memo:
            self._originals.append(value)
            self._memo[id(value)] = self._new(value)
        return self._memo[id(value)]

    def _new(self, value: Any) -> Any:
        if isinstance(value, GraphModule):
            return self._graph_module(value)
        return self._tensors(value) if isinstance(value, torch.Tensor) else self._object(value)

    def _object(self, value: Any) -> Any:
        for inner in reachable(value):
            if isinstance(inner, torch.Tensor):
                self._leaf(inner)  # `deepcopy` then finds the copy in the memo.
        try:
            return copy.deepcopy(value, self._memo)
        except (TypeError, RuntimeError) as error:
            raise UnsupportedError(
                f"minify runs on copies, but cannot copy a {type(value).__name__}: {error}"
            ) from error

    def _graph_module(self, module: GraphModule) -> GraphModule:
        result = copy_graph_module(module)
        for owner in graph_modules(result):
            for target, value in attributes_of(owner.graph.nodes, owner).items():
                if not isinstance(value, GraphModule):
                    path, _, name = target.rpartition(".")
                    setattr(owner.get_submodule(path), name, self(value))
        return result


def without_history(value: Any) -> Any:
    """The same memory and `requires_grad`, in tensors that keep no autograd graph alive."""

    def cut(tensor: torch.Tensor) -> torch.Tensor:
        return tensor if tensor.is_leaf else tensor.detach().requires_grad_()

    return pytree.tree_map_only(torch.Tensor, cut, value)


def digest(value: Any) -> bytes:
    """A short key that equal values have in common."""
    result = hashlib.sha256()
    for leaf in pytree.tree_leaves(value):
        if not isinstance(leaf, torch.Tensor):
            result.update(repr(leaf).encode(errors="backslashreplace"))
            continue
        for tensor in leaf.unbind() if leaf.is_nested else [leaf]:
            result.update(f"{tensor.dtype}{tensor.shape}".encode())
            result.update(_bytes_of(tensor))
    return result.digest()


def _bytes_of(tensor: torch.Tensor) -> memoryview:
    if tensor.is_meta:
        return memoryview(b"")
    tensor = tensor.detach().to_dense()
    tensor = tensor.dequantize() if tensor.is_quantized else tensor
    flat = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor).view(-1)
    return flat.view(torch.uint8).numpy().data


def in_memory(value: Any) -> Load:
    """The store that keeps a value as it is."""
    return lambda: value


def on_disk(folder: Path) -> Store:
    """A store that keeps each tensor in a file of its own, for as long as it can be asked for."""

    def store(value: Any) -> Load:
        if not isinstance(value, torch.Tensor):
            return in_memory(value)
        path = folder / f"{uuid.uuid4().hex}.pt"
        torch.save(value, path)

        def load() -> Any:
            return torch.load(path, weights_only=False)

        weakref.finalize(load, path.unlink, missing_ok=True)
        return load

    return store
