"""Working out which calls, state, tensors and sizes each stage has.

A value crosses a cut if it is made before the cut and used after it. Only tensors can cross,
because that is all a pipeline sends. A later stage reads the sizes that it needs from their axes.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind, OutputSpec
from torch.fx import Node

from exportkit._errors import GraphError
from exportkit._graph.calls import NUMBERS, is_arithmetic
from exportkit._graph.types.recorded import symbolic_values
from exportkit._graph.walk import outputs
from exportkit._partition.cuts import Cuts
from exportkit._partition.pieces import Sizes, constant_of, sizes_in
from exportkit._program.state.lookup import STATE_MUTATIONS, input_specs, memory_of, state_specs
from exportkit._torch.shapes.symbols import example_of, range_of


@dataclass
class Stage:
    """One stage, in terms of the nodes of the whole program.

    Attributes:
        calls: What it runs, in order.
        held: The placeholders of its state and tokens.
        received: The tensors that it gets from the stage before it.
        sizes: Sizes that it or a later stage needs, and that no received tensor has as an axis.
        updates: Its mutation and token outputs.
    """

    calls: list[Node] = field(default_factory=list)
    held: set[Node] = field(default_factory=set)
    received: list[Node] = field(default_factory=list)
    sizes: Sizes = field(default_factory=dict)
    updates: list[tuple[OutputSpec, Node]] = field(default_factory=list)


class StagePlan:
    """The stages of a program. Making one raises `GraphError` if a value cannot cross a cut.

    Attributes:
        inputs: The program's user inputs.
        results: What the program returns to its user.
        device: The device of the last tensor that the program computes.
        tokens: For each node that is an effect token, the placeholder that starts its chain.
    """

    def __init__(self, program: ExportedProgram, cuts: Cuts) -> None:
        specs = input_specs(program)
        self.cuts = cuts
        self.memory = memory_of(program)
        self.state = state_specs(program)
        self.inputs = [node for node, spec in specs.items() if spec.kind is InputKind.USER_INPUT]
        self.tokens = {
            token: node
            for node, spec in specs.items()
            if spec.kind is InputKind.TOKEN
            for token in _token_chain(node)
        }
        values = (node.meta.get("val") for node in reversed(cuts.stage_of))
        self.device = next((v.device for v in values if isinstance(v, torch.Tensor)), None)
        self.results: list[Any] = []
        self.stages = [Stage() for _ in range(cuts.last + 1)]
        self._last_use: dict[Node, int] = {}
        self._input_of_block = {
            block: node
            for node in (*self.inputs, *self.state)
            for block in self.memory.blocks(node)
        }
        for node, stage in cuts.stage_of.items():
            self.stages[stage].calls.append(node)
            self._use(node.all_input_nodes, stage)
        self._place_outputs(program)
        self._route()
        self._add_sizes()

    def stage_of(self, node: Node) -> int:
        return self.cuts.stage_of.get(node, 0)

    def is_written_in(self, node: Node, stage: int) -> bool:
        return any(self.stage_of(writer) == stage for writer in self.memory.writers(node))

    def aliased_input(self, node: Node) -> Node | None:
        """The placeholder of a user input or of state whose memory this value may share."""
        return next(filter(None, map(self._input_of_block.get, self.memory.blocks(node))), None)

    def _use(self, values: Iterable[Any], stage: int) -> None:
        """Record that a stage reads these values, and the numbers that it recomputes them from."""
        pending = [value for value in values if isinstance(value, Node)]
        while pending:
            node = pending.pop()
            if node in self.state or node in self.tokens:
                self.stages[stage].held.add(self.tokens.get(node, node))
            elif node.op != "get_attr" and self._last_use.get(node, self.stage_of(node)) < stage:
                self._last_use[node] = stage
                if is_arithmetic(node):
                    pending += node.all_input_nodes

    def _place_outputs(self, program: ExportedProgram) -> None:
        """Decide which stage returns each output of the program."""
        specs = program.graph_signature.output_specs
        named = {spec.target: node for node, spec in self.state.items()}
        for spec, value in zip(specs, outputs(program.graph), strict=True):
            if spec.kind is OutputKind.USER_OUTPUT:
                self.results.append(value)
                self._use([value], self.cuts.last)
            elif spec.kind is OutputKind.TOKEN:
                self._place_token(spec, self.tokens[value])
            elif spec.kind in STATE_MUTATIONS:
                state = named[spec.target]
                stage = max(map(self.stage_of, (value, *state.users)))
                self._use([state, value], stage)
                self.stages[stage].updates.append((spec, value))
            elif spec.kind is OutputKind.USER_INPUT_MUTATION:
                if self.stage_of(value) > 0:
                    raise self.cuts.refusal(1, input_change_reason(str(spec.target), value))
                self._use([value], 0)
                self.stages[0].updates.append((spec, value))
            else:
                raise GraphError("a program that computes gradients cannot be split into stages")

    def _place_token(self, spec: OutputSpec, placeholder: Node) -> None:
        """Have each stage that has effects return the last token that it makes."""
        latest = {self.stage_of(token): token for token in _token_chain(placeholder)}
        for stage, token in latest.items():
            if token is not placeholder:
                self.stages[stage].updates.append((spec, token))

    def _route(self) -> None:
        """Pass each value that crosses a cut through every stage up to its last use."""
        for node in sorted(self._last_use):
            first = self.stage_of(node) + 1
            if problem := _why_not_sent(node):
                raise self.cuts.refusal(first, f"'{node.name}' is used after the cut, {problem}")
            value = node.meta["val"]
            for stage in self.stages[first : self._last_use[node] + 1]:
                if isinstance(value, torch.Tensor):
                    stage.received.append(node)
                elif not is_arithmetic(node):
                    stage.sizes |= sizes_in(node)

    def _add_sizes(self) -> None:
        """Make sure that each later stage can work out every symbol in its inputs' sizes.

        An axis of size `a*b` gives neither `a` nor `b`. So the stage also receives the sizes from
        which the whole program gets those symbols, and the stages before it pass them on.
        """
        given = {size: value for node in self.inputs for size, value in sizes_in(node).items()}
        later: Sizes = {}
        for stage in reversed(self.stages[1:]):
            axes = {size for node in stage.received for size in sizes_in(node)}
            symbols = {symbol for size in (*axes, *stage.sizes) for symbol in size.free_symbols}
            for symbol in sorted(symbols, key=str):
                mentions = (size for size in given if symbol in size.free_symbols)
                sources = [symbol] if symbol in given else mentions
                later |= {size: given[size] for size in sources}
            stage.sizes = {s: v for s, v in (later | stage.sizes).items() if s not in axes}
            if not (stage.received or stage.sizes):
                stage.sizes = {0: 0}  # torch cannot save a program that returns nothing.


def _token_chain(token: Node | None) -> Iterator[Node]:
    """A token and those that follow it. A call that takes one returns the next as its result 0."""
    while token is not None:
        yield token
        items = (item for call in token.users for item in call.users)
        token = next((n for n in items if n.target is operator.getitem and n.args[1] == 0), None)


def _why_not_sent(node: Node) -> str | None:
    """Why a value cannot cross a cut, as the end of a sentence, or None if it can."""
    value = node.meta.get("val")
    if "val" not in node.meta:
        return "but has no meta['val']. Call sync_signature_ after editing a graph."
    if constant_of(node) is not node or is_arithmetic(node):
        return None
    if any(example_of(number) is None for number in symbolic_values(node)):
        what = "it" if isinstance(value, NUMBERS) else "its size"
        return (
            f"and {what} depends on tensor values, while a pipeline must know its shapes in "
            "advance. Cut before it is made, or after its last use."
        )
    if isinstance(value, torch.SymInt):
        lowest = range_of(value).lower
        return None if lowest >= 0 else "and may be negative, so it is no size. Make it a tensor."
    if isinstance(value, torch.Tensor) and value.layout is torch.strided:
        return None
    return "but only dense tensors and sizes can pass between stages. Cut after its last use."


def input_change_reason(name: str, writer: Node) -> str:
    """Why a cut is refused when `writer` changes a user input after it."""
    return (
        f"'{writer.name}' changes the input '{name}' after the cut, and only the first stage can "
        "reach the caller's tensor. Cut later, or have the model change a copy."
    )
