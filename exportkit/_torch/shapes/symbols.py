"""What torch knows about dynamic sizes and other symbolic numbers.

"The example" means the inputs with which a graph was traced. torch calls a value in it a hint.
"""

from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import CallMethodKey, ShapeEnv

from exportkit._torch import private_names
from exportkit._torch.trees.pytree import pytree

with private_names():
    from torch._dynamo.source import ConstantSource


SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)

# Stands for a number that is read from data, as far as its range allows.
_SOME_SIZE = 64

# torch 2.11 renamed the two tables in which a shape environment keeps the values of its symbols.
_INPUT_VALUES, DATA_VALUES = (
    ("var_to_val", "unbacked_var_to_val")
    if hasattr(ShapeEnv, "set_unbacked_var_to_val")
    else ("backed_var_to_val", "real_tensor_prop_unbacked_vals")
)


def input_values(env: ShapeEnv) -> Any:
    """The value in the example of each symbol that comes from the inputs, such as a size."""
    return getattr(env, _INPUT_VALUES)


def data_values(env: ShapeEnv) -> Any:
    """The values of the symbols that are read from data. Only a trace with real values has any."""
    return getattr(env, DATA_VALUES)


def expression(number: Any) -> Any:
    """The sympy form of a symbolic number, which compares without a guard, or a plain value."""
    return number.node.expr if isinstance(number, SYMBOLIC) else number


def example_of(number: Any) -> Any:
    """A number as it was in the example, or None if it is read from data."""
    return number.node.hint if isinstance(number, SYMBOLIC) else number


def typical_size(size: int | torch.SymInt) -> int:
    """A size or stride as it was in the example, or a plausible one if it is read from data."""
    if (example := example_of(size)) is not None:
        return int(example)
    env, symbols = shape_env_of(size), expression(size).free_symbols
    return int(expression(size).subs({symbol: _typical_value(symbol, env) for symbol in symbols}))


def _typical_value(symbol: sympy.Symbol, env: ShapeEnv) -> Any:
    allowed = env.bound_sympy(symbol)
    return input_values(env).get(symbol, min(max(_SOME_SIZE, allowed.lower), allowed.upper))


def shape_env_of(number: Any) -> Any:
    return number.node.shape_env


def range_of(size: torch.SymInt) -> Any:
    """The bounds that torch can prove for a size, as `lower` and `upper`."""
    return size.node.shape_env.bound_sympy(size.node.expr)


def traced_dim_names(size: torch.SymInt) -> dict[str, str]:
    """The name of the `Dim` for each symbol's name, in the whole trace that `size` comes from.

    A loaded program has lost these names. torch may keep a symbol for a derived size, whose name
    is then a formula such as `n - 1`.
    """
    environment = size.node.shape_env
    names: dict[str, str] = {}
    formulas: dict[str, str] = {}
    for symbol, sources in environment.var_to_sources.items():
        current = environment.replace(symbol)
        for source in sources:
            name = environment.source_name_to_debug_name.get(source.name, "")
            # If an input has the size `2*d` and none has `d`, the source of `d` has the Dim's name.
            if isinstance(source, ConstantSource) and _is_root_of_derived(source.name, environment):
                name = source.name
            if current.is_Symbol and name:
                (names if name.isidentifier() else formulas).setdefault(current.name, name)
    return formulas | names


def _is_root_of_derived(name: str, environment: Any) -> bool:
    return any(
        name in derived.replace("*", " ").split()
        for derived in environment.source_name_to_debug_name.values()
    )


def first_expression(size: torch.SymInt) -> sympy.Expr:
    """The expression of `size` before any symbol in it was found to equal another."""
    return size.node._expr


def is_shapes_spec(dynamic_shapes: object) -> bool:
    """Whether this is a `ShapesSpec` or a `ParamsSpec`, which torch reads and checks itself."""
    modules = (cls.__module__ for cls in type(dynamic_shapes).__mro__)
    return "torch.fx.experimental.dynamic_spec" in modules


def path_to_axis(index: int, axis: int) -> tuple[Any, ...]:
    """How `unbacked_bindings` names the size `results[index].size(axis)` of a call."""
    return pytree.SequenceKey(index), CallMethodKey("size"), pytree.SequenceKey(axis)
