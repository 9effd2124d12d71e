"""How the result of a fake kernel differs from that of the real one."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from exportkit._draft.kernels.samples import alias_of, named_leaves, result_leaves
from exportkit._torch.tracing.custom_ops import OpCall


def differences(call: OpCall, fake_result: Any) -> list[str]:
    """A sentence for each difference. The list is empty if the fake kernel is right."""
    fakes, reals = result_leaves(fake_result), result_leaves(call.result)
    if len(fakes) != len(reals):
        return [_difference("number of results", len(fakes), len(reals))]
    fake_inputs = dict(named_leaves(call.by_name(call.fake)))
    real_inputs = dict(named_leaves(call.by_name(call.real)))
    found = []
    for index, (fake, real) in enumerate(zip(fakes, reals, strict=True)):
        name = "the result" if len(reals) == 1 else f"result {index}"
        for what, ours, theirs in _properties(call, fake, real):
            if ours != theirs:
                found.append(_difference(f"{what} of {name}", ours, theirs))
        if isinstance(fake, torch.Tensor) and isinstance(real, torch.Tensor):
            ours, theirs = _memory(fake, fake_inputs), _memory(real, real_inputs)
            if ours != theirs and real.numel():
                found.append(_difference(f"memory of {name}", ours, theirs))
        fake_inputs[name], real_inputs[name] = fake, real
    return found


def _properties(call: OpCall, fake: Any, real: Any) -> Iterator[tuple[str, Any, Any]]:
    """The name of each property to compare, with its fake and its real value."""
    if isinstance(fake, torch.Tensor) and isinstance(real, torch.Tensor):
        sizes = [call.example(size) for size in fake.shape]
        if fake.dim() == real.dim():  # A data-dependent size matches any real size.
            sizes = [seen if n is None else n for n, seen in zip(sizes, real.shape, strict=True)]
        yield "shape", sizes, list(real.shape)
        yield "dtype", fake.dtype, real.dtype
        yield "device", fake.device, real.device
    elif isinstance(fake, torch.Tensor | None) or isinstance(real, torch.Tensor | None):
        yield "type", _type(fake), _type(real)
    elif isinstance(real, int | float) and (value := call.example(fake)) is not None:
        yield "value", type(real)(value), real


def _type(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return "a tensor"
    return "None" if value is None else "a number"


def _memory(tensor: torch.Tensor, others: dict[str, Any]) -> str:
    name = alias_of(tensor, others)
    return f"an alias of {name}" if name else "new"


def _difference(what: str, fake: Any, real: Any) -> str:
    return f"The {what} is {fake} in the fake kernel, but {real} in the real one."
