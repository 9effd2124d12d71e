"""The modes that a thread is in: restoring them after an error, and whether they hide values.

A graph enters and leaves `no_grad`, `vmap` and `jvp` with plain function calls, not with a `with`
statement. If an op between the two calls raises, the thread stays inside the block.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import TypeAlias, TypeVar

import torch
from torch.autograd import forward_ad
from torch.compiler import is_compiling
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from exportkit._torch import private_names

with private_names():
    from torch._C import _functorch, _len_torch_dispatch_stack
    from torch._guards import detect_fake_mode
    from torch._subclasses.fake_tensor import is_fake

_Result = TypeVar("_Result")

Modes: TypeAlias = tuple[bool, int]
"""Whether grad is enabled, and the depth of `vmap` and `jvp` calls."""


_LEAVE = {
    "Vmap": _functorch._vmap_decrement_nesting,
    "Grad": _functorch._grad_decrement_nesting,
    "Jvp": _functorch._jvp_decrement_nesting,
    "Functionalize": _functorch._func_decrement_nesting,
}


def _depth() -> int:
    # Before torch 2.13, Dynamo cannot trace `get_dynamic_layer_stack_depth`.
    return _functorch.maybe_current_level() or 0


def current_modes() -> Modes:
    return torch.is_grad_enabled(), _depth()


def restore_modes(modes: Modes) -> None:
    """Leave every block that was entered since `current_modes` gave these."""
    grad_enabled, depth = modes
    # A graph's `jvp` enters level 0 of forward AD without updating `forward_ad._current_level`. If
    # that variable shows a level, it is the caller's and must stay open.
    if _depth() > depth and forward_ad._current_level < 0:
        with contextlib.suppress(RuntimeError):  # The open transform was not a `jvp`.
            torch._C._exit_dual_level(level=0)
    # torch has a function for this loop, but in 2.10 it leaves two blocks in each round.
    while _depth() > depth:
        _LEAVE[_functorch.peek_interpreter_stack().key().name]()
    torch.set_grad_enabled(grad_enabled)


def has_values(tensor: torch.Tensor) -> bool:
    """Whether the elements of a tensor can be read here, without raising or spoiling a trace."""
    if is_compiling() or tensor.is_meta:
        return False
    if type(tensor) is not torch.Tensor and is_fake(tensor):
        return False
    if _len_torch_dispatch_stack() and (get_proxy_mode() or detect_fake_mode()):
        return False
    while _functorch.is_functorch_wrapped_tensor(tensor):
        if _functorch.is_batchedtensor(tensor):
            return False
        tensor = _functorch.get_unwrapped(tensor)
    return not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def outside_the_trace(function: Callable[[], _Result]) -> Callable[[], _Result]:
    """Make Dynamo call the function and keep its result, without importing Dynamo to say so."""
    vars(function)["_dynamo_marked_constant"] = True
    return function
