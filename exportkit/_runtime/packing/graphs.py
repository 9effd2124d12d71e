"""Copies of a runner's graph in which the marked layers run on packed weights."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import fx

from exportkit._graph.direct import direct_module
from exportkit._runtime.packing import PACKED
from exportkit._runtime.packing.layers import PackedLayer
from exportkit._torch.kernels.packed import runs_plainly

_PLAIN = (torch.Tensor, torch.nn.Parameter)


class PackedGraphs:
    """The packed layers of one checked module.

    A runner may run copies of its graph that test indices. They have the same nodes in the same
    order, so a layer is known by its position, and all copies share its packed weights.
    """

    def __init__(self, module: fx.GraphModule) -> None:
        nodes = enumerate(module.graph.nodes)
        self._layers = {
            i: PackedLayer(node.meta[PACKED]) for i, node in nodes if PACKED in node.meta
        }
        self._copies: WeakKeyDictionary[fx.GraphModule, fx.GraphModule] = WeakKeyDictionary()

    def prepare(self, weights: Sequence[Any]) -> None:
        """Pack the weights now, so that the first call does not wait."""
        for layer in self._layers.values() if runs_plainly() else ():
            if type(weight := weights[layer.mark["slot"]]) in _PLAIN:
                layer.prepare(weight)

    def for_call(self, module: fx.GraphModule, operands: Sequence[Any]) -> fx.GraphModule:
        """The packed copy of the graph, or the graph itself if the call needs its ordinary ops."""
        tracks = torch.is_grad_enabled()
        for value in operands:
            if type(value) in _PLAIN:
                if tracks and value.requires_grad:
                    return module
            elif isinstance(value, torch.Tensor):
                return module
        if not runs_plainly():
            return module
        if module not in self._copies:
            self._copies[module] = self._packed(module)
        return self._copies[module]

    def _packed(self, module: fx.GraphModule) -> fx.GraphModule:
        result = direct_module(module)
        nodes = list(result.graph.nodes)
        for index, layer in self._layers.items():
            count = layer.mark["adds"] + (layer.mark["activation"] is not None)
            node, *fused = nodes[index : index + 1 + count]
            operands = [
                node.args[i] if i < len(node.args) else None for i in layer.mark["operands"]
            ]
            other = next(x for x in fused[0].args if x is not node) if layer.mark["adds"] else None
            node.target, node.args = _function_of(layer), (*operands, other)
            if fused:
                fused[-1].replace_all_uses_with(node)
            for each in reversed(fused):
                result.graph.erase_node(each)
        result.recompile()
        return result


def _function_of(layer: PackedLayer) -> Any:
    def packed_layer(*operands: Any) -> Any:  # fx needs a function with a name.
        return layer(*operands)

    return packed_layer
