"""Samples of an op. A *sample* records the inputs and results of one real call, without data."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from exportkit._torch.storage import storage_key


@dataclass(frozen=True)
class Metadata:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    order: tuple[int, ...]
    """The axes from the outermost in memory to the innermost."""
    dtype: torch.dtype
    device: torch.device
    alias: str | None = None
    """For a result, the input that it shares memory with."""


@dataclass(frozen=True)
class Sample:
    """One call. An input has the name that a kernel would use for it, such as `parts[1]`.

    Attributes:
        tensors: The tensor inputs.
        numbers: The int and float inputs.
        options: Conditions that describe the other inputs, such as `bias is None`.
        template: The nesting of the result as a format string, with `{}` for each leaf.
        results: The leaves of the result, with a `Metadata` in the place of each tensor.
        varied: What a probe changed, or None if the model made this call itself.
    """

    tensors: dict[str, Metadata]
    numbers: dict[str, int | float]
    options: tuple[str, ...]
    template: str
    results: tuple[Any, ...]
    varied: str | None = None

    @property
    def ranks(self) -> tuple[str, ...]:
        return tuple(f"{name}.dim() == {len(t.shape)}" for name, t in self.tensors.items())

    @property
    def input_form(self) -> tuple[str, ...]:
        return self.options + self.ranks

    @property
    def result_form(self) -> tuple[Any, ...]:
        kinds = (len(r.shape) if isinstance(r, Metadata) else type(r) for r in self.results)
        return (self.template, *kinds)

    def sizes(self) -> dict[str, int]:
        """The integers that a fake kernel can compute sizes from."""
        axes = {
            f"{name}.shape[{axis}]": size
            for name, tensor in self.tensors.items()
            for axis, size in enumerate(tensor.shape)
        }
        integers = {name: n for name, n in self.numbers.items() if isinstance(n, int)}
        counts = {f"{n}.numel()": torch.Size(t.shape).numel() for n, t in self.tensors.items()}
        return {**axes, **integers, **counts}


def sample(arguments: Mapping[str, Any], result: Any, varied: str | None = None) -> Sample:
    inputs = dict(named_leaves(arguments))
    tensors = {name: value for name, value in inputs.items() if isinstance(value, torch.Tensor)}
    numbers = {name: value for name, value in inputs.items() if type(value) in (int, float)}
    options = [f"len({n}) == {len(v)}" for n, v in arguments.items() if isinstance(v, list | tuple)]
    options += [f"{n} is {v}" for n, v in inputs.items() if isinstance(v, bool | None)]
    options += [f"{n} == {v!r}" for n, v in inputs.items() if isinstance(v, str | torch.dtype)]
    results = (
        _metadata(leaf, alias_of(leaf, tensors)) if isinstance(leaf, torch.Tensor) else leaf
        for leaf in result_leaves(result)
    )
    return Sample(
        {name: _metadata(tensor) for name, tensor in tensors.items()},
        numbers,
        tuple(options),
        template(result),
        tuple(results),
        varied,
    )


def named_leaves(arguments: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in arguments.items():
        if isinstance(value, list | tuple):
            yield from ((f"{name}[{index}]", item) for index, item in enumerate(value))
        else:
            yield name, value


def result_leaves(result: Any) -> list[Any]:
    if isinstance(result, list | tuple):
        return [leaf for part in result for leaf in result_leaves(part)]
    return [result]


def template(result: Any) -> str:
    if not isinstance(result, list | tuple):
        return "{}"
    parts = ", ".join(map(template, result))
    return f"[{parts}]" if isinstance(result, list) else f"({parts})"


def alias_of(tensor: torch.Tensor, others: Mapping[str, Any]) -> str | None:
    """The name of the first of `others` that shares memory with the tensor."""
    key = storage_key(tensor)
    return next((name for name, other in others.items() if storage_key(other) == key), None)


def _metadata(tensor: torch.Tensor, alias: str | None = None) -> Metadata:
    axes = tuple(range(tensor.dim()))
    is_strided = tensor.layout == torch.strided
    order = tensor.dim_order() if is_strided and not tensor.is_contiguous() else axes
    strides = tensor.stride() if is_strided else ()
    return Metadata(tuple(tensor.shape), strides, order, tensor.dtype, tensor.device, alias)
