"""Writing the graph of each part, and the graph that calls the parts."""

from __future__ import annotations

import operator
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence, Set
from itertools import count
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from exportkit._graph.calls import is_number
from exportkit._graph.copy import copy_meta, module_around
from exportkit._graph.edit.split import copy_node
from exportkit._graph.names import Namespace
from exportkit._graph.stacks import common_stack, stack_of
from exportkit._graph.types.recorded import sizes_from_data
from exportkit._graph.walk import attributes_of
from exportkit._partition.parts.borders import Borders, PartPlan, axes_of
from exportkit._partition.pieces import constant_of, sizes_in
from exportkit._torch.fx.codegen import set_name_
from exportkit._torch.shapes.symbols import expression, path_to_axis

aten = torch.ops.aten
_PART_PREFIX = "part_"


class _GraphCopy:
    """Copies nodes of the whole program into a new graph."""

    def __init__(self, asserted: Set[Node]) -> None:
        self.graph = Graph()
        self.asserted = asserted
        self.values: dict[Node, Any] = {}
        # For each dynamic size that the new graph has, an int node, or a tensor and its axis.
        self.sizes: dict[Any, tuple[Node, int | None]] = {}

    def value(self, node: Node) -> Any:
        """What stands for a node in the new graph. A body or a formula is copied on first use."""
        if node not in self.values:
            if node in self.asserted:
                return self.copy(node)
            if (constant := constant_of(node)) is not node:
                return constant
            is_size = node.target is aten.sym_size.int
            if is_size and (found := self.sizes.get(expression(node.meta["val"]))):
                self.bind(node, self.read_size(*found, like=node))
            else:
                self.copy(node)
        return self.values[node]

    def copy(self, node: Node) -> Node:
        inputs = {source: self.value(source) for source in node.all_input_nodes}
        return self.bind(node, copy_node(self.graph, node, inputs))

    def bind(self, node: Node, copy: Node) -> Node:
        self.values[node] = copy
        self.note_sizes(copy)
        return copy

    def note_sizes(self, node: Node) -> None:
        for size, axis in axes_of(node):
            self.sizes.setdefault(size, (node, axis))
        if is_number(node):
            self.sizes |= dict.fromkeys(sizes_in(node), (node, None))

    def read_size(self, source: Node, axis: int | None, like: Node) -> Node:
        """A node for one entry of `sizes`, with the name and the metadata of `like`."""
        if axis is None:
            return source
        node = self.graph.call_function(aten.sym_size.int, (source, axis))
        set_name_(node, like.name)
        node.meta = copy_meta(like.meta)
        return node


