"""What each stage holds and receives, and which cuts would change what the program does.

Only tensors cross a cut, because that is all a pipeline sends. A later stage works a size out
again from the axes of what it receives.
"""

from __future__ import annotations

import operator
from collections.abc import Collection, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind, OutputSpec
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from exportkit._errors import GraphError
from exportkit._graph.bodies import bodies_of
from exportkit._graph.calls import aten_name
from exportkit._graph.effects.calls import READS_STORAGE
from exportkit._graph.types.recorded import symbolic_values
from exportkit._graph.walk import all_nodes, outputs
from exportkit._partition.cuts import NUMBERS, Cuts, is_number
from exportkit._program.state.lookup import STATE_MUTATIONS, input_specs, memory_of, state_specs
from exportkit._tensors.strides import has_gaps, has_overlapping_windows, is_contiguous
from exportkit._torch.operators import schema_of
from exportkit._torch.shapes.symbols import (
    example_of,
    expression,
    range_of,
)

Sizes = dict[Any, int | torch.SymInt]
"""Sizes by their sympy expressions."""

# ATen ops that may copy a tensor with gaps, and return a view of one without.
_COPIES_UNLESS_DENSE = {"contiguous", "reshape", "reshape_as", "flatten", "ravel", "to"}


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
    """The stages of a program. Making one raises `GraphError` for a cut that cannot be made.

    Attributes:
        inputs: The program's user inputs.
        results: What the program returns to its user.
        device: Where the program computes its last tensor.
        tokens: For each node that is an effect token, the placeholder that it descends from.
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
        self._outside = {
            block: node
            for node in (*self.inputs, *self.state)
            for block in self.memory.blocks(node)
        }
        for node, stage in cuts.stage_of.items():
            self.stages[stage].calls.append(node)
            self._use(node.all_input_nodes, stage)
        self._place_outputs(program)
        self._route()
        self._refuse_split_state()
        for cut in range(1, cuts.last + 1):
            self._refuse_lost_writes(cut)
            self._refuse_other_layouts(cut)
        self._add_sizes()

    def stage_of(self, node: Node) -> int:
        return self.cuts.stage_of.get(node, 0)

    def is_written_in(self, node: Node, stage: int) -> bool:
        return any(self.stage_of(writer) == stage for writer in self.memory.writers(node))

    def outlives_the_call(self, node: Node) -> Node | None:
        """The user input or state whose memory this value may share."""
        return next(
            (self._outside[b] for b in self.memory.blocks(node) if b in self._outside), None
        )

    def _use(self, values: Iterable[Any], stage: int) -> None:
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
                    raise self.cuts.refusal(1, _changes_input(str(spec.target), value))
                self._use([value], 0)
                self.stages[0].updates.append((spec, value))
            else:
                raise GraphError("a program that computes gradients cannot be split into stages")

    def _place_token(self, spec: OutputSpec, placeholder: Node) -> None:
        latest = {self.stage_of(token): token for token in _token_chain(placeholder)}
        for stage, token in latest.items():
            if token is not placeholder:
                self.stages[stage].updates.append((spec, token))

    def _route(self) -> None:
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

    def _refuse_split_state(self) -> None:
        holders: dict[Hashable, int] = {}
        for index, stage in enumerate(self.stages):
            for node in filter(self.memory.is_written, sorted(stage.held & self.state.keys())):
                first = min(holders.setdefault(b, index) for b in self.memory.blocks(node))
                if first != index:
                    raise self.cuts.refusal(
                        first + 1,
                        f"'{self.state[node].target}' is mutated and used on both sides, so the "
                        "stages' copies would differ. Keep all its uses in one stage.",
                    )

    def _refuse_lost_writes(self, cut: int) -> None:
        """A stage gets copies, so what it writes must be seen through no other value."""
        seen: dict[Hashable, Node] = {}
        for node in self.stages[cut].received:
            writers = [w for w in self.memory.writers(node) if self.stage_of(w) >= cut]
            if not writers:
                continue
            outside = self.outlives_the_call(node)
            if outside is not None and outside not in self.state:
                raise self.cuts.refusal(cut, _changes_input(outside.name, writers[0]))
            others = {seen.setdefault(block, node) for block in self.memory.blocks(node)} - {node}
            if outside is not None or others:
                other = min(others).name if outside is None else self.state[outside].target
                raise self.cuts.refusal(
                    cut,
                    f"'{node.name}' may share memory with '{other}', and '{writers[0].name}' "
                    "writes to it after the cut. Cut elsewhere, or call run_decompositions first.",
                )

    def _refuse_other_layouts(self, cut: int) -> None:
        """A stage restores the order of a tensor's axes and what was expanded, but no more."""
        calls = self.stages[cut].calls
        raw = _calls_of(READS_STORAGE, calls)
        copying = _calls_of(_COPIES_UNLESS_DENSE, calls)
        for node in self.stages[cut].received:
            value = node.meta["val"]
            readers = self._sharing(node, raw)
            dependents = readers if readers and not self._fills_its_storage(node) else []
            if writers := [w for w in self.memory.writers(node) if self.stage_of(w) >= cut]:
                dependents += writers if has_overlapping_windows(value) else []
                dependents += self._sharing(node, copying) if has_gaps(value) else []
            if dependents:
                raise self.cuts.refusal(
                    cut,
                    f"'{dependents[0].name}' depends on how '{node.name}' lies in memory, which "
                    "changes when it is sent. Cut elsewhere.",
                )

    def _sharing(self, node: Node, calls: dict[Node, list[Node]]) -> list[Node]:
        """The calls that have an operand on the memory of `node`."""
        shares = partial(self.memory.may_share, node)
        return [call for call, operands in calls.items() if any(map(shares, operands))]

    def _fills_its_storage(self, node: Node) -> bool:
        tensors = (n for n in node.graph.nodes if isinstance(n.meta.get("val"), torch.Tensor))
        base = next(other for other in tensors if self.memory.may_share(node, other))
        value = node.meta["val"]
        return (
            is_contiguous(value)
            and statically_known_true(value.storage_offset() == 0)
            and statically_known_true(value.numel() == base.meta["val"].numel())
        )

    def _add_sizes(self) -> None:
        """Give each stage an axis for each of its symbols, as the program's own inputs have."""
        given = {size: value for node in self.inputs for size, value in sizes_in(node).items()}
        later: Sizes = {}
        for stage in reversed(self.stages[1:]):
            axes = {size for node in stage.received for size in sizes_in(node)}
            symbols = {symbol for size in (*axes, *stage.sizes) for symbol in size.free_symbols}
            for symbol in sorted(symbols, key=str):
                sources = [symbol] if symbol in given else _mentioning(symbol, given)
                later |= {size: given[size] for size in sources}
            stage.sizes = {s: v for s, v in (later | stage.sizes).items() if s not in axes}
            if not (stage.received or stage.sizes):
                stage.sizes = {0: 0}  # torch cannot save a program that returns nothing.


