"""Composite ops, which torch implements by calling other ops, and which export can keep whole."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from exportkit._torch import private_names

with private_names():
    from torch._decomp import _should_decompose_because_unsafe_op
    from torch._ops import OpOverload as OpOverload
    from torch._subclasses.functional_tensor import FunctionalTensor

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


def is_composite(op: OpOverload) -> bool:
    """Whether an op has such a kernel, in C++ or in Python."""
    return _COMPOSITE in op.py_kernels or _has_native_kernel(op)


def composite_kernel(op: OpOverload) -> Callable[..., Any] | None:
    """The op's composite kernel as it is now, which stays callable after the op is overridden."""
    if callable(kernel := op.py_kernels.get(_COMPOSITE)):
        return kernel
    return partial(op._op_dk, _COMPOSITE) if _has_native_kernel(op) else None


def can_be_kept(op: OpOverload) -> bool:
    """Whether a functional graph may keep a composite op: it neither writes nor aliases."""
    return (
        torch._C._dispatch_has_kernel(op.name())
        and is_composite(op)
        and all(argument.alias_info is None for argument in op._schema.arguments)
        and op not in FunctionalTensor.metadata_fns
        and not _should_decompose_because_unsafe_op(op)
    )


def aten_operators() -> Iterator[OpOverload]:
    """Every ATen overload that the dispatcher has."""
    for full_name in torch._C._dispatch_get_all_op_names():
        namespace, _, name = full_name.partition("::")
        if namespace == "aten":
            packet_name, _, overload = name.partition(".")
            packet = getattr(torch.ops.aten, packet_name, None)
            # An op may have a kernel but no schema, or the name of an attribute of the namespace.
            if isinstance(op := getattr(packet, overload or "default", None), OpOverload):
                yield op


def _has_native_kernel(op: OpOverload) -> bool:
    known = torch._C._dispatch_has_kernel(op.name())
    return known and torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), _COMPOSITE)
