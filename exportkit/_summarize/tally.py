"""Adding up the costs of a graph's calls, and following its memory from call to call."""

from __future__ import annotations

import math
import operator
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Graph, Node

from exportkit._graph.bodies import Body, bodies_of
from exportkit._graph.calls import op_name
from exportkit._graph.effects.memory import effects_of
from exportkit._graph.run import last_uses
from exportkit._graph.stacks import Stack, innermost, stack_in_call, stack_of
from exportkit._graph.walk import flatten, outputs, unwrap_call
from exportkit._summarize.calls import FakeRuns
from exportkit._summarize.sizes import ConcreteSizes, UnknownSize
from exportkit._torch.operators import higher_order_name, schema_of, switches_mode
from exportkit._torch.transforms import batch_sizes


@dataclass
class Tally:
    """The costs of one run of a graph.

    Attributes:
        ops: The number of calls in each module, without its submodules.
        flops: Their FLOPs.
        uncounted: The number of calls of each op that computes something and has no formula.
        attention_flops: What fused attention for the CPU would add.
        peak: The most bytes that the graph's own tensors hold at once.
        unknown_sizes: The symbols that kept calls from being measured.
        open_loops: The names of the loops whose number of rounds depends on data.
    """

    ops: Counter[str] = field(default_factory=Counter)
    flops: Counter[str] = field(default_factory=Counter)
    uncounted: Counter[str] = field(default_factory=Counter)
    attention_flops: int = 0
    peak: int = 0
    unknown_sizes: set[str] = field(default_factory=set)
    open_loops: set[str] = field(default_factory=set)

    def add_(self, body: Tally, rounds: int) -> None:
        """Add the work of a body that runs so many times."""
        self.ops += body.ops
        self.uncounted += body.uncounted
        self.flops += Counter({module: count * rounds for module, count in body.flops.items()})
        self.attention_flops += body.attention_flops * rounds


@dataclass(eq=False)
class _Allocation:
    """The memory of a tensor, and the number of live values that are views of it."""

    size: int
    holders: int = 0


# The memory of each leaf of a value. It is None for a number, and for the graph's own inputs.
Held = list[_Allocation | None]


def tally_of(graph: Graph, sizes: ConcreteSizes) -> Tally:
    walk = _GraphWalk(sizes, FakeRuns(sizes), None)
    walk.visit_(graph, {})
    return walk.tally


