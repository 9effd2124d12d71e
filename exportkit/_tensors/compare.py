"""Comparing two nested results, such as those of a program and of the model it came from."""

from __future__ import annotations

import dataclasses
import math
import re
import reprlib
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch

from exportkit._errors import UnsupportedError, UnsupportedTypeError
from exportkit._formats.layout import step_to
from exportkit._formats.type_names import plain_name
from exportkit._stored import stored
from exportkit._text import listed, short_type, torch_name, type_of
from exportkit._torch.trees import nodes

# These allow for the rounding that adds up in a deep network whose ops are fused or reordered.
_DEFAULT_RTOL = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 1e-2}
SMALLEST_SCALE = 0.1
"""The least that counts as the typical magnitude of a tensor, so that `atol` is never near 0."""
_SCALE_SAMPLES = 10_000
_CHUNK = 2**20


@stored
@dataclass(frozen=True)
class Tolerance:
    """Two floats agree if they are at most `atol + rtol * abs(expected)` apart.

    By default `rtol` follows the dtype, and `atol` is `rtol` times the typical magnitude of the
    tensor's values, because a sum that nearly cancels keeps the rounding errors of its terms.
    Integers and booleans must always be equal.
    """

    rtol: float | None = None
    atol: float | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None and not (isinstance(value, int | float) and 0 <= value < math.inf):
                error = UnsupportedError if isinstance(value, int | float) else UnsupportedTypeError
                raise error(f"{name} must be a number of 0 or more, got {value!r}")


DEFAULT_TOLERANCE = Tolerance()
EXACT = Tolerance(rtol=0, atol=0)


@dataclass(frozen=True)
class Difference:
    """One output that differs.

    Attributes:
        path: As you would type it, such as `output[0]` or `output['logits']`.
        error: The largest absolute error among the values that are out of tolerance. It is
            infinite where a NaN or an infinity is on one side only, and None where the outputs
            differ in structure, type, shape, dtype or device.
        message: The difference in words.
    """

    path: str
    error: float | None
    message: str

    def __str__(self) -> str:
        return f"{self.path} {self.message}"


def compare(
    actual: object,
    expected: object,
    tolerance: Tolerance = DEFAULT_TOLERANCE,
    *,
    path: str = "output",
) -> list[Difference]:
    """Each output that differs, in order; `path` names the root. NaN agrees with NaN."""
    return list(_differences(actual, expected, tolerance, path))


def from_numpy(got: Any, wanted: Any) -> Any:
    """A back end may return NumPy's values in the place of tensors and numbers."""
    if not isinstance(got, np.ndarray | np.generic):
        return got
    if isinstance(wanted, torch.Tensor):
        return torch.as_tensor(got.copy(), device=wanted.device)
    return got.tolist()


def leaves_by_path(value: object, path: str) -> dict[str, Any]:
    """Each leaf of a nested value, under the path that `compare` would give it."""
    children = None if isinstance(value, torch.Tensor) else children_by_step(value)
    if children is None:
        return {path: value}
    return leaves_of_all({path + step: child for step, child in children.items()})


def leaves_of_all(values: Mapping[str, Any]) -> dict[str, Any]:
    """The same for several values, each of which is given under its own path."""
    trees = (leaves_by_path(value, path) for path, value in values.items())
    return {path: leaf for tree in trees for path, leaf in tree.items()}


def _differences(
    actual: Any, expected: Any, tolerance: Tolerance, path: str
) -> Iterator[Difference]:
    if _kind(actual) != _kind(expected):
        yield Difference(path, None, f"is {_kind(actual)}, not {_kind(expected)}")
        return
    got, wanted = children_by_step(actual), children_by_step(expected)
    if got is None or wanted is None:
        if found := _compare_leaves(actual, expected, tolerance):
            yield Difference(path, *found)
    elif got.keys() != wanted.keys():
        yield Difference(path, None, f"has {_items(got)}, not {_items(wanted)}")
    else:
        for key in wanted:
            yield from _differences(got[key], wanted[key], tolerance, path + key)


def _kind(value: object) -> str:
    """A value's class, or a tensor's dtype, shape, layout and device, as a message shows them."""
    if not isinstance(value, torch.Tensor):
        return "None" if value is None else short_type(plain_name(nodes.type_name(type(value))))
    kind = type_of(value)
    if value.layout is not torch.strided:
        kind = f"{torch_name(value.layout)} {kind}"
    return kind if value.device.type == "cpu" else f"{kind} on {value.device}"


def children_by_step(value: Any) -> dict[str, Any] | None:
    """The children of a container by their path suffix, such as `[0]`, or None for a leaf."""
    if isinstance(value, torch.Tensor) and value.is_nested:
        value = value.unbind()
    if (fields := nodes.layout_fields(value)) is not None:
        return {step_to(name): child for name, child in fields.items()}
    if isinstance(value, Mapping):
        return {f"[{key!r}]": child for key, child in value.items()}
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return {f".{name}": child for name, child in zip(value._fields, value, strict=True)}
    if isinstance(value, tuple | list):
        return {f"[{index}]": child for index, child in enumerate(value)}
    if not nodes.is_node(value):
        return None
    if dataclasses.is_dataclass(value):
        # Its flatten function leaves out the static fields.
        names = [field.name for field in dataclasses.fields(value)]
        return {f".{name}": getattr(value, name, None) for name in names}
    children, _ = nodes.open_node(value)
    keys: tuple[Hashable, ...]
    keys, attributes = nodes.child_keys(value) or (tuple(range(len(children))), False)
    steps = [f".{key}" if attributes else f"[{key!r}]" for key in keys]
    return dict(zip(steps, children, strict=True))


