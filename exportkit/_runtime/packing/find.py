"""Finding the layers whose weights can be packed, and the ops that can be fused into each."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, cast

import torch
from torch.fx import Graph, Node

from exportkit._graph.calls import aten_name, aten_ops, tensor_of
from exportkit._graph.effects.memory import Memory
from exportkit._graph.types.recorded import expressions
from exportkit._graph.walk import arguments_of, placeholders
from exportkit._tensors.strides import axis_order, has_gaps
from exportkit._torch.kernels.packed import changes_modes
from exportkit._torch.shapes.symbols import typical_size

_aten = torch.ops.aten
_CONVOLUTIONS = aten_ops("conv2d", "convolution")
_ADDS = aten_ops("add.Tensor", "add_.Tensor")
_ACTIVATIONS = aten_ops(
    *(
        name + end
        for name in ("relu", "gelu", "silu", "sigmoid", "tanh", "hardswish")
        for end in ("", "_")
    )
)
_CHANNELS_LAST = (0, 2, 3, 1)


def find_layers(
    graph: Graph, memory: Memory, slots: Mapping[Node, int]
) -> dict[Node, dict[str, Any]]:
    """The mark of each layer. `slots` has the place of each weight among the graph's inputs."""
    if any(changes_modes(node.target) for node in graph.nodes if node.op == "call_function"):
        return {}
    # A caller could pass a weight as an input that the graph writes, or tie it to such a buffer.
    writes = any(map(memory.is_written, placeholders(graph)))
    marks = {}
    for node in graph.nodes:
        if (mark := _layer(node)) is None:
            continue
        _, weight, bias = operands_of(node, mark)
        is_flipped = mark["is_transposed"]
        if _is_transpose(weight):
            weight, is_flipped = weight.args[0], not is_flipped
        if all(x is None or (x in slots and not memory.is_written(x)) for x in (weight, bias)):
            storage = {"is_stored_transposed": is_flipped, "checks_late": writes}
            marks[node] = mark | storage | _followers(node, memory)
    return marks


def operands_of(node: Node, mark: Mapping[str, Any]) -> list[Any]:
    """A layer's input, weight and bias. The bias may be None."""
    return [node.args[i] if i < len(node.args) else None for i in mark["operands"]]


def stored_weight_of(node: Node, mark: Mapping[str, Any]) -> Node:
    """The placeholder that a marked layer reads its weight from, perhaps through a transpose."""
    weight = operands_of(node, mark)[1]
    return cast(Node, weight.args[0] if _is_transpose(weight) else weight)


def _layer(node: Node) -> dict[str, Any] | None:
    """`operands` has the positions of the input, the weight and the bias among the arguments."""
    result = tensor_of(node)
    mark: dict[str, Any] = {"operands": (0, 1, 2), "is_transposed": False, "geometry": None}
    if result is None or node.kwargs or has_gaps(result):
        return None
    if result.device.type != "cpu" or not result.is_floating_point():
        return None
    if node.target in _CONVOLUTIONS:
        given = arguments_of(node)
        if (
            given.get("transposed")
            or result.dim() != 4
            or axis_order(result) not in (None, _CHANNELS_LAST)
        ):
            return None
        pairs = [[*given[name], *given[name]][:2] for name in ("padding", "stride", "dilation")]
        if not all(
            isinstance(x, int) for x in (given["groups"], *(x for pair in pairs for x in pair))
        ):
            return None
        mark["geometry"] = (*pairs, given["groups"])
    elif node.target is _aten.addmm.default:
        mark |= {"operands": (1, 2, 0), "is_transposed": True}
    elif node.target is _aten.mm.default:
        mark["is_transposed"] = True
    elif node.target is not _aten.linear.default:
        return None
    x, weight, bias = map(tensor_of, operands_of(node, mark))
    if x is None or weight is None or x.dim() < 2 or weight.dim() != (4 if mark["geometry"] else 2):
        return None
    outputs = result.shape[1 if mark["geometry"] else -1]
    if (bias is not None and expressions(bias.shape) != expressions([outputs])) or not (
        mark["geometry"] or axis_order(result) is None
    ):
        return None
    shape = [max(typical_size(size), 1) for size in x.shape]
    example = shape if mark["geometry"] else [math.prod(shape[:-1]), shape[-1]]
    return mark | {"example": example, "is_channels_last": axis_order(result) is not None}


def _is_transpose(node: Any) -> bool:
    if not isinstance(node, Node):
        return False
    is_permute = node.target is _aten.permute.default and list(node.args[1]) == [1, 0]  # type: ignore[arg-type]
    return is_permute or node.target is _aten.t.default


def _followers(layer: Node, memory: Memory) -> dict[str, Any]:
    """The addition and then the activation that alone read the layer's result.

    Each must be the very next node, so that nothing can happen between them. For an `add_`,
    `sum_into` says whether it writes to the layer's `"result"` or to the `"other"` term.
    """
    found: dict[str, Any] = {"adds": False, "may_overwrite": False}
    found |= {"sum_into": None, "activation": None}
    last = layer
    if (add := _only_reader(last)) is not None and add.target in _ADDS and not add.kwargs:
        others = [each for each in add.args if each is not last]
        if (
            len(add.args) == 2
            and len(others) == 1
            and _is_like(others[0], last)
            and _is_like(add, last)
        ):
            other: Any = others[0]
            is_spent = _is_spent(other, add, memory)
            if add.target is _aten.add.Tensor or add.args[0] is last or is_spent:
                found |= {"adds": True, "may_overwrite": is_spent and other not in layer.args}
                if add.target is _aten.add_.Tensor:
                    found["sum_into"] = "result" if add.args[0] is last else "other"
                last = add
    if (reader := _only_reader(last)) is not None and reader.target in _ACTIVATIONS:
        variant = arguments_of(reader).get("approximate", "")
        found["activation"] = (aten_name(reader).removesuffix("_"), variant)
    return found


def _only_reader(node: Node) -> Node | None:
    return node.next if list(node.users) == [node.next] else None


def _is_like(node: Any, layer: Node) -> bool:
    value, own = tensor_of(node), layer.meta["val"]
    if value is None or (value.dtype, value.device) != (own.dtype, own.device):
        return False
    return expressions(value.shape) == expressions(own.shape) and axis_order(value) == axis_order(
        own
    )


def _is_spent(value: Node, add: Node, memory: Memory) -> bool:
    """Whether a value is a layer's own result, which nothing reads or shares after the addition."""
    source = value
    while source.target in (*_ACTIVATIONS, *_ADDS) and aten_name(source).endswith("_"):
        earlier = source.all_input_nodes[0]
        if len(earlier.users) > 1:
            return False
        source = earlier
    is_fresh = source.target in (*_CONVOLUTIONS, *_ACTIVATIONS, *_ADDS)
    readers = (user for user in value.users if user is not add)
    blocks = memory.blocks(value)
    return is_fresh and all(
        user < add and blocks.isdisjoint(memory.blocks(user)) for user in readers
    )
