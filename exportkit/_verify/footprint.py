"""Estimating the memory of a run before making it, from the shapes that the graph records."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Graph, Node

from exportkit._contract.plan import Plan
from exportkit._contract.read.symbols import symbol_values
from exportkit._contract.spec import (
    FROM_DATA,
    Leaf,
    TensorLeaf,
    output_leaves,
    sizes_of,
)
from exportkit._graph.bodies import bodies_of
from exportkit._graph.run import last_uses
from exportkit._graph.walk import flatten
from exportkit._program.state.lookup import user_inputs
from exportkit._symbolic.expressions import UNDEFINED, evaluate
from exportkit._symbolic.search import Sizes
from exportkit._torch.shapes.symbols import expression

# The model's results are held while the program runs, and Python keeps locals past their last use.
_OVERHEAD = 2
_BYTES_PER_GUESSED_ELEMENT = 64

_Measure = Callable[[Any], int]


class Footprint:
    """Counts the tensors that grow with the dims and are alive at once. Weights are left out."""

    def __init__(self, program: ExportedProgram, plan: Plan) -> None:
        self._graph, self._plan = program.graph, plan
        self._inputs = list(user_inputs(program.graph, program.graph_signature))

    def bytes_at(self, sizes: Sizes) -> int:
        known = symbol_values(self._plan, self._inputs, sizes)
        # A size that depends on values, as after `nonzero`, is taken to be the largest input's.
        leaves = self._plan.leaves.values()
        guess = max((math.prod(_dynamic_sizes(leaf, sizes)) for leaf in leaves), default=1)

        @cache
        def measure(expr: Any) -> int:
            values = {symbol: known.get(symbol.name, guess) for symbol in expr.free_symbols}
            try:
                return max(int(expr.subs(values)), 0)
            except UNDEFINED:
                return 0

        return _OVERHEAD * _peak(self._graph, measure)


def estimated_bytes(plan: Plan, sizes: Sizes) -> int:
    """A guess for a runtime whose graph is not known, from the inputs and the outputs.

    It allows for wide activations, and for attention, which needs the square of the longest dim.
    """
    leaves = (*plan.leaves.values(), *output_leaves(plan.spec).values())
    known = {**sizes, FROM_DATA: 1}
    elements = scores = 0
    for leaf in (each for each in leaves if isinstance(each, TensorLeaf)):
        elements += math.prod(evaluate(size, known) for size in leaf.shape)
        dynamic = _dynamic_sizes(leaf, known)
        scores = max(scores, math.prod(dynamic) * max(dynamic) if len(dynamic) > 1 else 0)
    return _BYTES_PER_GUESSED_ELEMENT * (elements + scores)


def _dynamic_sizes(leaf: Leaf, dims: Sizes) -> list[int]:
    return [evaluate(size, dims) for _, size in sizes_of(leaf) if not isinstance(size, int)]


def _peak(graph: Graph, measure: _Measure) -> int:
    """The most bytes that are alive at once while a graph runs."""
    alive: dict[Node, int] = {}
    total = peak = 0
    for node, spent in last_uses(graph.nodes):
        values = flatten(node.meta.get("val")) if node.op != "output" else []
        tensors = [value for value in values if isinstance(value, torch.Tensor)]
        alive[node] = sum(_bytes(t.shape, t.dtype, measure) for t in tensors if not t.is_nested)
        total += alive[node]
        peak = max(peak, total + max(_scratch(node, measure), default=0))
        total -= sum(alive[used] for used in spent if used.op != "placeholder")
    return peak


def _scratch(node: Node, measure: _Measure) -> Iterator[int]:
    """What a node may need while it runs, beside its result."""
    for body in bodies_of(node):
        yield _peak(body.module.graph, measure)
    if str(node.target).startswith(("aten.scaled_dot_product", "aten._scaled_dot_product")):
        # Some kernels of attention build the whole matrix of scores.
        query, key = (used.meta["val"] for used in flatten(node.args[:2]))
        yield _bytes((*query.shape[:-1], key.shape[-2]), query.dtype, measure)


def _bytes(shape: tuple[Any, ...], dtype: torch.dtype, measure: _Measure) -> int:
    if all(isinstance(size, int) for size in shape):
        return 0  # It does not grow with the dims.
    sizes = (size if isinstance(size, int) else measure(expression(size)) for size in shape)
    return math.prod(sizes) * dtype.itemsize
