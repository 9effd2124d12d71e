"""The fake values that nodes carry in `meta["val"]`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch.fx import GraphModule, Node, map_arg
from torch.fx.experimental.symbolic_shapes import compute_unbacked_bindings

from exportkit._errors import GraphError
from exportkit._graph.fake import detect_fake_mode, detect_shape_env
from exportkit._graph.walk import all_nodes, attribute_of, flatten, graph_modules
from exportkit._torch.fake import FakeTensorMode
from exportkit._torch.operators import schema_of
from exportkit._torch.pytree import pytree
from exportkit._torch.shape_envs import mode_without_inputs, moved_to

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def symbolic_values(node: Node) -> list[Any]:
    """The symbolic numbers in a node's value: the value itself, or the sizes of its tensors."""
    leaves = flatten(node.meta.get("val"))
    numbers = flatten([leaf.shape if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves])
    return [number for number in numbers if isinstance(number, _SYMBOLIC)]


@contextmanager
def values_filled_in(root: GraphModule) -> Iterator[list[Node]]:
    """Give a value to each call that has none, and take them back if the block fails.

    Yields:
        The nodes that got one.

    Raises:
        GraphError: A call cannot be run on the values of its inputs.
    """
    # Bodies come first, because running a call reads the values in its bodies.
    modules = reversed(graph_modules(root))
    nodes = [node for module in modules for node in module.graph.nodes if _lacks_value(node)]
    with ExitStack() as undo:
        if nodes:
            mode = detect_fake_mode(root) or FakeTensorMode()
        for node in nodes:
            undo.callback(setattr, node, "meta", node.meta)
            node.meta = {**node.meta, **_evaluate(node, mode)}
        yield nodes
        undo.pop_all()


def forget_inputs_(root: GraphModule) -> None:
    """Move the graph's symbolic values to an environment that is not tied to the traced inputs.

    Decomposing a program writes its guards anew from its shape environment, in terms of the
    arguments that were traced. That breaks a program whose arguments are now other ones.
    """
    if not any(map(symbolic_values, all_nodes(root))):
        return
    shape_env = detect_shape_env(root)
    assert shape_env is not None
    move = partial(moved_to, mode_without_inputs(shape_env))
    for node in all_nodes(root):
        values = {key: node.meta[key] for key in ("val", "example_value") if key in node.meta}
        node.meta = {**node.meta, **pytree.tree_map(move, values)}


def _lacks_value(node: Node) -> bool:
    if node.op != "call_function" or "val" in node.meta:
        return False
    schema = schema_of(node.target)
    return schema is None or not schema.returns_nothing


def _evaluate(node: Node, mode: FakeTensorMode) -> dict[str, Any]:
    assert callable(node.target)
    try:
        with mode, torch.no_grad():
            args, kwargs = map_arg((node.args, node.kwargs), _value)
            value = node.target(*args, **kwargs)
    except Exception as error:
        raise GraphError(f"node '{node.name}' cannot be run on its inputs: {error}") from error
    bindings = compute_unbacked_bindings(mode.shape_env, value)
    return {"val": value, "unbacked_bindings": bindings} if bindings else {"val": value}


def _value(node: Node) -> Any:
    if "val" not in node.meta and node.op == "get_attr":
        return attribute_of(node)
    return node.meta["val"]
