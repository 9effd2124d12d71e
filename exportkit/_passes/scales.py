"""Folding constant scales and shifts, and batch norm among them, into the layer before them."""

from __future__ import annotations

from typing import Any

from torch.fx import Node

from exportkit._graph.calls import Ops, aten_ops, tensor_of
from exportkit._graph.walk import arguments_of
from exportkit._passes.batch_norm import BATCH_NORMS, fold_one_batch_norm_
from exportkit._passes.framework.layers import Affine, LayerFolder, LinearLayer, layer_of
from exportkit._passes.framework.scope import Scope


def _forms(name: str) -> Ops:
    """The op with a tensor or a number, and in place too."""
    return aten_ops(*(f"{name}{end}.{kind}" for end in ("", "_") for kind in ("Tensor", "Scalar")))


# What each op does to a layer's result, given the other operand and `alpha`.
_LAYER_FIRST: dict[object, Affine] = {
    **dict.fromkeys(_forms("mul"), lambda other, alpha: (other, None)),
    **dict.fromkeys(_forms("div"), lambda other, alpha: (1 / other, None)),
    **dict.fromkeys(_forms("add"), lambda other, alpha: (None, other * alpha)),
    **dict.fromkeys(_forms("sub"), lambda other, alpha: (None, -other * alpha)),
}
_SHIFTS = _forms("add") | _forms("sub")
_COMMUTATIVE = aten_ops("mul.Tensor", "add.Tensor")


def fold_scales_(scope: Scope) -> None:
    folder = LayerFolder(scope)
    for node in list(scope.graph.nodes):
        if node.target in BATCH_NORMS:
            fold_one_batch_norm_(folder, node)
        elif node.target in _LAYER_FIRST and tensor_of(node) is not None:
            _fold_arithmetic_(scope, folder, node)


def _fold_arithmetic_(scope: Scope, folder: LayerFolder, node: Node) -> None:
    arguments = arguments_of(node)
    first, other, alpha = arguments["self"], arguments["other"], arguments.get("alpha", 1)
    if node.target in _COMMUTATIVE and alpha == 1 and folder.is_constant(first):
        first, other = other, first
    layer = layer_of(first)
    if layer is None or not (_is_per_channel(other, layer) and folder.is_constant(other)):
        return
    # One op on the result is not worth a second copy of a weight that something else uses.
    if node.target in _SHIFTS or not _is_shared(scope, arguments_of(layer.node)[layer.weight]):
        folder.fold_(layer, [node], [other, alpha], _LAYER_FIRST[node.target])


def _is_per_channel(operand: Any, layer: LinearLayer) -> bool:
    value = tensor_of(operand)
    if value is None:
        return isinstance(operand, int | float)
    sizes = enumerate(value.shape, -value.ndim)
    return all(isinstance(size, int) and (size == 1 or axis == layer.axis) for axis, size in sizes)


def _is_shared(scope: Scope, weight: Node) -> bool:
    tied = [node for node in scope.constants if scope.memory.may_share(node, weight)]
    return sum(len(node.users) for node in tied) > 1
