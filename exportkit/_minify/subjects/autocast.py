"""Correcting the recorded dtypes of ops that the search has taken out of an autocast block.

Inside the block, a convolution of float32 inputs is recorded as bfloat16. Once the block is
inlined it runs in float32, and a program that still recorded bfloat16 would not be sound.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import GraphModule, Node

from exportkit._errors import GraphError
from exportkit._graph.types.retype import retyped
from exportkit._graph.walk import all_nodes, flatten, placeholders
from exportkit._torch.operators import higher_order_name, schema_of


def has_autocast_block(module: GraphModule) -> bool:
    return any(higher_order_name(node.target) == "wrap_with_autocast" for node in all_nodes(module))


def retype_without_autocast_(module: GraphModule, inputs: Mapping[str, Any]) -> None:
    """Record the dtypes that the graph has when it runs on these inputs, outside any autocast."""
    # An input that was cut from an inlined block has its real value's dtype, not the recorded one.
    for node in placeholders(module.graph):
        recorded, given = node.meta.get("val"), inputs.get(node.name)
        if isinstance(recorded, torch.Tensor) and isinstance(given, torch.Tensor):
            node.meta = {**node.meta, "val": recorded.to(given.dtype)}

    # `retyped` takes an op with mixed dtypes as a sign that the whole model was exported under
    # autocast, and would then keep them. So their types are erased first. It looks for that sign
    # only in the outermost graph, and it handles the bodies, with any blocks that remain, itself.
    erased = {node: node.meta for node in module.graph.nodes if _mixes_float_dtypes(node)}
    for node, meta in erased.items():
        node.meta = {key: value for key, value in meta.items() if key != "val"}
    try:
        with retyped(module, recheck=True):
            module.recompile()
    except GraphError:  # Some op runs only under autocast, so the old types are the only ones.
        for node, meta in erased.items():
            node.meta = meta


def _mixes_float_dtypes(node: Node) -> bool:
    """Whether an op's inputs and result have more than one floating-point dtype among them."""
    values = flatten([each.meta.get("val") for each in (node, *node.all_input_nodes)])
    dtypes = {v.dtype for v in values if isinstance(v, torch.Tensor) and v.is_floating_point()}
    return schema_of(node.target) is not None and "val" in node.meta and len(dtypes) > 1
