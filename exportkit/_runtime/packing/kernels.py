"""One value of a weight in packed form, with the kernel that runs on it.

Each kernel computes `activation(layer(x) + other)`, or returns None for an input that it cannot
take. torch's packed ops check little, so a tensor of the wrong shape must never reach them.

A matrix product pushes the interpreter out of the CPU's caches, so the Python code between two of
them is several times slower than usual. That is why a kernel checks only `x` and `other`. The
weights of all layers are checked together, before the graph runs.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from exportkit._runtime.packing.watch import WeightWatch
from exportkit._tensors.strides import expanded_axes, has_gaps
from exportkit._torch.kernels import packed as ops

MAX_ROW_COUNTS = 3
"""MKL packs a weight for one number of input rows. A layer keeps this many of those forms."""

CALLS_TO_REPLACE = 8
"""A further number of rows takes the place of the oldest once it has come this often in a row."""

# `relu` is left out. oneDNN's turns NaN into 0, which would hide a fault that eager shows.
_FUSIBLE = {
    "gelu": "gelu",
    "silu": "swish",
    "sigmoid": "sigmoid",
    "tanh": "tanh",
    "hardswish": "hardswish",
}


class Ending:
    """The addition and the activation that follow a layer, for a kernel that has not fused them."""

    def __init__(self, mark: Mapping[str, Any]) -> None:
        self._sum_into = mark["sum_into"]
        self.fusion: ops.Fusion | None = None
        self._activate_: Callable[[Tensor], object] | None = None
        if mark["activation"] is not None:
            name, variant = mark["activation"]
            self._activate_ = ops.activation_in_place(name, variant)
            self.fusion = (_FUSIBLE[name], (), variant) if name in _FUSIBLE else None

    def apply_(self, result: Tensor, other: Tensor | None) -> Tensor:
        """Finish a layer's own result, in place where the sum has its type."""
        if other is not None:
            is_like = other.shape == result.shape and other.dtype is result.dtype
            if is_like or self._sum_into == "result":
                result = result.add_(other)
            else:
                result = other.add_(result) if self._sum_into else result + other
        if self._activate_ is not None:
            self._activate_(result)
        return result


class Kernel:
    """The base of the kernels. A weight that changes gets a new one."""

    def __init__(self, weight: Tensor, mark: Mapping[str, Any], ending: Ending) -> None:
        self.watch = WeightWatch(weight)
        self.weight = weight.detach().t() if mark["is_stored_transposed"] else weight.detach()
        self._dtype, self._shape = weight.dtype, self.weight.shape
        self._mark, self._ending = mark, ending

    def __call__(self, x: Tensor, bias: Tensor | None, other: Tensor | None) -> Tensor | None:
        raise NotImplementedError

    def takes_bias(self, bias: Tensor) -> bool:
        return self._takes(bias) and bias.shape == self._shape[:1] and bias.is_contiguous()

    def _takes(self, value: Tensor) -> bool:
        return value.dtype is self._dtype and _is_dense(value)


class MklLinear(Kernel):
    """MKL's matrix product. It is the fastest in float32, though it fuses nothing."""

    def __init__(self, weight: Tensor, mark: Mapping[str, Any], ending: Ending) -> None:
        super().__init__(weight, mark, ending)
        self._forms: dict[tuple[int, int], Any] = {}
        self._streak: tuple[object, int] = None, 0
        self._last: tuple[object, Any, int] = None, None, 0
        self._form_for(mark["example"][0], torch.get_num_threads())

    def __call__(self, x: Tensor, bias: Tensor | None, other: Tensor | None) -> Tensor | None:
        key = x.shape, x.dtype, torch.get_num_threads()
        last_key, form, rows = self._last
        if key != last_key:
            if not self._takes(x) or x.shape[-1:] != self._shape[1:] or not x.numel():
                return None
            rows = x.numel() // x.shape[-1]
            if (form := self._form_for(rows, key[2])) is None:
                self._last = None, None, 0
                return None
            self._last = key, form, rows
        try:
            result = ops.linear_for_rows(x, form, self.weight, bias, rows)
        except RuntimeError:  # The op itself refuses another layout or device, so `key` lacks them.
            return None
        return self._ending.apply_(result, other)

    def _form_for(self, rows: int, threads: int) -> Any:
        """The form for this number of rows, or None if that number is not worth a form yet."""
        key, forms = (rows, threads), self._forms
        last, count = self._streak
        self._streak = key, (count := count + 1 if last == key else 1)
        if key not in forms and (len(forms) < MAX_ROW_COUNTS or count >= CALLS_TO_REPLACE):
            # Another thread may be reading the dictionary, so it is replaced.
            kept = list(forms.items())[1 - MAX_ROW_COUNTS :]
            self._forms = forms = dict([*kept, (key, ops.pack_for_rows(self.weight, rows))])
        return forms.get(key)


