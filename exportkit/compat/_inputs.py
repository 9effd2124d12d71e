"""Checking flat inputs against a graph's placeholders.

Ranks and constants are compared here. Sizes are checked by the same code as those of a contract.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

import sympy
import torch
from torch.fx import Node

from exportkit._contract.check.explain_sizes import explain_sizes
from exportkit._contract.check.tensors import TENSORS
from exportkit._contract.plan import Plan
from exportkit._contract.spec import ContainerNode, Dimension, NamedArgument, NumberLeaf, Spec
from exportkit._symbolic.expressions import Condition, apply, symbols
from exportkit._symbolic.intervals import ASSUMED_MIN
from exportkit._symbolic.parse import parse
from exportkit._symbolic.solve import solve
from exportkit._torch.shapes.symbols import expression
from exportkit._torch.trees.pytree import pytree


def _check_input_constraints_for_graph(
    input_placeholders: list[Node],
    flat_args_with_path: Sequence[tuple[tuple[Any, ...], Any]],
    range_constraints: Mapping[Any, Any],
) -> None:
    """Raise `RuntimeError` unless the inputs have the placeholders' ranks, sizes and constants.

    As in torch, a lower bound of 2 or less is not enforced, and a size that is itself symbolic is
    not looked at, because that would add guards to the trace that it belongs to.

    Args:
        input_placeholders: The placeholders of the user inputs.
        flat_args_with_path: What `tree_flatten_with_path((args, kwargs))` gives.
        range_constraints: Those of the program. Some exporters give an empty list for none.
    """
    if len(flat_args_with_path) != len(input_placeholders):
        raise RuntimeError(
            f"the graph takes {len(input_placeholders)} inputs, but got {len(flat_args_with_path)}"
        )
    expected, actual = [], {}
    for node, (keys, value) in zip(input_placeholders, flat_args_with_path, strict=True):
        for where, wanted, size in _sizes(_path(keys), node.meta.get("val"), value):
            given = expression(size)
            if isinstance(given, int | sympy.Integer):
                expected.append((where, expression(wanted)))
                actual[where] = int(given)
    ranges = tuple(
        (size, range_constraints[size].lower, range_constraints[size].upper)
        for _, size in expected
        if not isinstance(size, int) and size in range_constraints
    )
    if violations := explain_sizes(_plan(tuple(expected), ranges), TENSORS, actual)[0]:
        raise RuntimeError("\n".join(f"{found.path} {found.message}" for found in violations))


def get_keystr(key_path: tuple[Any, ...]) -> str:
    """A path into `(args, kwargs)` as torch's messages show it: `*args[0].x` or `'mask'[1]`."""
    match key_path:
        case [pytree.SequenceKey(0), *steps]:
            return f"*args{pytree.keystr(tuple(steps))}"
        case [pytree.SequenceKey(), pytree.MappingKey(keyword), *steps]:
            return f"{keyword!r}{pytree.keystr(tuple(steps))}"
        case [pytree.SequenceKey(), pytree.GetAttrKey(name), *steps]:
            return f"{name}{pytree.keystr(tuple(steps))}"
    raise AssertionError(f"{key_path} is not a path to a leaf of (args, kwargs)")


def _path(keys: tuple[Any, ...]) -> str:
    """The positional arguments have no names here, so the first is `args[0]`."""
    return ("kwargs" if keys[:1] == (pytree.SequenceKey(1),) else "args") + pytree.keystr(keys[1:])


def _sizes(path: str, example: Any, value: Any) -> Iterator[tuple[str, Any, Any]]:
    """The path, expected and actual value of each size. Any other mismatch raises an error."""
    if isinstance(example, torch.SymInt):
        yield path, example, value
    elif isinstance(example, int | float | str):
        both_nan = example != example and value != value
        if type(value) is not type(example) or not (value == example or both_nan):
            raise RuntimeError(f"{path} is {value!r}, but the graph has {example!r} built in")
    elif isinstance(example, torch.Tensor) and not example.is_nested:
        if not isinstance(value, torch.Tensor):
            raise RuntimeError(f"{path} must be a tensor, but is a {type(value).__name__}")
        if value.dim() != example.dim():
            raise RuntimeError(f"{path} has rank {value.dim()}, but must have {example.dim()}")
        for axis, (wanted, size) in enumerate(zip(example.shape, value.shape, strict=True)):
            yield f"{path}.shape[{axis}]", wanted, size


@lru_cache(maxsize=128)
def _plan(expected: tuple[tuple[str, Any], ...], ranges: tuple[tuple[Any, Any, Any], ...]) -> Plan:
    """A plan that checks the sizes, except those with a symbol that no size gives the value of."""
    sizes = {where: parse(sympy.srepr(size)) for where, size in expected}
    single_dim = {size: symbols(size)[0] for size in sizes.values() if len(symbols(size)) == 1}
    known = {name for size, name in single_dim.items() if solve(size, name) is not None}
    numbers = {
        where: NumberLeaf("int", size)
        for where, size in sizes.items()
        if known >= set(symbols(size))
    }
    limits = {parse(sympy.srepr(size)): _enforced_bounds(low, high) for size, low, high in ranges}
    dims = tuple(Dimension(name, *limits.get(name, (None, None))) for name in known)
    conditions = tuple(
        Condition(apply(relation, size, bound), "range")
        for size in single_dim
        if size not in known
        for relation, bound in zip((">=", "<="), limits.get(size, ()), strict=False)
        if bound is not None
    )
    flat = NamedArgument("sizes", False, _ByPath("mapping", "", (*numbers,), (*numbers.values(),)))
    return Plan(Spec((flat,), dims=dims, conditions=conditions))


class _ByPath(ContainerNode):
    """A container whose keys are whole paths."""

    def path_to(self, path: str, key: Hashable) -> str:
        return str(key)


def _enforced_bounds(low: Any, high: Any) -> tuple[int | None, int | None]:
    return int(low) if low > ASSUMED_MIN else None, int(high) if high.is_Integer else None