class _GraphWalk:
    """Visits the nodes of one graph in order, and frees each value after its last use.

    Args:
        call: For a body, the module stack of the node that calls it.
    """

    def __init__(self, sizes: ConcreteSizes, runs: FakeRuns, call: Stack | None) -> None:
        self._sizes, self._runs, self._call = sizes, runs, call
        self._values: dict[Node, Held] = {}
        self._own: set[_Allocation] = set()
        self._batches: dict[Node, dict[int, Any]] = {}
        self._live = 0
        self.tally = Tally()

    def visit_(self, graph: Graph, operands: Mapping[Node, Held]) -> Held:
        """Fill in `tally`, and return the memory of the graph's results."""
        self._batches = batch_sizes(graph)
        for node, spent in last_uses(graph.nodes):
            if node.op == "output":
                break
            held = self._call_(node) if node.op == "call_function" else operands.get(node, [])
            self._values[node] = held
            self._hold_(held, 1)
            self.tally.peak = max(self.tally.peak, self._live)
            for source in spent:
                self._hold_(self._values.pop(source), -1)
        return [self._memory_of(result) for result in outputs(graph)]

    def _hold_(self, held: Held, change: int) -> None:
        for memory in held:
            if memory is not None and memory in self._own:
                was_live = memory.holders > 0
                memory.holders += change
                self._live += memory.size * ((memory.holders > 0) - was_live)

    def _memory_of(self, operand: Any) -> _Allocation | None:
        return next(iter(self._values[operand]), None) if isinstance(operand, Node) else None

    def _new_(self, value: Any, copies: int = 1) -> _Allocation | None:
        try:
            memory = _Allocation(self._runs.bytes_of(value) * copies)
        except UnknownSize as unknown:
            self.tally.unknown_sizes.update(unknown.args)
            return None
        self._own.add(memory)
        return memory

    def _stack(self, node: Node) -> Stack:
        own = stack_of(node)
        return own if not self._call else stack_in_call(own, self._call)

    def _call_(self, node: Node) -> Held:
        args: Any = node.args
        if node.target is operator.getitem:
            return self._values[args[0]][args[1] :][:1]
        results = flatten(node.meta.get("val"))
        bodies = bodies_of(node)
        if bodies and all(body.operands is not None for body in bodies):
            return self._run_bodies_(node, bodies, results)
        effects = effects_of(node)
        if switches_mode(node.target):
            return [self._memory_of(next(iter(args), None))]
        if not (any(map(torch.is_tensor, results)) or effects.mutates):
            return []  # It computes or checks a size.
        measured = True
        try:
            copies = math.prod(self._sizes.numbers(self._batches[node].values()))
            cost = self._runs.cost_of(node)
        except UnknownSize as unknown:
            self.tally.unknown_sizes.update(unknown.args)
            cost, copies, measured = None, 1, False
        if cost is not None:
            views = cost.views
        else:
            declared = sorted(effects.aliases)[:1] if schema_of(node.target) else []
            views = {index: source for index in range(len(results)) for source in declared}
        module = innermost(self._stack(node))
        self.tally.ops[module] += 1
        if cost is not None:
            self.tally.flops[module] += (cost.flops or 0) * copies
            self.tally.attention_flops += cost.attention_flops * copies
        is_view = len(views) == len(results) and not effects.mutates
        if measured and (cost is None or cost.flops is None) and not is_view:
            self.tally.uncounted[op_name(node)] += 1
        return [
            self._memory_of(views[index]) if index in views else self._new_(result, copies)
            for index, result in enumerate(results)
        ]

    def _run_bodies_(self, node: Node, bodies: Sequence[Body], results: Sequence[Any]) -> Held:
        """Count the branch of a `cond` that has the most FLOPs, and every round of a loop."""
        runs = []
        for body in bodies:
            walk = _GraphWalk(self._sizes, self._runs, self._stack(node))
            feeds = {inner: [self._memory_of(outer)] for inner, outer in body.feeds.items()}
            returned = walk.visit_(body.module.graph, feeds)
            runs.append((walk.tally, returned))
            self.tally.unknown_sizes |= walk.tally.unknown_sizes
            self.tally.open_loops |= walk.tally.open_loops
        inside = max(tally.peak for tally, _ in runs)
        held: Held
        if bodies[0].loop:
            rounds = self._rounds(node, bodies[0])
            for tally, _ in runs:
                self.tally.add_(tally, rounds)
            held = [self._new_(result) for result in results]
            inside += sum(memory.size for memory in held if memory)
        else:
            tally, returned = max(runs, key=lambda run: (run[0].flops.total(), run[0].ops.total()))
            self.tally.add_(tally, 1)
            made = {m: _Allocation(m.size) for m in returned if m and not self._is_outer(m, bodies)}
            self._own.update(made.values())
            tokens: Held = [None] * (len(results) - len(returned))
            held = [*tokens, *(memory and made.get(memory, memory) for memory in returned)]
        self.tally.peak = max(self.tally.peak, self._live + inside)
        return held

    def _is_outer(self, memory: _Allocation, bodies: Iterable[Body]) -> bool:
        return any(memory is self._memory_of(x) for body in bodies for x in body.operands or ())

    def _rounds(self, node: Node, body: Body) -> int:
        if body.sliced and body.operands:
            try:
                length = self._sizes.number(body.operands[body.sliced[0]].meta["val"].shape[0])
                pairs = higher_order_name(unwrap_call(node)[0]) == "associative_scan"
                return int(max(length - pairs, 0))
            except UnknownSize as unknown:
                self.tally.unknown_sizes.update(unknown.args)
        self.tally.open_loops.add(node.name)
        return 1
