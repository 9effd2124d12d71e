"""Folding constant scales and shifts, and batch norm among them, into the layer before them."""

from __future__ import annotations

from typing import Any

from torch.fx import Node

from exportkit._passes.batch_norm import BATCH_NORMS, fold_one_batch_norm_
from exportkit._passes.rewrite.calls import arguments_of, aten_name, tensor_of
from exportkit._passes.rewrite.layers import Affine, Layer, LayerFolder, layer_of
from exportkit._passes.rewrite.scope import Scope

# What each op does to a layer's result, given the other operand and `alpha`.
_LAYER_FIRST: dict[str, Affine] = {
    "mul": lambda other, alpha: (other, None),
    "div": lambda other, alpha: (1 / other, None),
    "add": lambda other, alpha: (None, other * alpha),
    "sub": lambda other, alpha: (None, -other * alpha),
}
_COMMUTATIVE = ("mul", "add")


def fold_scales_(scope: Scope) -> None:
    folder = LayerFolder(scope)
    for node in list(scope.graph.nodes):
        name = aten_name(node)
        if name in BATCH_NORMS:
            fold_one_batch_norm_(folder, node)
        elif name.removesuffix("_") in _LAYER_FIRST and tensor_of(node) is not None:
            _fold_arithmetic_(scope, folder, node)


def _fold_arithmetic_(scope: Scope, folder: LayerFolder, node: Node) -> None:
    name, arguments = aten_name(node), arguments_of(node)
    first, other, alpha = arguments["self"], arguments["other"], arguments.get("alpha", 1)
    if name in _COMMUTATIVE and alpha == 1 and folder.is_constant(first):
        first, other = other, first
    name = name.removesuffix("_")
    layer = layer_of(first)
    if layer is None or arguments.get("rounding_mode") or not _is_per_channel(other, layer):
        return
    if not folder.is_constant(other):
        return
    # One op on the result is not worth a second copy of a weight that something else uses.
    if name in ("add", "sub") or not _is_shared(scope, arguments_of(layer.node)[layer.weight]):
        folder.fold_(layer, [node], [other, alpha], _LAYER_FIRST[name])


def _is_per_channel(operand: Any, layer: Layer) -> bool:
    value = tensor_of(operand)
    if value is None:
        return isinstance(operand, int | float)
    sizes = enumerate(value.shape, -value.ndim)
    return all(isinstance(size, int) and (size == 1 or axis == layer.axis) for axis, size in sizes)


def _is_shared(scope: Scope, weight: Node) -> bool:
    tied = [node for node in scope.constants if scope.memory.may_share(node, weight)]
    return sum(len(node.users) for node in tied) > 1
