"""One layer that keeps a kernel for its weight, and packs again when the weight changes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from exportkit._runtime.packing.kernels import Ending, Kernel, kernel_for


class PackedLayer:
    """Computes `activation(layer(x, weight, bias) + other)`, as a mark from `find.py` describes."""

    def __init__(self, mark: Mapping[str, Any]) -> None:
        self.mark = mark
        self._geometry, self._ending = mark["geometry"], Ending(mark)
        self._layout = torch.channels_last if mark["is_channels_last"] else torch.contiguous_format
        self._kernel: Kernel | None = None

    def kernel(self, stored: Tensor, bias: Tensor | None) -> Kernel | None:
        """The kernel for the weights as they now are, or None if they need the ordinary ops."""
        kernel = self._kernel
        if kernel is None or not kernel.watch.is_unchanged(stored):
            self._kernel = kernel = kernel_for(stored, self.mark, self._ending)
        return kernel if kernel is None or bias is None or kernel.takes_bias(bias) else None

    def run(
        self,
        kernel: Kernel | None,
        x: Tensor,
        stored: Tensor,
        bias: Tensor | None,
        other: Tensor | None,
    ) -> Tensor:
        if kernel is None or (result := kernel(x, bias, other)) is None:
            result = self._ending.apply_(self._unpacked(x, stored, bias), other)
        if self._geometry is None or result.dim() != 4:  # A contract may ignore the input's rank.
            return result
        return result.contiguous(memory_format=self._layout)

    def _unpacked(self, x: Tensor, stored: Tensor, bias: Tensor | None) -> Tensor:
        if self._geometry is None:
            return F.linear(x, stored.t() if self.mark["is_stored_transposed"] else stored, bias)
        padding, stride, dilation, groups = self._geometry
        return F.conv2d(x, stored, bias, stride, padding, dilation, groups)
