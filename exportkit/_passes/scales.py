"""Folding constant scales, constant shifts and batch norms into the layer before them."""

from __future__ import annotations

from typing import Any

from torch.fx import Node

from exportkit._graph.calls import Ops, aten_ops, tensor_of
from exportkit._graph.walk import arguments_of
from exportkit._passes.batch_norm import BATCH_NORMS, fold_one_batch_norm_
from exportkit._passes.framework.layers import Affine, LayerFolder, LinearLayer, layer_of
from exportkit._passes.framework.scope import Scope


def _overloads(name: str) -> Ops:
    """The overloads of an arithmetic op that take a tensor or a number, in place or not."""
    return aten_ops(*(f"{name}{end}.{kind}" for end in ("", "_") for kind in ("Tensor", "Scalar")))


# The scale and shift that each op applies to its first operand, given its second one and `alpha`.
_SCALE_AND_SHIFT: dict[object, Affine] = {
    **dict.fromkeys(_overloads("mul"), lambda other, alpha: (other, None)),
    **dict.fromkeys(_overloads("div"), lambda other, alpha: (1 / other, None)),
    **dict.fromkeys(_overloads("add"), lambda other, alpha: (None, other * alpha)),
    **dict.fromkeys(_overloads("sub"), lambda other, alpha: (None, -other * alpha)),
}
_SHIFTS = _overloads("add") | _overloads("sub")
_COMMUTATIVE = aten_ops("mul.Tensor", "add.Tensor")


def fold_scales_(scope: Scope) -> bool:
    """The step that folds them. It goes in graph order, so that a whole chain of them folds."""
    folder = LayerFolder(scope)
    changed = False
    for node in list(scope.graph.nodes):
        if node.target in BATCH_NORMS:
            changed |= fold_one_batch_norm_(folder, node)
        elif node.target in _SCALE_AND_SHIFT and tensor_of(node) is not None:
            changed |= _fold_arithmetic_(scope, folder, node)
    return changed


def _fold_arithmetic_(scope: Scope, folder: LayerFolder, node: Node) -> bool:
    arguments = arguments_of(node)
    first, other, alpha = arguments["self"], arguments["other"], arguments.get("alpha", 1)
    if node.target in _COMMUTATIVE and alpha == 1 and folder.is_constant(first):
        first, other = other, first
    layer = layer_of(first)
    if layer is None or not (_is_per_channel(other, layer) and folder.is_constant(other)):
        return False
    # Scaling a weight that another node uses would store it twice, to save only one cheap op.
    if node.target not in _SHIFTS and _is_shared(scope, arguments_of(layer.node)[layer.weight]):
        return False
    return folder.fold_(layer, [node], [other, alpha], _SCALE_AND_SHIFT[node.target])


def _is_per_channel(operand: Any, layer: LinearLayer) -> bool:
    value = tensor_of(operand)
    if value is None:
        return isinstance(operand, int | float)
    sizes = enumerate(value.shape, -value.ndim)
    return all(isinstance(size, int) and (size == 1 or axis == layer.axis) for axis, size in sizes)


def _is_shared(scope: Scope, weight: Node) -> bool:
    tied = [node for node in scope.constants if scope.memory.may_share(node, weight)]
    return sum(len(node.users) for node in tied) > 1
