"""Seeing the ATen ops that a function runs on fake tensors, as an exported graph has them."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch

from exportkit._torch import private_names
from exportkit._torch.interception import Handler
from exportkit._torch.operators import schema_of

with private_names():
    from torch._decomp import _core_aten_decompositions_post_autograd
    from torch.utils._python_dispatch import TorchDispatchMode


@contextmanager
def recording(handler: Handler, keeps: Callable[[Any], bool]) -> Iterator[None]:
    """Have `handler(op, args, kwargs)` run each op of the block.

    Args:
        keeps: Whether an op that `run_decompositions` would take apart is to stay whole, as it does
            in `export`. If not, the handler gets its pieces.
    """
    # It is autograd's dispatch key that takes an op such as `linear` apart before a mode sees it.
    with torch._C._AutoDispatchBelowAutograd(), _RecordingMode(handler, keeps):
        yield


@contextmanager
def without_kernel_logs() -> Iterator[None]:
    """Keep torch from logging the traceback of each op that fails on fake tensors."""

    def refuse(record: logging.LogRecord) -> bool:
        return False

    logger = logging.getLogger("torch._subclasses.fake_tensor")
    logger.addFilter(refuse)
    try:
        yield
    finally:
        logger.removeFilter(refuse)


class _RecordingMode(TorchDispatchMode):
    def __init__(self, handler: Handler, keeps: Callable[[Any], bool]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._handler, self._keeps = handler, keeps

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs, schema = kwargs or {}, schema_of(func)
        if schema is None or schema.namespace == "prim":  # Such as the read of a fake's device.
            return func(*args, **kwargs)
        decompose = _decompositions().get(func, func.decompose if schema.composite else None)
        if decompose is not None and not self._keeps(func):
            with self:
                result = decompose(*args, **kwargs)
            if result is not NotImplemented:
                return result
        return self._handler(func, args, kwargs)


@cache
def _decompositions() -> Mapping[Any, Callable[..., Any]]:
    """torch's default table, less the composite ops, which take a second to list."""
    return _core_aten_decompositions_post_autograd()
