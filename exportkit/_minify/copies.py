"""Copying inputs and graph modules, so that a run or a predicate cannot change the originals."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch.fx import GraphModule

from exportkit._errors import UnsupportedError
from exportkit._graph.copy import copy_graph_module
from exportkit._graph.walk import attributes_of, graph_modules
from exportkit._tensors.copy import TensorCopier
from exportkit._tensors.restore import reachable
from exportkit._torch.trees.pytree import pytree


class Copier:
    """Copies values and modules, so that no edit of a copy reaches its original.

    Tensors are copied by one `TensorCopier`, those inside modules too, so those that share
    memory still do.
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
