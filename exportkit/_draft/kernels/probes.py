"""More calls of a real kernel, on changed copies of its inputs.

One call cannot tell whether a result of size 8 is `x.shape[1]`, `2 * x.shape[0]`, always 8, or
the number of positive values. Only Python kernels on the CPU are probed: on inputs that they
were not made for they raise, where others may crash the process.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch

from exportkit._draft.kernels.samples import Sample, named_leaves, sample
from exportkit._torch.generators import restoring_generators
from exportkit._torch.tracing.custom_ops import OpCall

Change = Callable[[str, Any], Any]

_GROWTHS: tuple[Callable[[Any], Any], ...] = (lambda n: n + 1, lambda n: n * 2)


def probe(call: OpCall) -> list[Sample]:
    arguments = call.by_name(call.real)
    leaves = dict(named_leaves(arguments))
    tensors = {name: value for name, value in leaves.items() if isinstance(value, torch.Tensor)}
    if not (call.has_python_kernel and all(t.is_cpu for t in tensors.values())):
        return []
    samples = []
    with restoring_generators():
        for what, change in _changes(leaves, tensors):
            try:
                changed = _changed(arguments, change)
                samples.append(sample(changed, call.run(changed), made_up=what))
            except Exception:  # The kernel does not take these inputs, which tells nothing.
                continue
    return samples


def _changes(
    leaves: Mapping[str, Any], tensors: Mapping[str, torch.Tensor]
) -> Iterator[tuple[str, Change]]:
    for refill in (_zeros, _flipped, _largest):
        yield "values", partial(_on_tensors, refill)
    yield "dtype", partial(_on_tensors, _other_precision)
    axes = {(name, i): size for name, t in tensors.items() for i, size in enumerate(t.shape)}
    # Axes of one size may have to agree, so they are grown together as well as one by one.
    together = [tuple(axis for axis in axes if axes[axis] == size) for size in axes.values()]
    for grow in _GROWTHS:
        for group in dict.fromkeys([*together, *((axis,) for axis in axes)]):
            yield "sizes", partial(_grown, group, grow)
    for name in (name for name, value in leaves.items() if type(value) in (int, float)):
        for change in (*_GROWTHS, lambda n: n - 1):
            yield "numbers", partial(_on_leaf, name, change)


def _changed(arguments: Mapping[str, Any], change: Change) -> dict[str, Any]:
    def leaf(name: str, value: Any) -> Any:
        return change(name, value.clone() if isinstance(value, torch.Tensor) else value)

    return {
        name: [leaf(*pair) for pair in named_leaves({name: value})]
        if isinstance(value, list | tuple)
        else leaf(name, value)
        for name, value in arguments.items()
    }


def _on_tensors(change: Callable[[torch.Tensor], torch.Tensor], name: str, value: Any) -> Any:
    return change(value) if isinstance(value, torch.Tensor) else value


def _on_leaf(wanted: str, change: Callable[[Any], Any], name: str, value: Any) -> Any:
    return change(value) if name == wanted else value


def _grown(
    axes: tuple[tuple[str, int], ...], grow: Callable[[int], int], name: str, value: Any
) -> Any:
    for axis in (axis for owner, axis in axes if owner == name):
        size = value.shape[axis]
        value = value.index_select(axis, torch.arange(grow(size)) % size)
    return value


def _zeros(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.zero_()


def _flipped(tensor: torch.Tensor) -> torch.Tensor:
    """Integers stay, since they are often indices."""
    if tensor.dtype == torch.bool:
        return ~tensor
    return -tensor if tensor.is_floating_point() else tensor


def _largest(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.fill_(tensor.max())


def _other_precision(tensor: torch.Tensor) -> torch.Tensor:
    if not tensor.is_floating_point():
        return tensor
    return tensor.float() if tensor.dtype == torch.float64 else tensor.double()
