"""Describing nodes and graphs as text, which is equal only if they compute the same thing."""

from __future__ import annotations

import hashlib
from typing import Any

import torch
from torch.fx import GraphModule, Node

from exportkit._graph.walk import attribute_of
from exportkit._torch.shapes.symbols import SYMBOLIC, expression


def operands_of(node: Node) -> list[Node]:
    """A node's inputs, each once. The subgraphs that it names are part of its label instead."""
    return [source for source in node.all_input_nodes if source.op != "get_attr"]


class Labels:
    """Computes the labels of nodes and the hashes of graphs. It caches, so they must not change."""

    def __init__(self) -> None:
        self._values: dict[Node, str] = {}
        self._digests: dict[GraphModule, str] = {}
        self._expressions: dict[object, str] = {}

    def label(self, node: Node) -> str:
        """A node's op, constants and annotations, and the types of its operands and result."""
        operands = operands_of(node)
        names = {operand: f"%{index}" for index, operand in enumerate(operands)}
        types = ", ".join(map(self.type_of, operands))
        return f"{self._call(node, names)}: {types} -> {self.type_of(node)}"

    def type_of(self, node: Node) -> str:
        """A node's recorded type as text: for a tensor, its dtype, device, shape and strides."""
        if node not in self._values:
            self._values[node] = self._text(node.meta.get("val"), {})
        return self._values[node]

    def digest(self, module: GraphModule) -> str:
        """A hash of what a graph computes, whatever its nodes are called."""
        if module not in self._digests:
            nodes = [node for node in module.graph.nodes if node.op != "get_attr"]
            names = {node: f"%{index}" for index, node in enumerate(nodes)}
            lines = [repr(module.meta.get("nested_region_config"))]
            for node in nodes:
                is_input = node.op == "placeholder"
                lines.append(self.type_of(node) if is_input else self._call(node, names))
            self._digests[module] = hashlib.sha256("\n".join(lines).encode()).hexdigest()
        return self._digests[module]

    def _call(self, node: Node, names: dict[Node, str]) -> str:
        arguments = self._text((node.args, sorted(node.kwargs.items())), names)
        return f"{_name_of(node.target)}{arguments}{node.meta.get('custom') or ''}"

    def _text(self, value: Any, names: dict[Node, str]) -> str:
        if isinstance(value, Node):
            return self._attribute(value) if value.op == "get_attr" else names[value]
        if isinstance(value, tuple | list):
            return f"[{', '.join([self._text(item, names) for item in value])}]"
        if isinstance(value, dict):
            return f"dict{self._text(list(value.items()), names)}"
        if isinstance(value, torch.Tensor):
            return self._tensor(value)
        if isinstance(value, SYMBOLIC):
            return self._expression(expression(value))
        return repr(value)  # It tells 1 from 1.0 and True, and 0.0 from -0.0.

    def _attribute(self, node: Node) -> str:
        value = attribute_of(node)
        return self.digest(value) if isinstance(value, GraphModule) else f"<{id(value)}>"

    def _tensor(self, tensor: torch.Tensor) -> str:
        kind = f"{tensor.dtype} {tensor.device} {tensor.layout}"
        if tensor.is_nested:
            return f"{kind} <{id(tensor)}>"
        shape = [self._text(size, {}) for size in tensor.shape]
        if tensor.layout is not torch.strided:
            return f"{kind} {shape}"
        # A body is traced once, and its views are only valid for the strides that it saw.
        pairs = zip(shape, tensor.stride(), strict=True)
        return f"{kind} {shape} {[self._text(stride, {}) for size, stride in pairs if size != '1']}"

    def _expression(self, expression: object) -> str:
        if expression not in self._expressions:  # sympy prints slowly.
            self._expressions[expression] = str(expression)
        return self._expressions[expression]


def _name_of(target: object) -> str:
    """A name without the memory address that `str` gives a Python function."""
    qualified = getattr(target, "__qualname__", None) if callable(target) else None
    is_python = qualified is not None and hasattr(target, "__code__")
    return f"{target.__module__}.{qualified}" if is_python else str(target)
