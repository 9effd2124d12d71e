"""A case: a graph with real inputs, which the search makes smaller.

An op is a call together with its picks, which are the `getitem` nodes that select its results.
"""

from __future__ import annotations

import hashlib
import operator
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from exportkit._graph.walk import all_nodes, flatten, graph_modules, outputs
from exportkit._minify.eager import EagerRun
from exportkit._minify.symbols import fake_key, fake_value, sizes_of, symbolic_shape
from exportkit._torch.trees.pytree import pytree

_LITERALS = (bool, int, float, complex, str, type(None), torch.dtype, torch.device)


@dataclass(frozen=True, eq=False)
class Case:
    """A graph that takes flat inputs and returns a flat tuple. No part of it is ever changed.

    A node keeps its name from one case to the next, so the search refers to nodes by name.

    Attributes:
        module: The graph, with its attributes and bodies.
        inputs: The value of each placeholder, in order.
        state: The placeholders that stand for a program's state.
        updates: For each leading output that is written back to a placeholder, that placeholder.
        is_body: Whether this is the body of a control-flow op. It must then keep its inputs, and
            the number and order of its outputs.
    """

    module: GraphModule
    inputs: Mapping[str, Any]
    state: frozenset[str] = frozenset()
    updates: tuple[str, ...] = ()
    is_body: bool = False

    @property
    def graph(self) -> Graph:
        return self.module.graph

    @cached_property
    def nodes(self) -> dict[str, Node]:
        return {node.name: node for node in self.graph.nodes}

    @cached_property
    def outputs(self) -> list[Any]:
        return outputs(self.graph)

    @cached_property
    def trial(self) -> Trial:
        return Trial(self.module, self.inputs)

    @cached_property
    def ops(self) -> list[str]:
        """The names of the ops of this graph, without those in its bodies."""
        return [name for name, node in self.nodes.items() if _is_op(node, self.trial.sequences)]

    @cached_property
    def size(self) -> int:
        """How many ops there are, with those in bodies."""
        inner = (node for node in all_nodes(self.module) if node.graph is not self.graph)
        return len(self.ops) + sum(_is_op(node, set()) for node in inner)

    @cached_property
    def fingerprint(self) -> bytes:
        """A hash of the code and the input values, by which a case is known if it comes again."""
        code = [module.code for module in graph_modules(self.module)]
        return _digest([code, self.updates, list(self.inputs.values())])

    def without_grad(self) -> Case:
        """The same case, in which only parameters require grad."""
        inputs = {
            name: value.detach() if type(value) is torch.Tensor else value
            for name, value in self.inputs.items()
        }
        return replace(self, inputs=inputs)

    def op_of(self, node: Node) -> Node:
        """For a pick, the call whose result it selects. Any other node is returned as it is."""
        while _is_pick(node, self.trial.sequences):
            node = node.all_input_nodes[0]
        return node

    def may_be_tensor(self, node: Node) -> bool:
        if node in self.trial.reached:
            return node in self.trial.layouts
        return fake_key(node) is None or isinstance(fake_value(node), torch.Tensor)

    def kind_of(self, node: Node) -> Hashable | None:
        """A key that is equal for tensors that can replace each other, or None if unknown."""
        fake = fake_value(node)
        layout = self.trial.layouts.get(node)
        if layout is None and node not in self.trial.reached:
            layout = _layout(fake)
        return layout and (layout, symbolic_shape(fake))


class Trial(EagerRun):
    """One eager run of a case, which keeps facts about the values but not the values.

    Attributes:
        reached: The nodes that got a value.
        plain: Those whose value is made of tensors and literals.
        sequences: Those whose value is a tuple or a list.
        layouts: The dtype, device, shape and strides of each tensor, or None if it is not dense.
        sizes: For each symbol, its `SymInt` and its value in this run.
    """

    def __init__(self, module: GraphModule, inputs: Mapping[str, Any]) -> None:
        self.reached: set[Node] = set()
        self.plain: set[Node] = set()
        self.sequences: set[Node] = set()
        self.layouts: dict[Node, Hashable | None] = {}
        self.sizes: dict[Any, tuple[torch.SymInt, int]] = {}
        super().__init__(module, inputs)

    def after_node(self, node: Node, value: Any) -> None:
        self.reached.add(node)
        if all(isinstance(leaf, (torch.Tensor, *_LITERALS)) for leaf in flatten(value)):
            self.plain.add(node)
        if isinstance(value, tuple | list):
            self.sequences.add(node)
        if isinstance(value, torch.Tensor):
            self.layouts[node] = _layout(value)
        self.sizes.update(sizes_of(fake_value(node), value))


def _is_op(node: Node, sequences: set[Node]) -> bool:
    return node.op.startswith("call_") and not _is_pick(node, sequences)


def _is_pick(node: Node, sequences: set[Node]) -> bool:
    source = node.args[0] if node.target is operator.getitem else None
    return (
        isinstance(source, Node)
        and source.op.startswith("call_")
        and isinstance(node.args[1], int)
        and (source in sequences or isinstance(fake_value(source), tuple | list))
    )


def _layout(value: Any) -> Hashable | None:
    if not isinstance(value, torch.Tensor) or value.layout is not torch.strided or value.is_nested:
        return None
    axes = [
        (size, "any" if size == "1" else str(step))
        for size, step in zip(map(str, value.shape), value.stride(), strict=True)
    ]
    return value.dtype, value.device, tuple(axes)


def _digest(value: Any) -> bytes:
    result = hashlib.sha256()
    for leaf in pytree.tree_leaves(value):
        if not isinstance(leaf, torch.Tensor):
            result.update(repr(leaf).encode(errors="backslashreplace"))
            continue
        for tensor in leaf.unbind() if leaf.is_nested else [leaf]:
            result.update(f"{tensor.dtype}{tensor.shape}".encode())
            result.update(_bytes_of(tensor))
    return result.digest()


def _bytes_of(tensor: torch.Tensor) -> memoryview:
    if tensor.is_meta:
        return memoryview(b"")
    tensor = tensor.detach().to_dense()
    tensor = tensor.dequantize() if tensor.is_quantized else tensor
    flat = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor).view(-1)
    return flat.view(torch.uint8).numpy().data
