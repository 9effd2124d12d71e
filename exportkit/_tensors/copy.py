"""Copying tensors so that the copies share memory as the originals do."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import nn


class TensorCopier:
    """Copies tensors with their strides and `requires_grad`, but without their history.

    The copies that one copier makes share memory as the originals do: the same tensor gives the
    same copy, and views of one storage give views of one new storage. `copy.deepcopy` alone would
    separate a parameter from its views. A copy is never an inference tensor, so it can be written
    both in and outside inference mode.
    """

    def __init__(self) -> None:
        self._memo: dict[int, Any] = {}
        # The original is kept with its copy, so that no other tensor can get its `id`.
        self._copies: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def __call__(self, tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) not in self._copies:
            self._copies[id(tensor)] = tensor, self._new(tensor)
        return self._copies[id(tensor)][1]

    def _new(self, tensor: torch.Tensor) -> torch.Tensor:
        with torch.inference_mode(False):
            data = tensor.detach()
            # `deepcopy` fails on the compressed sparse layouts and on mkldnn's.
            can_deepcopy = data.layout in (torch.strided, torch.sparse_coo, torch.jagged)
            data = copy.deepcopy(data, self._memo) if can_deepcopy else data.clone()
            if isinstance(tensor, nn.Parameter):
                return nn.Parameter(data, tensor.requires_grad)
            return data.requires_grad_(tensor.requires_grad)
