"""One layer that keeps packed forms of its weight, and packs again when the weight changes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from exportkit._runtime.packing.watch import WeightWatch
from exportkit._tensors.strides import expanded_axes, has_gaps
from exportkit._torch.kernels import packed as kernels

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


@dataclass
class _Packs:
    """The packed forms of one value of a weight. A changed weight gets a new object."""

    watch: WeightWatch
    general: Any = None
    by_rows: dict[tuple[int, int], Any] = field(default_factory=dict)
    streak: tuple[object, int] = (None, 0)


class PackedLayer:
    """Computes `activation(layer(x, weight, bias) + other)`, as a mark from `find.py` describes.

    It gets the current weight in every call, and runs the ordinary ops if that cannot be packed.
    """

    def __init__(self, mark: Mapping[str, Any]) -> None:
        self.mark = mark
        self._geometry, self._is_transposed = mark["geometry"], mark["is_transposed"]
        self._layout = torch.channels_last if mark["is_channels_last"] else torch.contiguous_format
        self._packs: _Packs | None = None
        self._fusion, self._activate_ = None, None
        if mark["activation"] is not None:
            name, variant = mark["activation"]
            op, options = getattr(torch.ops.aten, f"{name}_").default, {"approximate": variant}
            self._activate_ = (lambda x: op(x, **options)) if variant else op
            self._fusion = (_FUSIBLE[name], (), variant) if name in _FUSIBLE else None

    def prepare(self, stored: Tensor) -> None:
        """Pack the weight for inputs like the example."""
        weight = stored.t() if self.mark["is_stored_transposed"] else stored
        if (packs := self._packs_of(weight)) is not None:
            shape = self.mark["example"]
            if self._geometry is None and kernels.has_mkl(weight.dtype):
                _for_rows(packs, weight, shape[0])
            else:
                self._general(packs, weight, shape)

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None, other: Tensor | None) -> Any:
        weight = weight.t() if self._is_transposed else weight
        packs = self._packs_of(weight)
        result, fusion = None, self._fusion if other is None else None
        if packs is not None and _fits(x, weight, bias, other):
            if self._geometry is not None:
                result, other = self._convolution(packs, x, weight, bias, other, fusion)
            elif not kernels.has_mkl(weight.dtype):
                result, other = self._linear(packs, x, weight, bias, other, fusion)
            elif (packed := _for_rows(packs, weight, rows := x.numel() // x.shape[-1])) is not None:
                result, fusion = kernels.linear_for_rows(x, packed, weight, bias, rows), None
        if result is None:
            result, fusion = self._unpacked(x, weight, bias), None
        if other is not None:
            result = result.add_(other) if _is_like(other, result) else result + other
        if self._activate_ is not None and fusion is None:
            result = self._activate_(result)
        return result if self._geometry is None else result.contiguous(memory_format=self._layout)

    def _packs_of(self, weight: Tensor) -> _Packs | None:
        packs = self._packs
        if packs is not None and packs.watch.is_unchanged(weight):
            return packs
        self._packs = packs = _Packs(WeightWatch(weight)) if self._can_pack(weight) else None
        return packs

    def _can_pack(self, weight: Tensor) -> bool:
        if not _is_dense(weight, weight) or not kernels.has_kernels(weight.dtype):
            return False
        if weight.dim() != (2 if self._geometry is None else 4) or not weight.numel():
            return False
        if (
            has_gaps(weight)
            or expanded_axes(weight)
            or weight.untyped_storage().nbytes() < weight.nbytes
        ):
            return False
        if self._geometry is None:
            return True
        # oneDNN can crash where a window lies wholly in the padding.
        padding, _, dilation, _ = self._geometry
        axes = zip(padding, dilation, weight.shape[2:], strict=True)
        return all(pad <= gap * (kernel - 1) for pad, gap, kernel in axes)

    def _general(self, packs: _Packs, weight: Tensor, shape: Sequence[int]) -> Any:
        if packs.general is None:
            if self._geometry is None:
                packs.general = kernels.pack_linear(weight, shape[0])
            else:
                packs.general = kernels.pack_convolution(weight, self._geometry, shape)
        return packs.general

    def _convolution(
        self, packs: _Packs, x: Tensor, weight: Tensor, bias: Any, other: Any, fusion: Any
    ) -> tuple[Tensor | None, Tensor | None]:
        """The result, or None if the ordinary op must raise, and what is still to be added."""
        if (shape := _result_shape(x, weight, self._geometry)) is None:
            return None, other
        packed = self._general(packs, weight, x.shape)
        if other is None or other.shape != shape:
            fusion = fusion or kernels.NO_FUSION
            return kernels.convolution(x, packed, bias, self._geometry, fusion), other
        in_place = self.mark["may_overwrite"] and other.is_contiguous(
            memory_format=torch.channels_last
        )
        return kernels.convolution_and_add(x, packed, bias, self._geometry, other, in_place), None

    def _linear(
        self, packs: _Packs, x: Tensor, weight: Tensor, bias: Any, other: Any, fusion: Any
    ) -> tuple[Tensor, Tensor | None]:
        packed = self._general(packs, weight, [x.numel() // x.shape[-1]])
        if other is None or other.shape != (*x.shape[:-1], len(weight)):
            return kernels.linear(x, packed, bias, fusion or kernels.NO_FUSION), other
        return kernels.linear_and_add(x, packed, bias, other), None

    def _unpacked(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if self._geometry is None:
            return F.linear(x, weight, bias)
        padding, stride, dilation, groups = self._geometry
        return F.conv2d(x, weight, bias, stride, padding, dilation, groups)


def _fits(x: Tensor, weight: Tensor, bias: Tensor | None, other: Tensor | None) -> bool:
    """The packed kernels check little, and a weight may have been replaced by any tensor."""
    if (
        not _is_dense(x, weight)
        or not x.numel()
        or (other is not None and not _is_dense(other, weight))
    ):
        return False
    if bias is not None and not (
        _is_dense(bias, weight) and bias.shape == weight.shape[:1] and bias.is_contiguous()
    ):
        return False
    return (
        x.dim() == 4 if weight.dim() == 4 else weight.dim() == 2 and x.shape[-1] == weight.shape[1]
    )


def _is_dense(value: Tensor, weight: Tensor) -> bool:
    is_plain = value.is_cpu and value.layout is torch.strided and not value.is_neg()
    return is_plain and value.dtype is weight.dtype


def _is_like(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and first.dtype is second.dtype


def _result_shape(x: Tensor, weight: Tensor, geometry: kernels.Geometry) -> tuple[int, ...] | None:
    *steps, groups = geometry
    axes = zip(x.shape[2:], weight.shape[2:], *steps, strict=True)
    sizes = [
        (size + 2 * pad - gap * (kernel - 1) - 1) // step + 1
        for size, kernel, pad, step, gap in axes
    ]
    is_valid = min(sizes) > 0 and x.shape[1] == weight.shape[1] * groups
    return (len(x), len(weight), *sizes) if is_valid else None


def _for_rows(packs: _Packs, weight: Tensor, rows: int) -> Any:
    """MKL's form for this number of rows, or None if that number is not worth a form yet."""
    key, forms = (rows, torch.get_num_threads()), packs.by_rows
    last, count = packs.streak
    packs.streak = key, count + 1 if last == key else 1
    if key not in forms and (len(forms) < MAX_ROW_COUNTS or packs.streak[1] >= CALLS_TO_REPLACE):
        # Another thread may be reading the dictionary, so it is replaced.
        kept = list(forms.items())[1 - MAX_ROW_COUNTS :]
        packs.by_rows = forms = dict([*kept, (key, kernels.pack_for_rows(weight, rows))])
    return forms.get(key)
