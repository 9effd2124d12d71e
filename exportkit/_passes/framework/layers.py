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
"""From the values of its operands to a scale and a shift, each for all channels or for each."""


@dataclass(frozen=True)
class LinearLayer:
    """A call that multiplies by a weight, and adds a bias if it has an argument for one.

    Attributes:
        node: The call.
        weight: The name of its weight argument.
        bias: The name of its bias argument, or None for a plain product.
        axis: The axis of the result that holds the channels, counted from the end.
        groups: For a weight that has the output channels on its second axis, how many groups it
            holds along the first. None if it has them on the first.
    """

    node: Node
    weight: str
    bias: str | None
    axis: int = -1
    groups: int | None = None

    @property
    def takes_bias(self) -> bool:
        return self.bias is not None or self.node.meta["val"].ndim == 2

    def set_bias_(self, bias: Node) -> None:
        if self.bias is not None:
            set_argument_(self.node, self.bias, bias)
        else:
            self.node.args, self.node.kwargs = (bias, *arguments_of(self.node).values()), {}
            self.node.target = _aten.addmm.default

    def for_weight(self, weight: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
        """A number for each output channel, in a shape that broadcasts to the weight."""
        if self.groups is not None:
            per_group = weight.shape[0] // self.groups
            scale = scale.reshape(self.groups, -1).repeat_interleave(per_group, dim=0)
        return scale.reshape(*scale.shape, *[1] * (weight.ndim - scale.ndim))


def layer_of(node: Any) -> LinearLayer | None:
    """The layer that a node is, if it is one."""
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
    """Folds what follows a layer into its weights, in one graph."""

    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._sharing = Sharing(scope)
        self._evaluator = Evaluator(scope, self._sharing)

    def is_constant(self, argument: Any) -> bool:
        if not isinstance(argument, Node) or argument in self._scope.constants:
            return True
        return argument in self._evaluator.sources and self._sharing.is_settled(argument)

    def fold_(
        self, layer: LinearLayer, ops: Sequence[Node], operands: Sequence[Any], affine: Affine
    ) -> None:
        """Have the layer give the result of the last of `ops`, and erase them, if that is safe.

        Args:
            layer: The layer, whose result only the first of `ops` may read.
            ops: The nodes to replace.
            operands: The nodes and literals of which `affine` takes the values.
            affine: What `ops` do to each channel.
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
            return
        nodes = {argument for argument in inputs if isinstance(argument, Node)}
        new = self._new_arguments(layer, inputs, nodes, affine)
        if new is None:
            return
        beside = min(self._evaluator.sources.get(inputs[0], inputs[:1]), default=None)
        if "weight" in new:
            weight = self._scope.store(new["weight"], None if beside else "weight", beside)
            set_argument_(layer.node, layer.weight, weight)
        if "bias" in new:
            layer.set_bias_(self._scope.store(new["bias"], "bias", beside))
        ops[-1].replace_all_uses_with(layer.node)
        for node in reversed(ops):
            node.graph.erase_node(node)
        self._evaluator.erase_unused_(nodes)

    def _new_arguments(
        self, layer: LinearLayer, inputs: list[Any], nodes: set[Node], affine: Affine
    ) -> dict[str, Values] | None:
        found = dict(self._evaluator.values(nodes))
        if found.keys() != nodes:
            return None
        columns = [found[a] if isinstance(a, Node) else [a] * self._scope.calls for a in inputs]
        results = [_folded(layer, affine, *row) for row in zip(*columns, strict=True)]
        if not all(results):
            return None
        return {name: [result[name] for result in results] for name in results[0]}


def _folded(
    layer: LinearLayer,
    affine: Affine,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    *operands: Any,
) -> dict[str, torch.Tensor]:
    """The weight and the bias, if they change, or nothing if the layer cannot hold them."""
    precise = torch.promote_types(weight.dtype, torch.float32)
    channels = layer.node.meta["val"].shape[layer.axis]
    tensor = partial(torch.as_tensor, dtype=precise, device=weight.device)
    scale, shift = affine(*(None if operand is None else tensor(operand) for operand in operands))
    new = {}
    if scale is not None:
        scale = scale.flatten().expand(channels)
        factor = layer.for_weight(weight, scale)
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
