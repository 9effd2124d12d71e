"""Storing convolution weights channels-last.

Such a weight makes the convolution's result channels-last too, and the ops after it pass that on.
A *region* is a connected set of nodes that are known to work in either layout. Whatever else reads
one of its values gets a copy with the strides that the value had before.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass

import torch
from torch.fx import Node

from exportkit._graph.copy import copy_meta
from exportkit._graph.fake import detect_shape_env
from exportkit._graph.values import values_filled_in
from exportkit._passes.batch_norm import BATCH_NORMS
from exportkit._passes.rewrite.calls import (
    READS_SHAPE_ONLY,
    arguments_of,
    aten_name,
    example_sizes,
    has_tag,
    set_argument_,
    tensor_of,
)
from exportkit._passes.rewrite.layers import CONVOLUTIONS
from exportkit._passes.rewrite.scope import Scope
from exportkit._passes.rewrite.sharing import Sharing

_ANY_LAYOUT = {
    *CONVOLUTIONS,
    *BATCH_NORMS,
    *("max_pool2d", "max_pool2d_with_indices", "avg_pool2d", "mean"),
    *("adaptive_avg_pool2d", "_adaptive_avg_pool2d", "upsample_nearest2d", "upsample_bilinear2d"),
    *("cat", "pad", "constant_pad_nd", "hardswish", "prelu"),
}
_FASTER_DTYPES = {"cpu": (torch.float32, torch.bfloat16), "cuda": (torch.float16, torch.bfloat16)}


@dataclass(frozen=True)
class _Region:
    nodes: list[Node]
    convolutions: list[Node]
    exits: dict[Node, list[Node]]
    """The values that leave the region, and who reads each."""


def use_channels_last_(scope: Scope, *, force: bool) -> None:
    sharing = Sharing(scope)
    regions = [r for r in _regions(scope) if _is_safe(r, scope, sharing)]
    weights: dict[Node, Node] = {}
    stale = []
    for region in regions:
        if force or _is_faster(region):
            for convolution in region.convolutions:
                _convert_weight_(scope, convolution, weights)
            for node, readers in region.exits.items():
                _restore_(node, readers)
            stale += region.nodes
    if stale:
        _trace_again_(scope, stale)


def _regions(scope: Scope) -> Iterator[_Region]:
    members: dict[Node, None] = {}
    for node in scope.graph.nodes:
        if _has_constant_weight(scope, node) or _passes_layout_on(scope, node, members):
            if _is_row_major(node):
                members[node] = None
    unvisited = set(members)
    for start in members:
        if start not in unvisited:
            continue
        unvisited.remove(start)
        nodes = [start]
        for node in nodes:
            neighbours = unvisited.intersection([*node.users, *node.all_input_nodes])
            unvisited -= neighbours
            nodes += neighbours
        nodes.sort()
        readers = {n: [u for u in n.users if u not in members and _sees_layout(u)] for n in nodes}
        convolutions = [node for node in nodes if _has_constant_weight(scope, node)]
        yield _Region(nodes, convolutions, {n: users for n, users in readers.items() if users})


def _has_constant_weight(scope: Scope, node: Node) -> bool:
    weight = arguments_of(node)["weight"] if aten_name(node) in CONVOLUTIONS else None
    return weight in scope.constants and weight.meta["val"].ndim == 4


def _passes_layout_on(scope: Scope, node: Node, members: dict[Node, None]) -> bool:
    if not any(source in members for source in node.all_input_nodes):
        return False
    if node.target is operator.getitem:
        return True
    effects, name = scope.memory.effects[node], aten_name(node)
    known = name.removesuffix("_") in _ANY_LAYOUT or has_tag(node, torch.Tag.pointwise)
    # A random op fills memory in order, so another layout would give other numbers.
    return bool(name) and known and not effects.random and effects.mutates <= members.keys()


def _is_row_major(node: Node) -> bool:
    """Whether the node gave a contiguous image, or several tensors of which the first is one."""
    value = node.meta.get("val")
    if isinstance(value, tuple | list):
        return all(u.target is operator.getitem and _is_row_major(u) for u in node.users)
    if tensor_of(node) is None or value.ndim != 4:
        return False
    sizes = [size for size in example_sizes(value.shape) if size]
    strides = tuple(math.prod(sizes[axis + 1 :]) for axis in range(len(sizes)))
    return example_sizes(value.stride()) == strides


def _sees_layout(node: Node) -> bool:
    if aten_name(node) == "_assert_tensor_metadata":
        return arguments_of(node)["stride"] is not None
    return aten_name(node) not in READS_SHAPE_ONLY


def _is_safe(region: _Region, scope: Scope, sharing: Sharing) -> bool:
    """Whether a copy of each exit is as good as the exit itself."""
    blocks = [block for node in region.exits for block in scope.memory.blocks(node)]
    return (
        len(blocks) == len(set(blocks))
        and all(map(sharing.is_settled, region.exits))
        and not any(map(sharing.is_reshaped, region.nodes))
    )


def _is_faster(region: _Region) -> bool:
    """Each convolution saves about one reordering of its result, and each exit costs one."""
    values = [node.meta["val"] for node in region.convolutions]
    suited = all(value.dtype in _FASTER_DTYPES.get(value.device.type, ()) for value in values)
    return suited and _elements(region.convolutions) > _elements(list(region.exits))


def _elements(nodes: list[Node]) -> int:
    return sum(math.prod(s or 0 for s in example_sizes(n.meta["val"].shape)) for n in nodes)


def _convert_weight_(scope: Scope, convolution: Node, converted: dict[Node, Node]) -> None:
    old = arguments_of(convolution)["weight"]
    if old not in converted:
        values = [v.detach().clone(memory_format=torch.channels_last) for v in scope.constants[old]]
        converted[old] = scope.store(values, "weight", old)
    set_argument_(convolution, "weight", converted[old])
    scope.release(old)


def _restore_(node: Node, readers: list[Node]) -> None:
    # `contiguous` would leave the strides of axes of size 1 as they are.
    with node.graph.inserting_after(node):
        copy = node.graph.create_node(
            "call_function",
            torch.ops.aten.clone.default,
            (node,),
            {"memory_format": torch.contiguous_format},
            name=f"{node.name}_contiguous",
        )
    copy.meta = copy_meta(node.meta)
    for reader in readers:
        reader.replace_input_with(node, copy)


def _trace_again_(scope: Scope, nodes: list[Node]) -> None:
    for node in nodes:
        del node.meta["val"]
        node.meta.pop("tensor_meta", None)
    # The shape environment is the original program's too.
    shape_env = detect_shape_env(scope.module)
    with nullcontext() if shape_env is None else shape_env.suppress_guards():
        with values_filled_in(scope.module):
            pass