def _items(children: dict[str, Any]) -> str:
    return listed(list(children)) or "no items"


def _compare_leaves(
    actual: Any, expected: Any, tolerance: Tolerance
) -> tuple[float | None, str] | None:
    """The error and the message of a `Difference`, or None if the two agree."""
    if isinstance(expected, torch.Tensor):
        return _compare_tensors(actual, expected, tolerance)
    if isinstance(expected, float):
        pair = torch.tensor([actual, expected], dtype=torch.float64, device="cpu")
        return _compare_tensors(pair[0], pair[1], tolerance)
    if actual == expected:
        return None
    error = float(abs(actual - expected)) if isinstance(expected, int) else None
    return error, f"is {reprlib.repr(actual)}, not {reprlib.repr(expected)}"


def _compare_tensors(
    actual: torch.Tensor, expected: torch.Tensor, tolerance: Tolerance
) -> tuple[float, str] | None:
    if expected.is_meta:
        return None
    got, wanted = flat_values(actual), flat_values(expected)
    if equal(got, wanted):
        return None
    rtol, atol = limits(got, wanted, tolerance)
    worst, worst_at = 0.0, 0
    # In pieces, so that comparing large outputs takes little memory beside them.
    for start in range(0, len(wanted), _CHUNK):
        piece = slice(start, start + _CHUNK)
        error, index = _errors(got[piece], wanted[piece], rtol, atol).max(dim=0)
        if error > worst:
            worst, worst_at = error.item(), start + int(index)
    if worst == 0:
        return None
    values = f"{_shown(got[worst_at])}, not {_shown(wanted[worst_at])}"
    if expected.dim() == 0:
        return worst, f"is {values}"
    position = [int(index) for index in torch.unravel_index(torch.tensor(worst_at), expected.shape)]
    return worst, f"is off by up to {worst:.3g}: at {position} it is {values}"


def equal(first: torch.Tensor, second: torch.Tensor) -> bool:
    """`torch.equal`, also for the dtypes for which it has no kernel."""
    if first.is_complex() and first.itemsize == 4:
        first, second = first.to(torch.complex64), second.to(torch.complex64)
    elif first.dtype == second.dtype and first.itemsize == 1 and first.is_floating_point():
        first, second = first.view(torch.uint8), second.view(torch.uint8)
    return torch.equal(with_arithmetic(first), with_arithmetic(second))


def with_arithmetic(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor, or its bits as integers if its elements are packed or take less than a byte."""
    if _is_packed(tensor.dtype):
        return tensor.view(torch.uint8 if tensor.itemsize == 1 else torch.int16)
    return tensor


@cache
def _is_packed(dtype: torch.dtype) -> bool:
    return bool(re.fullmatch(r"float4_.*|bits.*|u?int[1-7]", torch_name(dtype)))


def flat_values(tensor: torch.Tensor) -> torch.Tensor:
    """The elements as a dense vector with which torch can compute."""
    tensor = with_arithmetic(tensor.detach().to_dense())
    return (tensor.dequantize() if tensor.is_quantized else tensor).reshape(-1)


def _is_integral(tensor: torch.Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex())


def _as_double(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.cpu().to(torch.complex128 if tensor.is_complex() else torch.float64)


def limits(got: torch.Tensor, wanted: torch.Tensor, tolerance: Tolerance) -> tuple[float, float]:
    """The `rtol` and `atol` for comparing two flat tensors, with the defaults filled in."""
    if _is_integral(wanted):
        return 0, 0
    rtol = tolerance.rtol
    if rtol is None:
        real = wanted.dtype.to_real()
        rtol = _DEFAULT_RTOL.get(real, min(8 * torch.finfo(real).eps, 0.25))
    return rtol, rtol * _scale(got, wanted) if tolerance.atol is None else tolerance.atol


def _scale(got: torch.Tensor, wanted: torch.Tensor) -> float:
    """The median magnitude of a sample of the values that differ.

    Values that are equal are left out, so that a mask's fill of -1e9 does not widen the tolerance.
    """
    step = len(wanted) // _SCALE_SAMPLES + 1
    got, wanted = _as_double(got[::step]), _as_double(wanted[::step])
    sizes = wanted[(got != wanted) & wanted.isfinite()].abs()
    return max(sizes.median().item(), SMALLEST_SCALE) if len(sizes) else SMALLEST_SCALE


def relative_error(actual: Any, expected: Any, error: float) -> float:
    """`error` divided by the largest expected value that differs. The result is at most 1."""
    if not isinstance(expected, torch.Tensor):
        scale = abs(expected) if isinstance(expected, int | float) else 0
    elif expected.is_nested:
        scale = 0
    else:
        got, wanted = _as_double(flat_values(actual)), _as_double(flat_values(expected))
        scale = wanted.abs().masked_fill((got == wanted) | ~wanted.isfinite(), 0).max().item()
    return min(error / max(scale, SMALLEST_SCALE), 1)


def _errors(got: torch.Tensor, wanted: torch.Tensor, rtol: float, atol: float) -> torch.Tensor:
    """The absolute error of each value that is out of tolerance, and 0 for the others."""
    error = (_as_double(got) - _as_double(wanted)).abs().nan_to_num(nan=math.inf, posinf=math.inf)
    if _is_integral(wanted):
        # Two large integers that differ may round to the same float.
        return error.clamp(min=1) * (got != wanted).cpu()
    close = torch.isclose(_as_double(got), _as_double(wanted), rtol=rtol, atol=atol, equal_nan=True)
    return error.masked_fill(close, 0)


def _shown(value: torch.Tensor) -> str:
    return str(value.item()) if _is_integral(value) else f"{value.item():.7g}"
