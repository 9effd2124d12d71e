"""Running a model on made-up inputs without the risk of a device-side assertion.

On the CPU, an index that is out of range raises an error. On a GPU it fails an assertion, after
which every call in the process fails. So each op that takes indices is *rehearsed*: it first runs
on the CPU, with the same indices and without the other values.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import torch

from exportkit._torch.interception import intercepting
from exportkit._torch.operators import schema_of
from exportkit._torch.shapes.fake import fake_mode_of
from exportkit._torch.trees.pytree import pytree

_INDEX_ARGUMENTS = {"index", "indices", "target"}
_OTHERS_THAT_ASSERT = {"_assert_async", "masked_scatter", "masked_scatter_"}


def rehearsing(values: Any) -> AbstractContextManager[None]:
    """Rehearse the ops of a block, if any real tensor in `values` is on an accelerator."""
    tensors = filter(torch.is_tensor, pytree.tree_leaves(values))
    is_at_risk = any(not (x.is_cpu or x.is_meta or fake_mode_of(x)) for x in tensors)
    return intercepting(rehearse_and_run) if is_at_risk else nullcontext()


def rehearse_and_run(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    schema = schema_of(op)
    if schema is not None and schema.namespace == "aten":
        arguments = schema.bind(args, kwargs)
        indices = pytree.tree_leaves([arguments.get(name) for name in _INDEX_ARGUMENTS])
        if schema.name in _OTHERS_THAT_ASSERT or any(map(_is_integral, indices)):
            is_assertion = schema.name == "_assert_async"
            copy = torch.Tensor.cpu if is_assertion else _on_the_cpu
            cpu_args, cpu_kwargs = pytree.tree_map_only(torch.Tensor, copy, (args, dict(kwargs)))
            with suppress(NotImplementedError):  # The CPU has no kernel for this dtype.
                op(*cpu_args, **cpu_kwargs)
    return op(*args, **kwargs)


def _is_integral(value: object) -> bool:
    return isinstance(value, torch.Tensor) and not (value.is_floating_point() or value.is_complex())


def _on_the_cpu(tensor: torch.Tensor) -> torch.Tensor:
    """A copy of indices. Floats are left uninitialized, so that a large table costs nothing."""
    if _is_integral(tensor) or tensor.layout is not torch.strided:
        return tensor.to("cpu", copy=True)
    return torch.empty_like(tensor, device="cpu")
