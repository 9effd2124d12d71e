"""Correcting the dtypes that a candidate records, if its subject has an autocast block.

Inside the block, a convolution of float32 inputs is recorded as bfloat16. Once the block is
inlined, it runs in float32. A block that stays can go wrong too. The search runs its body alone,
outside the block, where a cast to float32 seems to do nothing and may be bypassed.

A block is usually one call of a body. If it holds control flow, export may leave it as a pair of
switches instead: plain calls that turn autocast on and off. The search removes those together.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import GraphModule, Node

from exportkit._errors import GraphError
from exportkit._graph.bodies import bodies_of
from exportkit._graph.types.retype import retyped
from exportkit._graph.walk import all_nodes, flatten, outputs, placeholders
from exportkit._torch.operators import higher_order_name, schema_of, switches_mode


def has_autocast_block(module: GraphModule) -> bool:
    return any(
        higher_order_name(node.target) == "wrap_with_autocast" or _is_switch(node)
        for node in all_nodes(module)
    )


def retype_without_autocast_(module: GraphModule, inputs: Mapping[str, Any]) -> None:
    """Record the dtypes that the graph has when it is called on these inputs, with autocast off."""
    if any(map(_is_switch, all_nodes(module))):
        return  # `retyped` would run the ops between the switches with autocast off.

    # An input that was cut from an inlined block has its real value's dtype, not the recorded one.
    for node in placeholders(module.graph):
        recorded, given = node.meta.get("val"), inputs.get(node.name)
        if isinstance(recorded, torch.Tensor) and isinstance(given, torch.Tensor):
            node.meta = {**node.meta, "val": recorded.to(given.dtype)}

    # `retyped` works out every type that is missing, so two kinds of wrong type are erased first.
    # In the outermost graph, it would take an op with mixed dtypes as a sign that the whole model
    # was exported under autocast. And at any depth, it trusts the type of a call that has a body.
    wrong = [
        *filter(_mixes_float_dtypes, module.graph.nodes),
        *filter(_disagrees_with_its_body, all_nodes(module)),
    ]
    erased = {node: node.meta for node in wrong}
    for node, meta in erased.items():
        node.meta = {key: value for key, value in meta.items() if key != "val"}
    try:
        with retyped(module, recheck=True):
            module.recompile()
    except GraphError:  # Some op runs only under autocast, so the old types are the only ones.
        for node, meta in erased.items():
            node.meta = meta


def _is_switch(node: Node) -> bool:
    return switches_mode(node.target) and node.target.__module__ == torch.autocast.__module__


def _mixes_float_dtypes(node: Node) -> bool:
    """Whether an op's inputs and result have more than one floating-point dtype among them."""
    floats = {dtype for dtype in _dtypes([node, *node.all_input_nodes]) if dtype.is_floating_point}
    return schema_of(node.target) is not None and "val" in node.meta and len(floats) > 1


def _disagrees_with_its_body(call: Node) -> bool:
    """Whether a call records other dtypes than its body returns."""
    bodies = bodies_of(call)  # The first body of a `while_loop` is its condition.
    return bool(bodies) and _dtypes([call]) != _dtypes(outputs(bodies[-1].module.graph))


def _dtypes(nodes: list[Any]) -> list[torch.dtype]:
    """The dtype of each tensor that these nodes record."""
    values = flatten([node.meta.get("val") for node in nodes if isinstance(node, Node)])
    return [value.dtype for value in values if isinstance(value, torch.Tensor)]
