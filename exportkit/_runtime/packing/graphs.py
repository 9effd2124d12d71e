"""Copies of a runner's graph in which the marked layers run on packed weights."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import fx

from exportkit._graph.calls import aten_name, aten_ops
from exportkit._graph.direct import direct_module
from exportkit._graph.walk import placeholders
from exportkit._runtime.packing import PACKED
from exportkit._runtime.packing.find import operands_of, stored_weight_of
from exportkit._runtime.packing.layers import PackedLayer
from exportkit._torch.kernels.packed import runs_plainly

_PLAIN = (torch.Tensor, torch.nn.Parameter)
# Between the layers of a small model these are most of the calls, and as methods they are quicker.
_VIEWS = aten_ops("view.default", "reshape.default", "transpose.int", "permute.default")


class PackedGraphs:
    """The packed layers of one checked module.

    A runner may run copies of its graph that test indices. They have the same nodes in the same
    order, so a layer is known by its position, and all copies share its packed weights.
    """

    def __init__(self, module: fx.GraphModule) -> None:
        marked = {i: node for i, node in enumerate(module.graph.nodes) if PACKED in node.meta}
        self._layers = {i: PackedLayer(node.meta[PACKED]) for i, node in marked.items()}
        # A layer with a tied weight may read another input here than it did in the program.
        slots = {node: slot for slot, node in enumerate(placeholders(module.graph))}
        self._slots = {i: slots[stored_weight_of(x, x.meta[PACKED])] for i, x in marked.items()}
        self._copies: WeakKeyDictionary[fx.GraphModule, fx.GraphModule] = WeakKeyDictionary()

    def prepare(self, weights: Sequence[Any]) -> None:
        """Pack the weights now, so that the first call does not wait."""
        for index, layer in self._layers.items() if runs_plainly() else ():
            if type(weight := weights[self._slots[index]]) in _PLAIN:
                layer.kernel(weight, None)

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
        """A copy that first gets the kernel of every layer, and then hands each to its layer."""
        result = direct_module(module)
        graph = result.graph
        nodes, inputs = list(graph.nodes), placeholders(graph)
        start, transposes = inputs[-1].next, set[fx.Node]()
        for index, layer in self._layers.items():
            count = layer.mark["adds"] + (layer.mark["activation"] is not None)
            node, *fused = nodes[index : index + 1 + count]
            x, weight, bias = operands_of(node, layer.mark)
            stored = inputs[self._slots[index]]
            other = next(a for a in fused[0].args if a is not node) if layer.mark["adds"] else None
            with graph.inserting_before(node if layer.mark["checks_late"] else start):
                kernel = graph.call_function(_function(layer.kernel), (stored, bias))
            node.target, node.args = _function(layer.run), (kernel, x, stored, bias, other)
            if fused:
                fused[-1].replace_all_uses_with(node)
            for each in reversed(fused):
                graph.erase_node(each)
            transposes |= {weight} - {stored}
        for node in transposes:
            if not node.users:
                graph.erase_node(node)
        for node in graph.nodes:
            if node.target in _VIEWS and not node.kwargs:
                node.op, node.target = "call_method", aten_name(node)
        result.recompile()
        return result


def _function(method: Any) -> Any:
    """fx calls a function by its name, which a bound method would make it look up in our module."""
    function: Any = partial(method)
    function.__name__ = f"packed_{method.__name__}"
    return function
