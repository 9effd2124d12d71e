"""The guards and ranges of a program that was just traced, which live in its shape environment."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import sympy
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from exportkit._torch import private_names
from exportkit._torch.shapes.symbols import input_values

with private_names():
    from torch._guards import ShapeGuard
    from torch.utils._sympy.value_ranges import bound_sympy


def value_at(env: ShapeEnv, expr: sympy.Basic, sizes: Mapping[sympy.Symbol, int]) -> Any:
    """The value of an expression at these sizes, with all other sizes as in the example.

    It is None if the expression has no value there, or depends on the values in tensors.
    """
    free = {**input_values(env), **{s: sympy.Integer(size) for s, size in sizes.items()}}
    try:
        value = expr.xreplace({s: env.replace(s).xreplace(free) for s in expr.free_symbols})
    except (ArithmeticError, TypeError):
        return None
    return None if value.free_symbols else value


def meets_guards(env: ShapeEnv, sizes: Mapping[sympy.Symbol, int]) -> bool:
    guards = (guard.expr for guard in env.guards)
    return all(value_at(env, guard, sizes) is sympy.true for guard in dict.fromkeys(guards))


def add_guard_(env: ShapeEnv, symbol: sympy.Symbol, least: int) -> str:
    """Record `symbol >= least` for the programs that torch derives, and return it as a guard."""
    env.guards.append(ShapeGuard(sympy.Ge(symbol, least), env._get_sloc(), False))
    return f"{env.var_to_sources[symbol][0].name} >= {least}"


def implied_range(expr: sympy.Basic, ranges: Mapping[Any, Any]) -> Any:
    """The range of an expression that follows from the ranges of its symbols."""
    return bound_sympy(expr, {symbol: ranges[symbol] for symbol in expr.free_symbols})
