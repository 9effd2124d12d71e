"""Running ops on fake values without recording guards in their shape environment.

An op that compares or reads a symbolic size makes torch record a guard, and may turn the size into
a constant. A program shares its environment with its copies, so that would change all of them.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import (
    GuardOnDataDependentSymNode,
    ShapeEnv,
    guard_or_false,
)

from exportkit._torch import private_names
from exportkit._torch.shapes.fake import FakeTensorMode
from exportkit._torch.shapes.symbols import input_values
from exportkit._torch.versions import is_at_least

with private_names():
    from torch._dispatch.python import enable_python_dispatcher
    from torch._subclasses import fake_impls, fake_tensor
    from torch.fx.experimental import _config

_CHECKS_SELECT = is_at_least("2.13")

NEEDS_REAL_VALUES = (
    GuardOnDataDependentSymNode,
    fake_tensor.DataDependentOutputException,
    fake_tensor.DynamicOutputShapeException,
    fake_tensor.UnsupportedOperatorException,
)
"""The errors of an op that may well work on real tensors."""


@dataclass
class Assumptions:
    """What ops assumed about dynamic sizes, going by their values in the example.

    Attributes:
        conditions: The conditions that they tested or required, as they hold in the example.
        reads: The sizes that they turned into numbers, as equations.
    """

    conditions: list[sympy.Basic] = field(default_factory=list)
    reads: list[sympy.Basic] = field(default_factory=list)


@contextmanager
def assuming(mode: FakeTensorMode, *, general: bool) -> Iterator[Assumptions]:
    """Enter `mode`, and collect what ops assume instead of recording it.

    Args:
        mode: The mode of the values.
        general: Whether ops should avoid assumptions where they can. The length of `x[:8]` is
            then `min(n, 8)`, and otherwise whichever of `n` and 8 it is in the example.
    """
    assumed = Assumptions()
    with ExitStack() as stack:
        # The C++ versions of ops such as `pad` turn symbolic sizes into numbers.
        stack.enter_context(enable_python_dispatcher())
        stack.enter_context(_config.patch(backed_size_oblivious=general))  # type: ignore[attr-defined]
        if mode.shape_env is not None:
            stack.enter_context(_intercepting(mode.shape_env, assumed))
            # An op whose result is cached is not run, so we or a later trace would miss its guards.
            stack.callback(setattr, mode, "cache_enabled", mode.cache_enabled)
            mode.cache_enabled = False
        if not _CHECKS_SELECT:
            stack.enter_context(_checking_select())
        stack.enter_context(mode)
        yield assumed


@contextmanager
def _checking_select() -> Iterator[None]:
    """Make `x[i]` raise for a fake tensor that is too short. Before torch 2.13 it does not."""
    kernels, op = fake_impls.op_implementations_dict, torch.ops.aten.select.int
    select = kernels[op]

    def checked(mode: Any, func: Any, self: torch.Tensor, dim: int, index: int) -> Any:
        size = self.size(dim)
        if guard_or_false(index >= size) or guard_or_false(index < -size):
            raise IndexError(f"the index {index} is out of range for a size of {size}")
        return select(mode, func, self, dim, index)

    kernels[op] = checked
    try:
        yield
    finally:
        kernels[op] = select


def always_holds(mode: FakeTensorMode, fact: sympy.Basic) -> bool:
    """Whether a fact about sizes follows from their ranges.

    The environment's guards are not used: it is shared, so some may belong to other programs.
    """
    if not fact.free_symbols or mode.shape_env is None:
        return True
    return bool(mode.shape_env._maybe_evaluate_static(fact, axioms=()) == sympy.true)


@contextmanager
def _intercepting(env: ShapeEnv, assumed: Assumptions) -> Iterator[None]:
    """Override the two methods through which guards are added, in this one environment."""
    evaluate, require = env.evaluate_expr, env.guard_or_defer_runtime_assert
    old_symbols = set(env.var_to_range)

    def evaluate_expr(expr: sympy.Basic, *args: Any, **kwargs: Any) -> sympy.Basic:
        with env.suppress_guards():
            value = evaluate(expr, *args, **kwargs)
        if isinstance(expr, sympy.Expr):
            assumed.reads.append(sympy.Eq(expr, value))
        else:
            assumed.conditions.append(expr if value else sympy.Not(expr))
        return value

    def guard_or_defer_runtime_assert(expr: sympy.Basic, *args: Any, **kwargs: Any) -> bool:
        if not expr.free_symbols <= old_symbols:  # Facts about the op's new symbols are recorded.
            return bool(require(expr, *args, **kwargs))
        if expr.free_symbols <= input_values(env).keys():
            return bool(evaluate_expr(expr))
        assumed.conditions.append(expr)
        return True

    overrides = {f.__name__: f for f in (evaluate_expr, guard_or_defer_runtime_assert)}
    pending, env.pending_fresh_unbacked_symbols = env.pending_fresh_unbacked_symbols, []
    vars(env).update(overrides)
    try:
        yield
    finally:
        env.pending_fresh_unbacked_symbols = pending
        for name in overrides:
            del vars(env)[name]
