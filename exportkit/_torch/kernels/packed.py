"""oneDNN's and MKL's ops for weights that are packed ahead of time. None of them has gradients."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, cast

import torch
from torch import Tensor
from torch.autograd import forward_ad

from exportkit._torch import private_names

with private_names():
    from torch._C import _functorch, _len_torch_dispatch_stack, _len_torch_function_stack
    from torch.overrides import _get_current_function_mode_stack
    from torch.utils._device import DeviceContext

Fusion: TypeAlias = tuple[str, Sequence[float], str]
"""An activation as oneDNN names it, with its numbers and its variant."""

Geometry: TypeAlias = tuple[Sequence[int], Sequence[int], Sequence[int], int]
"""The padding, stride, dilation and groups of a convolution."""

NO_FUSION: Fusion = ("none", (), "")

# torch gives the `gelu` of a contiguous tensor to oneDNN, whose set-up takes longer than torch's
# own kernel does on fewer elements than this. A transposed view is not contiguous.
_SMALL = 2**16

_dnn, _mkl = torch.ops.mkldnn, torch.ops.mkl


def has_kernels(dtype: torch.dtype) -> bool:
    """Whether this machine has oneDNN's kernels for a dtype."""
    if not torch.backends.mkldnn.is_available():
        return False
    return dtype is torch.float32 or (dtype is torch.bfloat16 and _dnn._is_mkldnn_bf16_supported())


def has_mkl(dtype: torch.dtype) -> bool:
    return dtype is torch.float32 and bool(torch.backends.mkl.is_available())


def runs_plainly() -> bool:
    """Whether ops now go straight to their kernels, with no cast, trace or transform between."""
    return not (
        _len_torch_dispatch_stack()
        or (_len_torch_function_stack() and not _only_sets_the_device())
        or _functorch.get_dynamic_layer_stack_depth()
        or forward_ad._current_level >= 0
        or torch.is_autocast_enabled("cpu")
        or torch._C._get_tracing_state()
        or not torch._C._get_mkldnn_enabled()
    )


def _only_sets_the_device() -> bool:
    """Whether every function mode is that of `torch.set_default_device` or `with torch.device`."""
    return all(type(mode) is DeviceContext for mode in _get_current_function_mode_stack())


def changes_modes(target: Any) -> bool:
    """Whether a node with this target may enter `vmap`, autocast or another such block."""
    module = str(getattr(target, "__module__", ""))
    return module.startswith(("torch._C", "torch._functorch", "torch.amp", "torch.autograd"))


def activation_in_place(name: str, variant: str) -> Callable[[Tensor], object]:
    """The ATen activation with this name."""
    if name != "gelu":
        return cast(Callable[[Tensor], object], getattr(torch.ops.aten, f"{name}_").default)
    gelu_ = vars(torch._C._nn)["gelu_"]
    return lambda x: gelu_(x.transpose(0, -1) if x.numel() < _SMALL else x, approximate=variant)


def pack_for_rows(weight: Tensor, rows: int) -> Any:
    """MKL's form of a linear layer's weight. It holds only for inputs with this number of rows."""
    return _mkl._mkl_reorder_linear_weight.default(weight.detach().contiguous(), rows)


def linear_for_rows(x: Tensor, packed: Any, weight: Tensor, bias: Tensor | None, rows: int) -> Any:
    return _mkl._mkl_linear.default(x, packed, weight, bias, rows)


def pack_linear(weight: Tensor, rows: int) -> Any:
    """oneDNN's form of a linear layer's weight. It is best for this number of rows."""
    return _dnn._reorder_linear_weight.default(weight.detach().contiguous(), rows)


def linear(x: Tensor, packed: Any, bias: Tensor | None, fusion: Fusion) -> Tensor:
    return cast(Tensor, _dnn._linear_pointwise.default(x, packed, bias, *fusion))


def linear_and_add(x: Tensor, packed: Any, bias: Tensor | None, other: Tensor) -> Any:
    return _dnn._linear_pointwise.binary(x, other, packed, bias, "add")


def pack_convolution(weight: Tensor, geometry: Geometry, shape: Sequence[int]) -> Any:
    """oneDNN's form of a 2-D convolution's weight. It is best for inputs of this shape."""
    return _dnn._reorder_convolution_weight.default(weight.detach().contiguous(), *geometry, shape)


def convolution(
    x: Tensor, packed: Any, bias: Tensor | None, geometry: Geometry, fusion: Fusion
) -> Tensor:
    """The result is channels-last."""
    return cast(Tensor, _dnn._convolution_pointwise.default(x, packed, bias, *geometry, *fusion))


def convolution_and_add(
    x: Tensor, packed: Any, bias: Tensor | None, geometry: Geometry, other: Tensor, in_place: bool
) -> Any:
    """With `in_place` the sum is written to `other`, which must be channels-last."""
    options = (packed, bias, *geometry, "add", None, None, (), None)
    if in_place:
        return _dnn._convolution_pointwise_.binary(other, x, *options)
    return _dnn._convolution_pointwise.binary(x, other, *options)