def sizes_in(node: Node) -> Sizes:
    """The symbolic sizes of a tensor, or the symbolic int that a node is."""
    values = (value for value in symbolic_values(node) if isinstance(value, torch.SymInt))
    return {expression(value): value for value in values if expression(value).free_symbols}


def is_arithmetic(node: Node) -> bool:
    """Whether this is a number computed from numbers, so that any stage can compute it again."""
    # An operator that returns a number may give another one each time.
    in_python = node.op == "call_function" and schema_of(node.target) is None
    return in_python and all(map(is_number, (node, *node.all_input_nodes)))


def constant_of(node: Node) -> Any:
    """The value of a node that is the same in every call. For any other, the node itself."""
    value = node.meta.get("val", node)
    if isinstance(value, torch.SymInt) and not sizes_in(node):
        return int(expression(value))
    return value if isinstance(value, int | float | str | None) else node


def _calls_of(names: Collection[str], calls: Iterable[Node]) -> dict[Node, list[Node]]:
    """The calls that run one of these ATen ops, with the inputs that it may be applied to."""
    found = {}
    for call in calls:
        if aten_name(call) in names:
            found[call] = call.all_input_nodes[:1]
        elif any(
            aten_name(node) in names for body in bodies_of(call) for node in all_nodes(body.module)
        ):
            found[call] = call.all_input_nodes
    return found


def _mentioning(symbol: Any, sizes: Sizes) -> list[Any]:
    return [size for size in sizes if symbol in size.free_symbols]


def _token_chain(token: Node | None) -> Iterator[Node]:
    """A token and those that follow it. Each call that takes one returns the next first."""
    while token is not None:
        yield token
        items = (item for call in token.users for item in call.users)
        token = next((n for n in items if n.target is operator.getitem and n.args[1] == 0), None)


def _why_not_sent(node: Node) -> str | None:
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


def _changes_input(name: str, writer: Node) -> str:
    return (
        f"'{writer.name}' changes the input '{name}' after the cut, and only the first stage can "
        "reach the caller's tensor. Cut later, or have the model change a copy."
    )
