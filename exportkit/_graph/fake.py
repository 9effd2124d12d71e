"""Finding the fake mode and shape environment that a graph's values belong to."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from exportkit._errors import GraphError
from exportkit._graph.walk import all_nodes
from exportkit._torch.fake import FakeTensorMode, fake_mode_of, mode_for
from exportkit._torch.pytree import pytree

_Owner = TypeVar("_Owner")
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def detect_fake_mode(source: GraphModule | ExportedProgram) -> FakeTensorMode | None:
    """Return the fake mode that a graph's values belong to, whatever mode is active.

    Example:
        >>> program = torch.export.export(torch.nn.ReLU(), (torch.ones(2),))
        >>> with ek.detect_fake_mode(program):
        ...     torch.ones(3)
        FakeTensor(..., size=(3,))

    Args:
        source: A graph module or a program. The `val` and `example_value` of every node are read,
            in nested values and subgraphs too.

    Returns:
        The mode, or None when no value is fake or symbolic. A graph of symbolic scalars alone has
        no tensor to name a mode, so it gets one that shares their shape environment.

    Raises:
        GraphError: Two nodes belong to different modes.
    """
    module = graph_module_of(source)
    mode = _only_owner(module, fake_mode_of, "fake modes")
    if mode is not None:
        return mode
    shape_env = detect_shape_env(module)
    return None if shape_env is None else mode_for(shape_env)


def detect_shape_env(source: GraphModule | ExportedProgram) -> ShapeEnv | None:
    """Return the shape environment that a graph's symbolic sizes belong to.

    Example:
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
    """
    module = graph_module_of(source)
    _only_owner(module, fake_mode_of, "fake modes")
    return _only_owner(module, _shape_env_of, "shape environments")


def graph_module_of(source: GraphModule | ExportedProgram) -> GraphModule:
    """The graph module itself, or a program's."""
    module = source.graph_module if isinstance(source, ExportedProgram) else source
    if not isinstance(module, GraphModule):
        raise TypeError(
            f"expected a GraphModule or an ExportedProgram, got {type(source).__name__}"
        )
    return module


def _shape_env_of(value: object) -> ShapeEnv | None:
    owner = value.node if isinstance(value, _SYMBOLIC) else fake_mode_of(value)
    return getattr(owner, "shape_env", None)


def _only_owner(
    module: GraphModule, owner_of: Callable[[Any], _Owner | None], what: str
) -> _Owner | None:
    found: tuple[_Owner, Node] | None = None
    for node, value in _values(module):
        owner = owner_of(value)
        if owner is None:
            continue
        found = found or (owner, node)
        if owner is not found[0]:
            raise GraphError(
                f"nodes {_describe(found[1], module)} and {_describe(node, module)} hold values of "
                f"different {what}. Make the values of new nodes under the mode that "
                "detect_fake_mode gives before the edit."
            )
    return found[0] if found else None


def _values(module: GraphModule) -> Iterator[tuple[Node, Any]]:
    for node in all_nodes(module):
        for key in ("val", "example_value"):
            value = node.meta.get(key)
            if isinstance(value, torch.Tensor):
                yield node, value
            elif value is not None:
                yield from ((node, leaf) for leaf in pytree.tree_leaves(value))


def _describe(node: Node, root: GraphModule) -> str:
    path = next(name for name, module in root.named_modules() if module is node.graph.owning_module)
    return f"'{node.name}' (in {path})" if path else f"'{node.name}'"