class DnnLinear(Kernel):
    """oneDNN's matrix product, which fuses an addition or an activation."""

    def __init__(self, weight: Tensor, mark: Mapping[str, Any], ending: Ending) -> None:
        super().__init__(weight, mark, ending)
        self._form = ops.pack_linear(self.weight, mark["example"][0])

    def __call__(self, x: Tensor, bias: Tensor | None, other: Tensor | None) -> Tensor | None:
        if not self._takes(x) or x.shape[-1:] != self._shape[1:] or not x.numel():
            return None
        ending, shape = self._ending, (*x.shape[:-1], self._shape[0])
        if other is None and ending.fusion is not None:
            return ops.linear(x, self._form, bias, ending.fusion)
        if other is not None and other.shape == shape and self._takes(other):
            return ending.apply_(ops.linear_and_add(x, self._form, bias, other), None)
        return ending.apply_(ops.linear(x, self._form, bias, ops.NO_FUSION), other)


class Convolution(Kernel):
    """oneDNN's 2-D convolution, which fuses an addition or an activation."""

    def __init__(self, weight: Tensor, mark: Mapping[str, Any], ending: Ending) -> None:
        super().__init__(weight, mark, ending)
        self._geometry, self._form = mark["geometry"], None
        if self._result_shape(mark["example"]) is not None:
            self._form = ops.pack_convolution(self.weight, self._geometry, mark["example"])

    def __call__(self, x: Tensor, bias: Tensor | None, other: Tensor | None) -> Tensor | None:
        if not self._takes(x) or (shape := self._result_shape(x.shape)) is None:
            return None
        if self._form is None:
            self._form = ops.pack_convolution(self.weight, self._geometry, x.shape)
        ending, layer = self._ending, (x, self._form, bias, self._geometry)
        if other is None and ending.fusion is not None:
            return ops.convolution(*layer, ending.fusion)
        if other is not None and other.shape == shape and self._takes(other):
            is_channels_last = other.is_contiguous(memory_format=torch.channels_last)
            in_place = self._mark["may_overwrite"] and is_channels_last
            return ending.apply_(ops.convolution_and_add(*layer, other, in_place), None)
        return ending.apply_(ops.convolution(*layer, ops.NO_FUSION), other)

    def _result_shape(self, given: Sequence[int]) -> tuple[int, ...] | None:
        """None if the input is empty, is one that eager refuses, or would meet a oneDNN fault."""
        padding, stride, dilation, groups = self._geometry
        if len(given) != 4 or 0 in given or given[1] != self._shape[1] * groups:
            return None
        # A dilated window can step over a small input, and so lie wholly in the padding.
        if given[2] < dilation[0] or given[3] < dilation[1]:
            return None
        axes = zip(given[2:], self._shape[2:], padding, stride, dilation, strict=True)
        sizes = [
            (size + 2 * pad - gap * (kernel - 1) - 1) // step + 1
            for size, kernel, pad, step, gap in axes
        ]
        # In torch 2.13, oneDNN can give wrong values for a strided result with only one column.
        if min(sizes) <= 0 or (sizes[1] == 1 and stride[1] > 1):
            return None
        return given[0], self._shape[0], *sizes


def kernel_for(weight: Tensor, mark: Mapping[str, Any], ending: Ending) -> Kernel | None:
    """Pack a weight as the module stores it, or return None if it cannot be packed."""
    geometry = mark["geometry"]
    if not _is_dense(weight) or not ops.has_kernels(weight.dtype):
        return None
    if weight.dim() != (2 if geometry is None else 4) or not weight.numel():
        return None
    is_freed = weight.untyped_storage().nbytes() < weight.nbytes
    if has_gaps(weight) or expanded_axes(weight) or is_freed:
        return None
    if geometry is None:
        return (MklLinear if ops.has_mkl(weight.dtype) else DnnLinear)(weight, mark, ending)
    # oneDNN can crash where a window lies wholly in the padding.
    padding, _, dilation, groups = geometry
    axes = zip(padding, dilation, weight.shape[2:], strict=True)
    if len(weight) % groups or any(pad > gap * (kernel - 1) for pad, gap, kernel in axes):
        return None
    return Convolution(weight, mark, ending)


def _is_dense(value: Tensor) -> bool:
    return value.is_cpu and value.layout is torch.strided and not value.is_neg()
