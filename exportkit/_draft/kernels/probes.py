"""Probing an op, which means calling its real kernel again on changed copies of its inputs.

One call cannot tell whether a result of size 8 is `x.shape[1]`, `2 * x.shape[0]`, always 8, or
the number of positive values. Only Python kernels on the CPU are probed. They raise on inputs that
they were not made for, where other kernels may crash the process.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from exportkit._draft.kernels.samples import Sample, named_leaves, sample
from exportkit._torch.generators import restoring_generators
from exportkit._torch.tracing.custom_ops import OpCall

_Changes = Mapping[str, Callable[[Any], Any]]
"""The inputs that one probe changes, each with the function that gives its new value."""

_GROWTHS: tuple[Callable[[Any], Any], ...] = (lambda n: n + 1, lambda n: n * 2)


def probe(call: OpCall) -> list[Sample]:
    """The samples of the probes that the kernel accepts."""
    arguments = call.by_name(call.real)
    leaves = dict(named_leaves(arguments))
    tensors = {name: value for name, value in leaves.items() if isinstance(value, torch.Tensor)}
    if not (call.has_python_kernel and all(t.is_cpu for t in tensors.values())):
        return []
    samples = []
    with restoring_generators():
        for varied, changes in _probes(leaves, tensors):
            with suppress(Exception):  # An error only shows that the kernel refuses these inputs.
                changed = _changed(arguments, changes)
                samples.append(sample(changed, call.run(changed), varied))
    return samples


def _probes(
    leaves: Mapping[str, Any], tensors: Mapping[str, torch.Tensor]
) -> Iterator[tuple[str, _Changes]]:
    for refill in (_zeros, _flipped, _largest):
        yield "values", dict.fromkeys(tensors, refill)
    yield "dtype", dict.fromkeys(tensors, _other_precision)
    axes = {(name, i): size for name, t in tensors.items() for i, size in enumerate(t.shape)}
    # Axes of one size may have to agree, so they are grown together as well as one by one.
    together = [tuple(axis for axis in axes if axes[axis] == size) for size in axes.values()]
    for grow in _GROWTHS:
        for group in dict.fromkeys([*together, *((axis,) for axis in axes)]):
            grown = {name: [i for owner, i in group if owner == name] for name in tensors}
            yield "sizes", {name: partial(_grown, grown[name], grow) for name in tensors}
    for name in (name for name, value in leaves.items() if type(value) in (int, float)):
        for change in (*_GROWTHS, lambda n: n - 1):
            yield "numbers", {name: change}


def _changed(arguments: Mapping[str, Any], changes: _Changes) -> dict[str, Any]:
    def changed(name: str, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [changed(*leaf) for leaf in named_leaves({name: value})]
        value = value.clone() if isinstance(value, torch.Tensor) else value
        return changes[name](value) if name in changes else value

    return {name: changed(name, value) for name, value in arguments.items()}


def _grown(axes: list[int], grow: Callable[[int], int], tensor: torch.Tensor) -> torch.Tensor:
    """The tensor with these axes made longer by repeating its elements."""
    for axis in axes:
        size = tensor.shape[axis]
        tensor = tensor.index_select(axis, torch.arange(grow(size)) % size)
    return tensor


def _zeros(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.zero_()


def _flipped(tensor: torch.Tensor) -> torch.Tensor:
    """Negate floats and bools. Integers stay as they are, because they are often indices."""
    if tensor.dtype == torch.bool:
        return ~tensor
    return -tensor if tensor.is_floating_point() else tensor


def _largest(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.fill_(tensor.max())


def _other_precision(tensor: torch.Tensor) -> torch.Tensor:
    if not tensor.is_floating_point():
        return tensor
    return tensor.float() if tensor.dtype == torch.float64 else tensor.double()
