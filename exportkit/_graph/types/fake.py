"""Finding the fake mode and shape environment that a graph's values belong to."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from exportkit._errors import GraphError, require_type
from exportkit._graph.walk import all_nodes
from exportkit._torch.shapes.fake import FakeTensorMode, fake_mode_of, mode_for
from exportkit._torch.shapes.symbols import SYMBOLIC, shape_env_of
from exportkit._torch.trees.pytree import pytree

VALUE_KEYS = ("val", "example_value")
"""The keys of `node.meta` under which export and Dynamo record the fake value of a node."""


def detect_fake_mode(source: GraphModule | ExportedProgram) -> FakeTensorMode | None:
    """Return the fake mode that a graph's values belong to, whatever mode is active.

    Examples:
        >>> program = torch.export.export(torch.nn.ReLU(), (torch.ones(2),))
        >>> with ek.detect_fake_mode(program):
        ...     torch.ones(3)
        FakeTensor(..., size=(3,))

    Args:
        source: A graph module or a program. The `val` and `example_value` of every node are read,
            in nested values and subgraphs too.

    Returns:
        The mode, or None when no value is fake or symbolic. Only tensors have a mode, so a graph
        of symbolic numbers alone gets a mode that is made for their shape environment.

    Raises:
        GraphError: Two nodes belong to different modes or shape environments.
        TypeError: `source` is neither a graph module nor a program.
    """
    mode, shape_env = _detect(graph_module_of(source))
    return mode_for(shape_env) if mode is None and shape_env is not None else mode


def detect_shape_env(source: GraphModule | ExportedProgram) -> ShapeEnv | None:
    """Return the shape environment that a graph's symbolic sizes belong to.

    Examples:
        >>> batch = torch.export.Dim("batch", max=8)
        >>> program = torch.export.export(
        ...     torch.nn.ReLU(), (torch.ones(2),), dynamic_shapes=[{0: batch}]
        ... )
        >>> (size,) = program.range_constraints
        >>> ek.detect_shape_env(program).bound_sympy(size).upper
        8

    Args:
        source: A graph module or a program, read as in `detect_fake_mode`.

    Returns:
        The environment, or None when no value has one.

    Raises:
        GraphError: Two nodes belong to different environments or modes.
        TypeError: `source` is neither a graph module nor a program.
    """
    return _detect(graph_module_of(source))[1]


def graph_module_of(source: GraphModule | ExportedProgram) -> GraphModule:
    """The graph module itself, or a program's."""
    require_type("source", source, ExportedProgram, GraphModule)
    return source.graph_module if isinstance(source, ExportedProgram) else source


def _detect(module: GraphModule) -> tuple[FakeTensorMode | None, ShapeEnv | None]:
    modes: dict[Any, Node] = {}
    shape_envs: dict[Any, Node] = {}
    for node, value in _recorded_leaves(module):
        mode = fake_mode_of(value)
        env = shape_env_of(value) if isinstance(value, SYMBOLIC) else mode and mode.shape_env
        modes.setdefault(mode, node)
        shape_envs.setdefault(env, node)
    mode = _single_owner(modes, "fake modes", module)
    return mode, _single_owner(shape_envs, "shape environments", module)


def _single_owner(owners: dict[Any, Node], what: str, root: GraphModule) -> Any:
    """The only mode or environment in `owners`, which maps each to its first node, or None."""
    owners.pop(None, None)
    if len(owners) > 1:
        first, second, *_ = owners.values()
        raise GraphError(
            f"nodes {_describe(first, root)} and {_describe(second, root)} hold values of "
            f"different {what}. Make the values of new nodes under the mode that "
            "detect_fake_mode gives before the edit."
        )
    return next(iter(owners), None)


def _recorded_leaves(module: GraphModule) -> Iterator[tuple[Node, Any]]:
    for node in all_nodes(module):
        for key in VALUE_KEYS:
            value = node.meta.get(key)
            if isinstance(value, torch.Tensor):
                yield node, value
            elif value is not None:
                yield from ((node, leaf) for leaf in pytree.tree_leaves(value))


def _describe(node: Node, root: GraphModule) -> str:
    path = next(name for name, module in root.named_modules() if module is node.graph.owning_module)
    return f"'{node.name}' (in {path})" if path else f"'{node.name}'"