class OuterGraph(_GraphCopy):
    """The graph that calls the parts, and runs the rest itself.

    A part is called with `wrap`, which is a plain call of its body. `invoke_subgraph` would not do:
    with grad enabled it traces its body in every call, and makes all its results require grad.

    Args:
        taken: The names of the model's own attributes, beside which `module()` puts the bodies.

    Attributes:
        graph: The finished graph.
        bodies: The module that it calls for each part, in order. Its placeholders are those of the
            part's program: the weights, and then the inputs.
        attributes: What the graph's `get_attr` nodes name.
    """

    def __init__(
        self, source: GraphModule, borders: Borders, weights: Set[Node], taken: Set[str]
    ) -> None:
        super().__init__(borders.asserted)
        self._source, self._weights = source, weights
        self._names = Namespace(node.name for node in source.graph.nodes)
        self.attributes = attributes_of(source.graph.nodes, source)
        self.bodies: list[GraphModule] = []
        self._numbers = _free_numbers({*self.attributes, *taken})
        self._given: dict[Any, list[Any]] = defaultdict(list)
        steps: dict[int, list[Node]] = defaultdict(list)
        for node, phase in borders.phases.items():
            if node.op == "placeholder":
                self.copy(node)
            elif node.op == "call_function" and phase % 2 == 0 and node not in borders.formulas:
                steps[phase].append(node)
        for size in self.sizes:
            for symbol in size.free_symbols:
                self._given[symbol].append(size)
        for phase in sorted({*steps, *borders.parts}):
            if phase in borders.parts:
                self._call(borders.parts[phase])
            for node in steps[phase]:
                self.copy(node)
        self.copy(source.graph.output_node())

    def _call(self, part: PartPlan) -> None:
        held = sorted(node for node in part.operands if node in self._weights)
        taken = [node for node in part.operands if node not in self._weights]
        taken.sort(key=lambda node: (is_number(node), node))
        operands = [self.value(node) for node in (*held, *taken)]
        stack = {"nn_module_stack": common_stack(filter(stack_of, part.calls))}
        roots = [self._read_root(size, stack) for size in self._missing_sizes(taken)]
        graph = _body_graph(_GraphCopy(self.asserted), part, held, [*taken, *roots])
        body = module_around(graph, self._source)
        body.meta = {}
        name = f"{_PART_PREFIX}{next(self._numbers)}"
        self.attributes[name] = body
        self.bodies.append(body)
        attribute = self._add("get_attr", name, (), name, stack)
        arguments = (attribute, *operands, *roots)
        meta = {**stack, "val": tuple(node.meta["val"] for node in part.results)}
        if bindings := _bindings(part):
            meta["unbacked_bindings"] = bindings
        target = torch.ops.higher_order.wrap
        call = self._add("call_function", target, arguments, f"call_{name}", meta)
        for index, node in enumerate(part.results):
            item = self.graph.call_function(operator.getitem, (call, index))
            set_name_(item, node.name)
            kept = ("val", "nn_module_stack", "stack_trace")
            item.meta = copy_meta({key: node.meta[key] for key in kept if key in node.meta})
            self.bind(node, item)

    def _missing_sizes(self, inputs: Sequence[Node]) -> list[Any]:
        """The sizes that a part must also take, to know every symbol in the sizes of its inputs.

        An axis of size `a*b` gives neither `a` nor `b`.
        """
        known = {size for node in inputs for size in sizes_in(node)}
        symbols = sorted({symbol for size in known for symbol in size.free_symbols}, key=str)
        needed = (size for s in symbols for size in ([s] if s in self.sizes else self._given[s]))
        return [size for size in dict.fromkeys(needed) if size not in known]

    def _read_root(self, size: Any, meta: dict[str, Any]) -> Node:
        source, axis = self.sizes[size]
        if axis is not None:
            meta = {**meta, "val": source.meta["val"].shape[axis]}
            source = self._add("call_function", aten.sym_size.int, (source, axis), "size", meta)
            self.note_sizes(source)
        return source

    def _add(self, op: str, target: Any, args: Any, name: str, meta: dict[str, Any]) -> Node:
        node = self.graph.create_node(op, target, args)
        set_name_(node, self._names.claim(name))
        node.meta = copy_meta(meta)
        return node


def _body_graph(
    body: _GraphCopy, part: PartPlan, held: Sequence[Node], taken: Sequence[Node]
) -> Graph:
    for node in held:
        body.copy(node)
    inputs = {node: _add_input(body, node) for node in taken}
    body.values |= inputs
    for node in part.calls:
        body.copy(node)
    body.graph.output(tuple(body.values[node] for node in part.results))
    names = Namespace(node.name for node in set(body.graph.nodes).difference(inputs.values()))
    for node, placeholder in inputs.items():
        name = names.claim(node.name)
        set_name_(placeholder, name)
        placeholder.target = name
    return body.graph


def _add_input(body: _GraphCopy, node: Node) -> Node:
    placeholder = body.graph.placeholder("value")
    placeholder.meta["val"] = node.meta["val"]
    body.note_sizes(placeholder)
    return placeholder


def _bindings(part: PartPlan) -> dict[Any, Any]:
    """Where each size that the part reads from data shows in its results."""
    symbols = {symbol for node in part.calls for symbol in sizes_from_data(node)}
    found: dict[Any, Any] = {}
    for index, node in enumerate(part.results):
        for size, axis in axes_of(node):
            if size in symbols:
                found.setdefault(size, path_to_axis(index, axis))
    return found


def _free_numbers(attributes: Set[str]) -> Iterator[int]:
    """Numbers for the parts. They follow those of earlier parts and of the model's own names."""
    return count(1 + max(map(part_number, attributes), default=-1))


def part_number(attribute: str) -> int:
    """The number in a name such as `part_3`, or -1 for any other name."""
    match = re.fullmatch(rf"{_PART_PREFIX}(\d+)", attribute)
    return int(match[1]) if match else -1
