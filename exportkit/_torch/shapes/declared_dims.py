"""The dynamic axes that a `dynamic_shapes` declares, and the errors by which torch rejects them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from traceback import walk_tb
from typing import Any, cast

import sympy
import torch
from torch.export import Dim

from exportkit._torch import private_names
from exportkit._torch.trees.pytree import pytree

with private_names():
    from torch._dynamo.exc import UserError, UserErrorType
    from torch._export.non_strict_utils import _flatten_dynamic_shapes, make_fake_inputs
    from torch.export.dynamic_shapes import _combine_args, _DimHint
    from torch.utils._sympy.numbers import int_oo
    from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy


@dataclass(frozen=True)
class DeclaredAxis:
    """A size of an input, or an int input, that was declared as `slope * root + offset`.

    Attributes:
        position: Its index among the leaves of `dynamic_shapes`.
        label: The size as the user would type it, such as `x.shape[0]`.
        size: Its value in the example.
        symbol: Its symbol in the trace. For an example of size 0 or 1 it is that number.
        root: The name of the `Dim`, or None for `Dim.AUTO` and `Dim.DYNAMIC`.
        low: The declared minimum of the root.
        high: The declared maximum of the root, or None if it has none.
        may_be_static: Whether it was declared as `Dim.AUTO`, which lets torch fix its value.
    """

    position: int
    label: str
    size: int
    symbol: sympy.Basic
    root: str | None
    low: int
    high: int | None
    slope: int = 1
    offset: int = 0
    may_be_static: bool = False


@dataclass(frozen=True)
class _NumberedDim:
    position: int
    dim: Any


def declared_axes(
    model: torch.nn.Module,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    dynamic_shapes: Any,
    env: Any,
) -> list[DeclaredAxis]:
    """The dynamic axes of a call that torch traced in `env`, if `dynamic_shapes` is a dict."""
    if not isinstance(dynamic_shapes, dict):
        return []
    dims, structure = pytree.tree_flatten(dynamic_shapes)
    numbered_shapes = structure.unflatten(
        _NumberedDim(i, dim) if _is_dynamic(dim) else None for i, dim in enumerate(dims)
    )
    inputs = _combine_args(model, args, kwargs)
    specs = _flatten_dynamic_shapes(inputs, numbered_shapes)
    traced = {tracked.source.name: tracked.fake for tracked in env.tracked_fakes}
    axes = []
    for (path, value), spec in zip(pytree.tree_leaves_with_path(inputs), specs, strict=True):
        name = cast(Any, path[0]).key + pytree.keystr(path[1:])
        fake = traced.get(f"L{pytree.keystr(path)}")
        if isinstance(spec, _NumberedDim):
            axes.append(_axis(spec, name, value, fake))
        elif spec and fake is not None:
            for i, entry in spec.items() if isinstance(spec, dict) else enumerate(spec):
                if entry:
                    axes.append(_axis(entry, f"{name}.shape[{i}]", value.shape[i], fake.shape[i]))
    return axes


def _is_dynamic(dim: Any) -> bool:
    return isinstance(dim, Dim) or (isinstance(dim, _DimHint) and dim.type != Dim.STATIC.type)


def _axis(entry: _NumberedDim, label: str, size: int, traced: Any) -> DeclaredAxis:
    dim = entry.dim
    symbol = traced.node._expr if isinstance(traced, torch.SymInt) else sympy.Integer(size)
    common = (entry.position, label, size, symbol)
    if isinstance(dim, _DimHint):
        is_auto = dim.type == Dim.AUTO.type
        return DeclaredAxis(*common, None, dim.min or 0, dim.max, may_be_static=is_auto)
    root, slope, offset = line_of(dim)
    high = None if root.max == int_oo else int(root.max)
    return DeclaredAxis(*common, root.__name__, int(root.min), high, slope, offset)


def always_holds(condition: sympy.Basic, ranges: Mapping[Any, tuple[int, int | None]]) -> bool:
    """Whether torch's interval arithmetic proves a condition for all sizes in `ranges`."""
    bounds = {s: ValueRanges(lo, int_oo if hi is None else hi) for s, (lo, hi) in ranges.items()}
    return bound_sympy(condition, bounds).lower is sympy.true


def is_dim_violation(error: BaseException) -> bool:
    """Whether the model was traced, but not for all the sizes that were declared."""
    if isinstance(error, UserError):
        return error.error_type == UserErrorType.CONSTRAINT_VIOLATION
    if isinstance(error, AssertionError):
        # While it words the violation, torch 2.10 fails on a limit such as `n <= 2147483647/40`.
        return any(f.f_code.co_name == "prettify_results" for f, _ in walk_tb(error.__traceback__))
    return isinstance(error, ValueError) and "between user-specified ranges" in str(error)


def is_about_the_call(error: BaseException) -> bool:
    """Whether torch refused the example or its `dynamic_shapes`, before running the model."""
    return any(f.f_code is make_fake_inputs.__code__ for f, _ in walk_tb(error.__traceback__))


def is_forced_dynamic(dim: Any) -> bool:
    """Whether this is `Dim.DYNAMIC`, with or without limits."""
    return isinstance(dim, _DimHint) and dim.type == Dim.DYNAMIC.type


def line_of(dim: Any) -> tuple[Any, int, int]:
    """`(root, slope, offset)` for a `Dim` that is `slope * root + offset`."""
    line = getattr(dim, "fn", lambda n: n)
    return getattr(dim, "root", dim), line(1) - line(0), line(0)


def require_equal(size: Any, other: Any) -> None:
    """Tell a running trace that two sizes are equal."""
    torch._check(size == other)
