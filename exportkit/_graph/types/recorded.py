"""Reading and comparing the fake values in `meta["val"]`, and detaching them from their trace.

Comparing symbolic sizes with `==` would record a guard, so comparisons here use sympy expressions
or the sizes in the example.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch.fx import GraphModule, Node

from exportkit._graph.types.fake import VALUE_KEYS, detect_shape_env
from exportkit._graph.walk import all_nodes, flatten
from exportkit._torch.shapes.environments import mode_without_inputs, moved_to_mode
from exportkit._torch.shapes.fake import fake_mode_of
from exportkit._torch.shapes.symbols import SYMBOLIC, example_of, expression
from exportkit._torch.trees.pytree import pytree


def symbolic_values(node: Node) -> list[Any]:
    """The symbolic numbers in a node's value: the value itself, or the sizes of its tensors."""
    leaves = flatten(node.meta.get("val"))
    numbers = flatten([leaf.shape if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves])
    return [number for number in numbers if isinstance(number, SYMBOLIC)]


def sizes_from_data(node: Node) -> dict[Any, Any]:
    """The new symbols of an op such as `nonzero`, each with its key path in the op's result."""
    return node.meta.get("unbacked_bindings") or {}


def exact_type(value: Any) -> list[Any]:
    """A key that is equal for fake values with the same dtypes, devices, sizes and strides."""
    return [(_leaf_type(leaf, expressions), expressions(_strides(leaf))) for leaf in flatten(value)]


def rough_type(value: Any) -> list[Any]:
    """Like `exact_type`, but it ignores strides and the way in which a size is written.

    Two sizes count as equal if they have the same symbols and the same value in the example.
    """
    return [_leaf_type(leaf, _examples_and_symbols) for leaf in flatten(value)]


def example_strides(value: Any) -> list[Any]:
    """The strides of each tensor in the example, for the axes that have several elements."""
    return [
        step
        for leaf in flatten(value)
        if (steps := example_sizes(_strides(leaf))) and all(example_sizes(leaf.shape))
        for step, size in zip(steps, example_sizes(leaf.shape), strict=True)
        if size != 1
    ]


def expressions(sizes: Iterable[Any]) -> tuple[Any, ...]:
    """Sizes in a form that can be compared without adding a guard."""
    return tuple(map(expression, sizes))


def example_sizes(sizes: Iterable[Any]) -> tuple[int | None, ...]:
    """Sizes as they were in the example, with None for those that depend on data."""
    return tuple(map(example_of, sizes))


def _examples_and_symbols(sizes: Sequence[Any]) -> list[Any]:
    """Each size's value in the example and its symbols, or None if it depends on data."""
    return [
        None if example is None else (example, getattr(size, "free_symbols", set()))
        for example, size in zip(example_sizes(sizes), expressions(sizes), strict=True)
    ]


def _leaf_type(leaf: Any, convert_sizes: Callable[[Sequence[Any]], Any]) -> Any:
    if isinstance(leaf, (int, float, *SYMBOLIC)):
        return convert_sizes([leaf])
    if not isinstance(leaf, torch.Tensor):
        return type(leaf)
    return leaf.dtype, leaf.device, leaf.layout, convert_sizes(leaf.shape)


def _strides(leaf: Any) -> Sequence[Any]:
    is_strided = isinstance(leaf, torch.Tensor) and leaf.layout is torch.strided
    return leaf.stride() if is_strided else ()


def forget_inputs_(root: GraphModule) -> None:
    """Move the graph's symbolic values to an environment that is not tied to the traced inputs.

    Decomposing a program writes its guards anew from its shape environment, in terms of the
    arguments that were traced. That breaks a program whose arguments are now other ones.
    """
    if not any(symbolic_values(node) or _has_guards(node) for node in all_nodes(root)):
        return
    shape_env = detect_shape_env(root)
    assert shape_env is not None
    move = partial(moved_to_mode, mode_without_inputs(shape_env))
    for node in all_nodes(root):
        values = {key: node.meta[key] for key in VALUE_KEYS if key in node.meta}
        node.meta = {**node.meta, **pytree.tree_map(move, values)}


def _has_guards(node: Node) -> bool:
    """Whether the node's environment has guards, as it can after a cut from a dynamic graph."""
    mode = fake_mode_of(node.meta.get("val"))
    return mode is not None and mode.shape_env is not None and bool(mode.shape_env.guards)
