"""Storing convolution weights channels-last.

Such a weight makes the convolution's result channels-last too, and the ops after it pass that on.
A *region* is a connected set of nodes that are known to work in either layout. An *exit* is a value
of a region that another node reads. That node gets a copy with the strides that the value had
before, so nothing outside the region sees the change.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from exportkit._graph.calls import (
    READS_SHAPE_ONLY,
    aten_name,
    aten_ops,
    has_tag,
    set_argument_,
    tensor_of,
    writes_out,
)
from exportkit._graph.copy import copy_meta
from exportkit._graph.types.fake import detect_fake_mode
from exportkit._graph.types.fake_calls import autocast_to, fake_call
from exportkit._graph.types.recorded import example_sizes
from exportkit._graph.walk import arguments_of, flatten
from exportkit._passes.batch_norm import BATCH_NORMS
from exportkit._passes.framework.layers import CONVOLUTIONS
from exportkit._passes.framework.scope import Scope
from exportkit._passes.framework.sharing import Sharing
from exportkit._torch.transforms import is_type_assertion, nodes_in_transforms, without_autocast
from exportkit._torch.trees.pytree import pytree

_ANY_LAYOUT = {
    *CONVOLUTIONS,
    *BATCH_NORMS,
    *aten_ops("max_pool2d", "max_pool2d_with_indices", "avg_pool2d", "mean.dim"),
    *aten_ops("adaptive_avg_pool2d", "_adaptive_avg_pool2d"),
    *aten_ops("upsample_nearest2d", "upsample_nearest2d.vec"),
    *aten_ops("upsample_bilinear2d", "upsample_bilinear2d.vec"),
    *aten_ops("cat", "pad", "constant_pad_nd", "hardswish", "hardswish_", "prelu"),
}
_ROW_MAJOR, _CHANNELS_LAST = (0, 1, 2, 3), (0, 2, 3, 1)
_FASTER_DTYPES = {"cpu": (torch.float32, torch.bfloat16), "cuda": (torch.float16, torch.bfloat16)}


@dataclass(frozen=True)
class _Region:
    nodes: list[Node]
    convolutions: list[Node]
    exits: dict[Node, list[Node]]
    """Each exit, with the nodes outside the region that read it."""


def use_channels_last_(scope: Scope, *, force: bool) -> bool:
    """The step that converts the safe regions: all with `force`, or else those that get faster."""
    sharing = Sharing(scope)
    regions = [
        region
        for region in _regions(scope)
        if _is_safe(region, scope, sharing) and (force or _is_faster(region))
    ]
    convolutions = [node for region in regions for node in region.convolutions]
    # A convolution that already runs channels-last would reorder a row-major weight in every call.
    convolutions += [
        node
        for node in scope.graph.nodes
        if _has_constant_weight(scope, node) and _has_layout(node, _CHANNELS_LAST)
    ]
    converted: dict[Node, Node] = {}
    for node in convolutions:
        _convert_weight_(scope, node, converted)
    exits = {node: readers for region in regions for node, readers in region.exits.items()}
    for node, readers in exits.items():
        _restore_strides_(node, readers)
    changed = bool(converted or exits)
    if changed and regions:
        _record_strides_(scope, sorted(node for region in regions for node in region.nodes))
    return changed


def _regions(scope: Scope) -> Iterator[_Region]:
    """Find the nodes that would become channels-last, and split them into connected sets."""
    members: dict[Node, None] = {}
    transformed = nodes_in_transforms(scope.graph)  # Inside `vmap`, a tensor has hidden axes.
    for node in scope.graph.nodes:
        joins = _has_constant_weight(scope, node) or _passes_layout_on(scope, node, members)
        if joins and node not in transformed and _has_layout(node, _ROW_MAJOR):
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
    weight = arguments_of(node)["weight"] if node.target in CONVOLUTIONS else None
    return weight in scope.constants and weight.meta["val"].ndim == 4


def _passes_layout_on(scope: Scope, node: Node, members: dict[Node, None]) -> bool:
    """Whether the node reads one of `members`, and computes the same values in either layout."""
    if not any(source in members for source in node.all_input_nodes):
        return False
    if node.target is operator.getitem:
        return True
    effects = scope.memory.effects[node]
    # The layout of an `out=` form is that of its `out`, or a new one if that has to be resized.
    pointwise = has_tag(node, torch.Tag.pointwise) and not writes_out(node)
    known = node.target in _ANY_LAYOUT or (pointwise and bool(aten_name(node)))
    # A random op fills memory in order, so another layout would give other numbers.
    return known and not effects.random and effects.mutates <= members.keys()


def _has_layout(node: Node, order: tuple[int, ...]) -> bool:
    """Whether each recorded result is a dense 4-D tensor whose axes lie in memory in this order."""
    if isinstance(node.meta.get("val"), tuple | list):
        return all(u.target is operator.getitem and _has_layout(u, order) for u in node.users)
    value = tensor_of(node)
    return value is not None and _lies_in_order(value, order)


def _lies_in_order(value: torch.Tensor, order: tuple[int, ...]) -> bool:
    """Unlike `is_contiguous`, this counts axes of size 1, because torch picks layouts by them."""
    if value.ndim != len(order) or not all(example_sizes(value.shape)):
        return False
    sizes = [example_sizes(value.shape)[axis] or 0 for axis in order]
    strides = [example_sizes(value.stride())[axis] for axis in order]
    return strides == [math.prod(sizes[index + 1 :]) for index in range(len(order))]


def _sees_layout(node: Node) -> bool:
    if is_type_assertion(node):
        return arguments_of(node)["stride"] is not None
    return node.target not in READS_SHAPE_ONLY


def _is_safe(region: _Region, scope: Scope, sharing: Sharing) -> bool:
    """Whether copying the exits hides no write, no change of shape and no aliasing among them."""
    blocks = [block for node in region.exits for block in scope.memory.blocks(node)]
    return (
        len(blocks) == len(set(blocks))
        and all(map(sharing.keeps_value, region.exits))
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
    if _has_layout(old, _CHANNELS_LAST):
        return
    if old not in converted:
        values = [v.detach().clone(memory_format=torch.channels_last) for v in scope.constants[old]]
        converted[old] = scope.add_constant_(values, None, old)
    set_argument_(convolution, "weight", converted[old])
    scope.release_(old)


def _restore_strides_(node: Node, readers: list[Node]) -> None:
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


def _record_strides_(scope: Scope, nodes: list[Node]) -> None:
    mode = detect_fake_mode(scope.module)
    assert mode is not None
    for node in nodes:
        # The node may lie in an autocast block, where its inputs have several dtypes.
        with without_autocast(), autocast_to(flatten(node.meta["val"])[0]):
            traced = fake_call(node, mode).value
        with mode:
            node.meta["val"] = pytree.tree_map(_laid_out_like, node.meta["val"], traced)
        node.meta.pop("tensor_meta", None)


def _laid_out_like(old: Any, traced: Any) -> Any:
    """The old fake tensor with the layout of the new one. Its sizes and dtype stay as recorded."""
    if not isinstance(old, torch.Tensor) or old.ndim != len(_CHANNELS_LAST):
        return old
    last = _lies_in_order(traced, _CHANNELS_LAST)
    layout = torch.channels_last if last else torch.contiguous_format
    return torch.empty(old.shape, dtype=old.dtype, device=old.device, memory_format=layout)
