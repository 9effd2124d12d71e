"""The real values behind the fake tensors and symbols of a trace.

torch has a switch for this, `fake_tensor_propagate_real_tensors`. It is not used because it
turns off the fake tensor cache, runs an op again for each level of its decomposition, loses the
values at `torch.cond`, and leaves every activation in the program's metadata.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils.weak import WeakIdKeyDictionary

from exportkit._torch import private_names
from exportkit._torch.shapes.symbols import SYMBOLIC, data_values, expression, input_values
from exportkit._torch.trees.pytree import pytree

with private_names():
    from torch._dispatch.python import no_python_dispatcher
    from torch._library.fake_class_registry import FakeScriptObject
    from torch._subclasses.fake_tensor import FakeTensor
    from torch.utils._python_dispatch import _disable_current_modes, is_traceable_wrapper_subclass


class NoValueError(Exception):
    """A traced value has no real counterpart, as when the weights are on the meta device."""


@contextmanager
def eager() -> Iterator[None]:
    """Run ops for real, unseen by the trace that is under way."""
    with (
        torch._C.DisableTorchFunction(),
        _disable_current_modes(),
        no_python_dispatcher(),
        torch.no_grad(),
    ):
        yield


def as_sympy(value: Any) -> sympy.Basic:
    """The sympy form of a number that may be symbolic."""
    return sympy.sympify(expression(value))


def example_value(env: ShapeEnv, expr: sympy.Basic) -> sympy.Basic:
    """The value of `expr` on the example. Symbols whose value is unknown stay in it."""
    return expr.xreplace({**input_values(env), **data_values(env)})


def example_number(number: Any) -> Any:
    """The Python number that a traced one is on the example, or None if that is still unknown."""
    value = example_value(number.node.shape_env, number.node.expr)
    return None if value.free_symbols else number.node.pytype(value)


class RealValues:
    """Maps the fake tensors and symbols of a trace to the values that an eager run would have.

    The user's tensors are copied on first use, so running ops for real cannot change them.
    """

    def __init__(self, env: ShapeEnv) -> None:
        self._env = env
        self._originals = WeakIdKeyDictionary()
        self._tensors = WeakIdKeyDictionary()
        self._storages: dict[torch.UntypedStorage, torch.UntypedStorage] = {}

    def record_original(self, fake: torch.Tensor, original: torch.Tensor) -> None:
        """Note that `fake` was made from one of the user's tensors."""
        if is_traceable_wrapper_subclass(fake) and is_traceable_wrapper_subclass(original):
            for name in fake.__tensor_flatten__()[0]:
                self.record_original(getattr(fake, name), getattr(original, name))
        elif isinstance(fake, FakeTensor):
            self._originals[fake] = original

    def real(self, value: Any) -> Any:
        """The real counterpart of one argument of an op. Call it under `eager`."""
        if isinstance(value, torch.Tensor):
            if value not in self._tensors:
                self._tensors[value] = self._copy(self._originals.get(value, value))
            return self._tensors[value]
        if isinstance(value, SYMBOLIC):
            if (number := example_number(value)) is None:
                raise NoValueError
            return number
        if isinstance(value, torch.Generator):
            return value.clone_state()
        if isinstance(value, FakeScriptObject | torch.ScriptObject):
            raise NoValueError  # It cannot be copied, and the op may change it.
        return value

    def bind(self, fake: Any, real: Any) -> list[tuple[sympy.Basic, int | None]]:
        """Record that the fake results of an op have the values of its real results.

        Returns:
            The data-dependent numbers that got a value. If the op returns one tensor and a number
            is one of its sizes, the number comes with that axis, and otherwise with None.
        """
        bound: list[tuple[sympy.Basic, int | None]] = []
        for ours, theirs in zip(pytree.tree_leaves(fake), pytree.tree_leaves(real), strict=False):
            if isinstance(ours, torch.Tensor) and isinstance(theirs, torch.Tensor):
                self._tensors[ours] = theirs
                if getattr(ours, "_has_symbolic_sizes_strides", False):
                    for axis, pair in enumerate(zip(_sizes(ours), _sizes(theirs), strict=False)):
                        is_axis = ours is fake and axis < ours.dim()
                        bound += [(s, axis if is_axis else None) for s in self._solve(*pair)]
            elif isinstance(ours, SYMBOLIC):
                bound += [(symbol, None) for symbol in self._solve(ours, theirs)]
        return bound

    def _solve(self, symbolic: Any, number: float) -> list[sympy.Basic]:
        """Give the unknown symbol in `symbolic` the value that makes it equal `number`."""
        if not isinstance(symbolic, SYMBOLIC) or symbolic.node.has_hint():
            return []
        expr = example_value(self._env, symbolic.node._expr)
        if len(expr.free_symbols) != 1:
            return []
        (symbol,) = expr.free_symbols
        if expr in (symbol, sympy.Eq(symbol, 1, evaluate=False)):  # torch writes a bool so.
            value = int(number) if symbol.is_integer else number
        elif (expr / symbol).is_Integer:
            value = number // (expr / symbol)
        else:
            return []
        data_values(self._env)[symbol] = sympy.sympify(value)
        return [expr]

    def _copy(self, tensor: torch.Tensor) -> torch.Tensor:
        """A copy that shares memory with the other copies as the originals do.

        `_tensors.copy.TensorCopier` makes copies to hand to a user, through `copy.deepcopy`. That
        gives each view its own memory on MPS and XLA devices. These copies only feed ops, so they
        need no class, attributes or `requires_grad`.
        """
        if isinstance(tensor, FakeTensor) or tensor.is_meta:
            raise NoValueError
        is_lazy = tensor.is_conj() or tensor.is_neg()  # Its storage holds other values than it has.
        if tensor.layout != torch.strided or tensor.is_quantized or is_lazy:
            return tensor.detach().clone()
        storage = tensor.untyped_storage()
        if storage not in self._storages:
            self._storages[storage] = storage.clone()
        copy = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        offset = tensor.storage_offset()
        return copy.set_(self._storages[storage], offset, tensor.shape, tensor.stride())


def _sizes(tensor: torch.Tensor) -> list[Any]:
    if tensor.layout != torch.strided:
        return list(tensor.shape)
    return [*tensor.shape, *tensor.stride(), tensor.storage_offset()]
