"""Intercepting each op that eager code runs, with a dispatch mode."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from exportkit._torch import private_names
from exportkit._torch.operators import higher_order_name, schema_of

with private_names():
    from torch.utils._python_dispatch import TorchDispatchMode

Handler = Callable[[Any, Sequence[Any], Mapping[str, Any]], Any]

# Higher-order ops whose eager kernels do nothing with a body but call it.
_CALL_THEIR_BODIES = {"cond", "while_loop", "map_impl", "scan", "invoke_subgraph"}


@contextmanager
def intercepting(handler: Handler) -> Iterator[None]:
    """Have `handler(op, args, kwargs)` run each op of the block, those in control flow included."""
    # In torch 2.13, a function that `torch.compile` meets under a dispatch mode is never compiled
    # again. `torch.cond` compiles itself, and would be broken for the rest of the process.
    with torch.compiler.set_stance("force_eager"), _InterceptingMode(handler):
        yield


class _InterceptingMode(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, handler: Handler) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._handler = handler

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if higher_order_name(func) in _CALL_THEIR_BODIES:
            return func(
                *(self._intercepted(arg) if callable(arg) else arg for arg in args), **kwargs
            )
        if (schema := schema_of(func)) and schema.composite and schema.seeded:
            # In inference mode, torch does not decompose an op such as `dropout`. The handler
            # would then not see the op inside it that draws the random numbers.
            return self._intercepted(func.decompose)(*args, **kwargs)
        return self._handler(func, args, kwargs)

    def _intercepted(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function` with this mode turned on again. torch turns it off while it handles an op."""

        def call(*args: Any, **kwargs: Any) -> Any:
            with self:
                return function(*args, **kwargs)

        return call
