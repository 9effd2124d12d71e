"""Writing the graph of one stage."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

from exportkit._graph.calls import is_arithmetic, is_number
from exportkit._graph.edit.split import copy_node
from exportkit._graph.names import Namespace, is_safe_name
from exportkit._partition.pieces import constant_of, kept_sizes
from exportkit._partition.plan import StagePlan
from exportkit._tensors.strides import axis_order, expanded_axes, is_contiguous
from exportkit._torch.shapes.fake import FakeTensorMode
from exportkit._torch.shapes.symbols import expression

aten = torch.ops.aten
_CONTIGUOUS = {"memory_format": torch.contiguous_format}


class StageGraph:
    """The graph of a stage: it unpacks what it receives, runs its calls, and packs what it sends.

    Every tensor is sent contiguous, because process groups require that. A size `n` that no sent
    tensor has as an axis is sent as a carrier, which is an empty tensor of shape `(0, n)`.

    Attributes:
        graph: The finished graph.
        inputs: The placeholders of its user inputs.
    """

    def __init__(
        self, plan: StagePlan, index: int, names: Sequence[str], mode: FakeTensorMode
    ) -> None:
        self.graph = Graph()
        self._plan, self._index, self._mode = plan, index, mode
        self._names = Namespace(names)
        self._values: dict[Node, Any] = {}
        self._received: dict[Node, Node] = {}
        self._sizes: dict[Any, Node] = {}
        self._axes: dict[Any, tuple[Node, int]] = {}
        stage = plan.stages[index]
        stack = next((n.meta.get("nn_module_stack") for n in stage.calls), None) or {}
        self._root_stack = dict(list(stack.items())[:1])

        for node in sorted(stage.held):
            self._copy(node)
        self.inputs = self._receive() if index else list(map(self._copy, plan.inputs))
        for node in stage.calls:
            self._copy(node)
        updates = [self._value(value) for _, value in stage.updates]
        last = index == plan.cuts.last
        results = map_arg(plan.results, self._value) if last else self._send()
        self.graph.output((*updates, *results))
        self._drop_unused_numbers()

    def _value(self, node: Node) -> Any:
        """The node or literal that stands for a node of the whole program, made on first use."""
        if node not in self._values:
            self._values[node] = self._recompute(node)
        return self._values[node]

    def _copy(self, node: Node) -> Node:
        inputs = {source: self._value(source) for source in node.all_input_nodes}
        copy = self._values[node] = copy_node(self.graph, node, inputs)
        self._note_sizes(copy)
        return copy

    def _recompute(self, node: Node) -> Any:
        """Make the value of a node that is not one of this stage's own calls."""
        if node.op == "get_attr":
            return self._copy(node)
        if node in self._plan.tokens:
            return self._value(self._plan.tokens[node])
        if node in self._received:
            return self._unpacked(node)
        if (constant := constant_of(node)) is not node:
            return constant
        return self._copy(node) if is_arithmetic(node) else self._size(node.meta["val"])

    def _receive(self) -> list[Node]:
        stage = self._plan.stages[self._index]
        for node in stage.received:
            name = node.name if is_safe_name(node.name) else self._names.claim(node.name)
            self._received[node] = self._placeholder(name, self._dense(node.meta["val"]))
        carriers = [
            self._placeholder(self._names.claim("size"), self._carrier(size))
            for size in stage.sizes.values()
        ]
        return [*self._received.values(), *carriers]

    def _unpacked(self, node: Node) -> Node:
        """A received tensor, laid out in memory as it was before it was sent.

        Its expanded axes and the order of its axes are restored, because views, writes and the
        order of random numbers rely on both.
        """
        tensor, value = self._received[node], node.meta["val"]
        expanded = expanded_axes(value)
        for axis in expanded:
            tensor = self._view(aten.slice.Tensor, tensor, axis, 0, 1)
        if (order := axis_order(value)) is not None:
            tensor = self._contiguous(self._view(aten.permute.default, tensor, list(order)))
            back = [order.index(axis) for axis in range(len(order))]
            tensor = self._view(aten.permute.default, tensor, back)
        elif expanded or self._plan.is_written_in(node, self._index):
            # A slice is copied to close its gaps. A tensor that this stage writes is copied because
            # it belongs to the caller, and autograd forbids writing to it.
            tensor = self._contiguous(tensor)
        if not expanded:
            return tensor
        shape = [self._size(n) if axis in expanded else -1 for axis, n in enumerate(value.shape)]
        return self._view(aten.expand.default, tensor, shape)

    def _send(self) -> list[Node]:
        following = self._plan.stages[self._index + 1]
        tensors = list(map(self._packed, following.received))
        for size in following.sizes.values():
            value = self._carrier(size)
            options = {"dtype": value.dtype, "device": value.device}
            shape = [0, self._size(size)]
            tensors.append(self._call(aten.empty.memory_format, (shape,), value, **options))
        return tensors

    def _packed(self, node: Node) -> Node:
        """A tensor in the form in which it is sent."""
        plan = self._plan
        if node in self._received and not plan.is_written_in(node, self._index):
            return self._received[node]
        # Mutated state is sent as a copy, or the next micro-batch could change it on its way.
        is_state = any(node is value for _, value in plan.stages[self._index].updates) or (
            plan.memory.is_written(node) and plan.aliased_input(node) is not None
        )
        tensor: Node = self._value(node)
        return (
            self._contiguous(tensor) if is_state or not is_contiguous(node.meta["val"]) else tensor
        )

    def _size(self, size: int | torch.SymInt) -> Node | int:
        """A node that holds this size, read from the axis of a tensor if there is none yet."""
        if isinstance(size, int):
            return size
        expr = expression(size)
        if expr not in self._sizes:
            self._call(aten.sym_size.int, self._axes[expr], size)
        return self._sizes[expr]

    def _note_sizes(self, node: Node) -> None:
        """Remember the symbolic sizes that `_size` can get from this node."""
        value = node.meta.get("val")
        if isinstance(value, torch.SymInt):
            self._sizes.setdefault(expression(value), node)
        elif isinstance(value, torch.Tensor):
            for axis, size in enumerate(value.shape):
                if isinstance(size, torch.SymInt):
                    self._axes.setdefault(expression(size), (node, axis))

    def _drop_unused_numbers(self) -> None:
        for node in reversed(self.graph.nodes):
            unused = node.op == "call_function" and not node.users and is_number(node)
            if unused and (is_arithmetic(node) or node.target is aten.sym_size.int):
                self.graph.erase_node(node)

    def _placeholder(self, name: str, value: torch.Tensor) -> Node:
        node = self.graph.placeholder(name)
        node.meta["val"] = value
        self._note_sizes(node)
        return node

    def _call(self, operator: Any, args: tuple[Any, ...], value: Any, **kwargs: Any) -> Node:
        name = self._names.claim(operator.overloadpacket.__name__)
        node = self.graph.create_node("call_function", operator, args, kwargs, name)
        node.meta = {"val": value, "nn_module_stack": dict(self._root_stack)}
        self._note_sizes(node)
        return node

    def _contiguous(self, tensor: Node) -> Node:
        value = self._dense(tensor.meta["val"])
        return self._call(aten.clone.default, (tensor,), value, **_CONTIGUOUS)

    def _view(self, operator: Any, *args: Any) -> Node:
        with self._mode:
            value = operator(*map_arg(args, lambda node: node.meta["val"]))
        return self._call(operator, args, value)

    def _dense(self, value: torch.Tensor) -> torch.Tensor:
        with self._mode:
            return torch.empty(kept_sizes(value.shape), dtype=value.dtype, device=value.device)

    def _carrier(self, size: int | torch.SymInt) -> torch.Tensor:
        with self._mode:
            return torch.empty((0, size), dtype=torch.uint8, device=self._plan.device)
