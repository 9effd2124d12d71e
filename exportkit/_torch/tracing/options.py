"""Changing what a trace assumes about sizes and strides, and seeing where it relied on that."""

from __future__ import annotations

import functools
import itertools
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any
from unittest import mock

import sympy
import torch
from torch.overrides import TorchFunctionMode

from exportkit._torch import private_names
from exportkit._torch.shapes.symbols import expression
from exportkit._torch.tracing.control_flow import is_graph_of_a_body, is_guard_of_a_body

with private_names():
    from torch.fx.experimental import _config

# The comparison on which each method's result depends. `max(n, 1)` is traced as plain `n`.
_TESTS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_TESTS |= {"bool": operator.ne, "sym_max": operator.ge, "sym_min": operator.le}
# The functions of torch through which a call of `max` or `min` reaches those methods.
_BEHIND_MAX_AND_MIN = {"sym_max", "sym_min", "_tensor_min_max"}
_BEHIND_MAX_AND_MIN |= {"handle_torch_function", "__torch_function__"}
_NOT_MODELS = ("torch", "exportkit", "sympy")


def size_oblivious() -> AbstractContextManager[None]:
    """Make a trace in this block assume nothing about whether a dynamic size is 0 or 1."""
    patch: AbstractContextManager[None] = _config.patch(backed_size_oblivious=True)  # type: ignore[attr-defined]
    return patch


class RecordingContiguous(TorchFunctionMode):
    """Puts each `contiguous()` in the graph, even one that does nothing to the example."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func is torch.Tensor.contiguous and not torch.compiler.is_dynamo_compiling():
            func = torch.ops.aten.contiguous.default
        return func(*args, **(kwargs or {}))


@dataclass(frozen=True)
class SizeTest:
    """A comparison of two dynamic sizes, or of one with a number.

    Attributes:
        place: The line of the model, or "" in the code that torch makes for `cond` or a loop.
    """

    compare: Callable[[Any, Any], Any]
    left: sympy.Basic
    right: sympy.Basic
    place: str


@contextmanager
def noting_size_tests(is_on: bool) -> Iterator[set[SizeTest]]:
    """Collect the comparisons of sizes that the model's Python makes in this block.

    torch takes a dynamic size to be at least 2, so it answers `n == 1` and records no guard.
    """
    tests: set[SizeTest] = set()

    def noting(method: Callable[..., Any], compare: Callable[[Any, Any], Any]) -> Any:
        @functools.wraps(method)
        def noted(size: Any, *others: Any) -> Any:
            frame, other = sys._getframe(1), others[0] if others else 0
            while frame.f_code.co_name in _BEHIND_MAX_AND_MIN and frame.f_back:
                frame = frame.f_back
            module = str(frame.f_globals.get("__name__"))
            is_models = module.startswith("torch.nn.") or module.split(".")[0] not in _NOT_MODELS
            if is_models and isinstance(other, int | float | torch.SymInt | torch.SymFloat):
                left, right = (sympy.sympify(expression(side)) for side in (size, other))
                is_generated = is_guard_of_a_body(frame) or is_graph_of_a_body(frame)
                place = "" if is_generated else f"{frame.f_code.co_filename}:{frame.f_lineno}"
                tests.add(SizeTest(compare, left, right, place))
            return method(size, *others)

        return noted

    with ExitStack() as stack:
        for cls, name in itertools.product((torch.SymInt, torch.SymFloat), _TESTS if is_on else ()):
            method = noting(getattr(cls, f"__{name}__"), _TESTS[name])
            stack.enter_context(mock.patch.object(cls, f"__{name}__", method))
        yield tests
