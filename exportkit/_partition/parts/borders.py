"""Working out what each part takes and returns.

A part takes tensors and ints, and returns tensors. A supported size formula belongs to no part:
each graph that needs it computes it again, from its own tensors where it can.
"""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Set
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Node

from exportkit._graph.calls import is_arithmetic, is_number, is_size_formula, tensor_of
from exportkit._graph.types.recorded import sizes_from_data
from exportkit._partition.parts.phases import Phases
from exportkit._partition.parts.rules import Reasons
from exportkit._partition.pieces import constant_of, sizes_in
from exportkit._torch.operators import ASSERT_SCALAR
from exportkit._torch.shapes.symbols import expression

aten = torch.ops.aten


@dataclass
class PartPlan:
    """One part, in terms of the nodes of the whole program.

    Attributes:
        calls: What it runs, in order, apart from size formulas.
        operands: What it takes, weights included, each with the calls that need it.
        results: What it returns.
    """

    calls: list[Node] = field(default_factory=list)
    operands: dict[Node, list[Node]] = field(default_factory=lambda: defaultdict(list))
    results: list[Node] = field(default_factory=list)


class Borders:
    """The parts that the phases make.

    Attributes:
        phases: The phase of each node.
        formulas: The supported size formulas.
        asserted: The numbers that an assertion tests. If it asserts that two sizes are equal, torch
            records one symbol for both. So each must still be read from its own tensor.
        parts: The parts by their phases, in order.
    """

    def __init__(self, phases: Phases, outside: Collection[Node]) -> None:
        self.phases = phases
        self.formulas = {node for node in phases if node not in outside and is_size_formula(node)}
        self.asserted: set[Node] = set()
        for node in reversed(phases):
            if node.target is ASSERT_SCALAR or node in self.asserted:
                self.asserted.update(filter(is_number, node.all_input_nodes))
        parts: dict[int, PartPlan] = defaultdict(PartPlan)
        used: list[Node] = []
        for node, phase in phases.items():
            if self.is_in_part(node):
                parts[phase].calls.append(node)
            elif node not in self.formulas:
                used += node.all_input_nodes
        self.parts = dict(sorted(parts.items()))
        for part in self.parts.values():
            self._find_operands(part)
            used += part.operands
        for node in sorted(filter(self.is_in_part, self._behind_formulas(used))):
            self.parts[phases[node]].results.append(node)

    def is_in_part(self, node: Node) -> bool:
        return (
            node.op == "call_function" and self.phases[node] % 2 == 1 and node not in self.formulas
        )

    def misfits(self, weights: Set[Node]) -> Reasons:
        """The calls that make a part take or return something that it cannot."""
        return {
            _call_behind(node): reason
            for part in self.parts.values()
            for node, reason in _misfits(part, weights)
        }

    def _find_operands(self, part: PartPlan) -> None:
        inside = set(part.calls)
        pending = []
        for call in part.calls:
            for source in call.all_input_nodes:
                if source in self.formulas:
                    pending.append((source, call))
                elif source not in inside and self._is_passed(source):
                    part.operands[source].append(call)
        tensors = [node for node in part.operands if tensor_of(node) is not None]
        axes = {size for node in tensors for size in sizes_in(node)}
        own = inside.union(tensors)
        seen = set(pending)
        for node, call in pending:
            if node in inside or not self._is_passed(node):
                continue
            if node in self.formulas and is_arithmetic(node):
                new = [(s, call) for s in node.all_input_nodes if (s, call) not in seen]
                seen.update(new)
                pending += new
            elif node not in self.formulas or not self._can_be_read(node, own, axes):
                part.operands[node].append(call)

    def _is_passed(self, node: Node) -> bool:
        """Whether a part takes this value. It copies a body, and has a constant as a literal."""
        return node.op != "get_attr" and (node in self.asserted or constant_of(node) is node)

    def _can_be_read(self, size: Node, tensors: Set[Node], axes: Set[Any]) -> bool:
        is_axis = size.target is aten.sym_size.int and expression(size.meta["val"]) in axes
        return (is_axis and size not in self.asserted) or size.all_input_nodes[0] in tensors

    def _behind_formulas(self, nodes: Iterable[Node]) -> set[Node]:
        """These nodes, and those from which the formulas among them are computed."""
        found = set(nodes)
        pending = list(found & self.formulas)
        while pending:
            new = set(pending.pop().all_input_nodes) - found
            found |= new
            pending += new & self.formulas
        return found


def axes_of(node: Node) -> Iterator[tuple[Any, int]]:
    """The dynamic sizes of a node's tensor, each as its expression and its axis."""
    value = tensor_of(node)
    sizes = enumerate(() if value is None else value.shape)
    return ((expression(size), axis) for axis, size in sizes if isinstance(size, torch.SymInt))


def _misfits(part: PartPlan, weights: Set[Node]) -> Iterator[tuple[Node, str]]:
    if not part.results:
        yield from ((node, "nothing uses its result") for node in part.calls)
    for node, users in part.operands.items():
        is_int = is_number(node) and bool(sizes_in(node))
        if not (is_int or node in weights or tensor_of(node) is not None):
            yield from ((user, "a part takes only dense tensors and ints") for user in users)
    for node in part.results:
        if tensor_of(node) is None:
            yield node, "a part returns only dense tensors"
    sizes = {size for node in part.results for size, _ in axes_of(node)}
    hidden = {symbol for size in sizes for symbol in size.free_symbols} - sizes
    for node in part.calls:
        if not hidden.isdisjoint(sizes_from_data(node)):
            yield node, "it reads a size from data that the part's results would not show"


def _call_behind(node: Node) -> Node:
    while node.target is operator.getitem:
        node = node.all_input_nodes[0]
    return node
