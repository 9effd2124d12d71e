"""Folding `y * scale + shift` into the convolution or linear layer that made `y`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.fx import Node

from exportkit._graph.calls import (
    READS_SHAPE_ONLY,
    aten_ops,
    same_layout,
    set_argument_,
    tensor_of,
)
from exportkit._graph.walk import arguments_of
from exportkit._passes.framework.evaluation import Evaluator
from exportkit._passes.framework.scope import Scope, Values
from exportkit._passes.framework.sharing import Sharing

_aten = torch.ops.aten
_TRANSPOSED = aten_ops("conv_transpose1d", "conv_transpose2d.input", "conv_transpose3d.input")
CONVOLUTIONS = _TRANSPOSED | aten_ops(
    "convolution", *(f"conv{rank}d{kind}" for rank in (1, 2, 3) for kind in ("", ".padding"))
)
_PRODUCTS = aten_ops("mm", "matmul")

Affine = Callable[..., tuple[torch.Tensor | None, torch.Tensor | None]]
"""Computes an op's scale and shift from its operands. Each is a number for every channel, one
number for all channels, or None if the op does not scale or does not shift."""


@dataclass(frozen=True)
class LinearLayer:
    """A call that multiplies by a weight, and adds a bias if it has an argument for one.

    Attributes:
        node: The call.
        weight: The name of its weight argument.
        bias: The name of its bias argument, or None for a plain product such as `mm`.
        axis: The axis of the result that holds the channels, counted from the end.
        groups: None if the output channels are the weight's first axis. If they are its second, as
            in a transposed convolution or `x @ w`, the number of groups along its first axis.
    """

    node: Node
    weight: str
    bias: str | None
    axis: int = -1
    groups: int | None = None

    @property
    def takes_bias(self) -> bool:
        """Whether a bias can be set. A product of two matrices takes one by becoming `addmm`."""
        return self.bias is not None or self.node.meta["val"].ndim == 2

    def set_bias_(self, bias: Node) -> None:
        if self.bias is not None:
            set_argument_(self.node, self.bias, bias)
        else:
            self.node.args, self.node.kwargs = (bias, *arguments_of(self.node).values()), {}
            self.node.target = _aten.addmm.default

    def broadcast_to_weight(self, weight: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
        """Reshape a scale for each output channel, so that it broadcasts against the weight."""
        if self.groups is not None:
            per_group = weight.shape[0] // self.groups
            scale = scale.reshape(self.groups, -1).repeat_interleave(per_group, dim=0)
        return scale.reshape(*scale.shape, *[1] * (weight.ndim - scale.ndim))


def layer_of(node: Any) -> LinearLayer | None:
    """Describe the node if it is a convolution or a matrix product with a floating weight."""
    if tensor_of(node) is None:
        return None
    op, arguments = node.target, arguments_of(node)
    weight = next((key for key in ("weight", "mat2", "other") if key in arguments), "")
    value = tensor_of(arguments.get(weight))
    if value is None or not value.is_floating_point() or value.dtype != node.meta["val"].dtype:
        return None
    if op in CONVOLUTIONS:
        transposed = arguments.get("transposed", op in _TRANSPOSED)
        groups = arguments["groups"] if transposed else None
        return LinearLayer(node, weight, "bias", 1 - value.ndim, groups)
    if value.ndim != 2:
        return None
    if op is _aten.linear.default:
        return LinearLayer(node, weight, "bias")
    if op is _aten.addmm.default and arguments["alpha"] == arguments["beta"] == 1:
        return LinearLayer(node, weight, "self", groups=1)
    return LinearLayer(node, weight, None, groups=1) if op in _PRODUCTS else None


class LayerFolder:
    """Folds the ops that follow the layers of one graph into the weights of those layers."""

    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._sharing = Sharing(scope)
        self._evaluator = Evaluator(scope, self._sharing)

    def is_constant(self, argument: Any) -> bool:
        """Whether an argument is a literal, or a node whose value can be computed now."""
        if not isinstance(argument, Node) or argument in self._scope.constants:
            return True
        return argument in self._evaluator.sources and self._sharing.keeps_value(argument)

    def fold_(
        self, layer: LinearLayer, ops: Sequence[Node], operands: Sequence[Any], affine: Affine
    ) -> bool:
        """Change the layer's weights so that it does the work of `ops`, and erase those.

        Args:
            layer: The layer. Nothing is folded unless only the first of `ops` reads its result.
            ops: The nodes to replace. The layer takes over the users of the last one.
            operands: The nodes and literals whose values are passed to `affine`.
            affine: Computes the scale and the shift that `ops` apply.

        Returns:
            Whether the ops were folded. If that is not safe, nothing is changed.
        """
        arguments = arguments_of(layer.node)
        bias = arguments[layer.bias] if layer.bias else None
        inputs: list[Any] = [arguments[layer.weight], bias, *operands]
        readers = {user for user in layer.node.users if user.target not in READS_SHAPE_ONLY}
        if not (
            readers == {ops[0]}
            and all(map(self.is_constant, inputs))
            and same_layout(layer.node.meta["val"], ops[-1].meta["val"])
        ):
            return False
        nodes = {argument for argument in inputs if isinstance(argument, Node)}
        new = self._new_arguments(layer, inputs, nodes, affine)
        if new is None:
            return False
        named_after = min(self._evaluator.sources.get(inputs[0], inputs[:1]), default=None)
        if "weight" in new:
            weight = self._scope.add_constant_(
                new["weight"], None if named_after else "weight", named_after
            )
            set_argument_(layer.node, layer.weight, weight)
        if "bias" in new:
            layer.set_bias_(self._scope.add_constant_(new["bias"], "bias", named_after))
        ops[-1].replace_all_uses_with(layer.node)
        for node in reversed(ops):
            node.graph.erase_node(node)
        self._evaluator.erase_unused_(nodes)
        return True

    def _new_arguments(
        self, layer: LinearLayer, inputs: list[Any], nodes: set[Node], affine: Affine
    ) -> dict[str, Values] | None:
        found = dict(self._evaluator.values(nodes))
        if found.keys() != nodes:
            return None
        columns = [
            found[a] if isinstance(a, Node) else [a] * self._scope.call_count for a in inputs
        ]
        results = [_folded_weights(layer, affine, *row) for row in zip(*columns, strict=True)]
        if not all(results):
            return None
        return {name: [result[name] for result in results] for name in results[0]}


def _folded_weights(
    layer: LinearLayer,
    affine: Affine,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    *operands: Any,
) -> dict[str, torch.Tensor]:
    """The new `weight` and `bias`, where they change. It is empty if the fold must not be made."""
    precise = torch.promote_types(weight.dtype, torch.float32)
    channels = layer.node.meta["val"].shape[layer.axis]
    tensor = partial(torch.as_tensor, dtype=precise, device=weight.device)
    scale, shift = affine(*(None if operand is None else tensor(operand) for operand in operands))
    new = {}
    if scale is not None:
        scale = scale.flatten().expand(channels)
        factor = layer.broadcast_to_weight(weight, scale)
        new["weight"] = torch.mul(weight, factor, out=torch.empty_like(weight))
        if _underflows(weight, factor, new["weight"]):
            return {}
        bias = None if bias is None else bias * scale
    if shift is not None:
        shift = shift.flatten().expand(channels)
        bias = shift if bias is None else bias + shift
    if bias is not None:
        if not layer.takes_bias:
            return {}
        new["bias"] = bias.to(weight.dtype, copy=True)
    return new if all(value.isfinite().all() for value in new.values()) else {}


def _underflows(weight: torch.Tensor, factor: torch.Tensor, product: torch.Tensor) -> bool:
    """Whether a factor shrinks an element to where its dtype has fewer digits, or none.

    A large input would multiply the error. A subnormal bias does no such harm, as its error is
    only added.
    """
    subnormal = product.abs() < torch.finfo(product.dtype).tiny
    return bool((subnormal & (weight != 0) & (factor != 0) & (factor.abs() < 1)).any())
