"""Finding where a program is cut, and so the stage in which each of its calls runs.

A cut is the border between two stages. Stages count from 0, and cut `k` comes before stage `k`.
"""

from __future__ import annotations

import operator
from bisect import bisect_right
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch.export import ExportedProgram
from torch.fx import Graph, Node

from exportkit._errors import GraphError
from exportkit._graph.bodies import bodies_of
from exportkit._graph.calls import is_number
from exportkit._graph.stacks import Stack, stack_in_call, stack_of, with_parents
from exportkit._program.inline_calls import inline_calls_, lift_tensors_
from exportkit._program.rebuild import copy_program
from exportkit._program.signature import finish_edit_
from exportkit._text import did_you_mean, listed
from exportkit._torch.operators import ASSERT_SCALAR, higher_order_name
from exportkit._torch.transforms import nesting_change

aten = torch.ops.aten

# These run in the stage that makes their first argument. That way no tuple has to cross a cut,
# and no tensor has to cross just for its size.
_STAYS_WITH_ARGUMENT = (
    operator.getitem,
    aten.sym_size.int,
    aten.sym_numel.default,
    aten.sym_stride.int,
    aten.sym_storage_offset.default,
)
_NUMBER_CHECKS = (
    ASSERT_SCALAR,
    aten.sym_constrain_range.default,
    aten.sym_constrain_range_for_size.default,
)


@dataclass(frozen=True)
class Cuts:
    """The cuts of a program, which are numbered from 1 to `last`.

    Attributes:
        stage_of: The stage of each call, in graph order.
        labels: For messages, the name of the submodule or node at each cut, in order.
    """

    stage_of: dict[Node, int]
    labels: list[str]

    @property
    def last(self) -> int:
        return len(self.labels)

    def refusal(self, cut: int, reason: str) -> GraphError:
        return GraphError(f"cannot cut at '{self.labels[cut - 1]}': {reason}")


def inline_cut_calls(program: ExportedProgram, names: Sequence[str]) -> ExportedProgram:
    """The program, with each `invoke_subgraph` call inlined that a cut would fall inside."""
    if _calls_cut_by(program.graph, names):
        program = copy_program(program)
        while calls := _calls_cut_by(program.graph, names):
            inline_calls_(program.graph_module, calls)
        lift_tensors_(program)
        finish_edit_(program)
    return program


def find_cuts(program: ExportedProgram, at: Sequence[str] | Callable[[Node], object]) -> Cuts:
    """The cuts at these submodules, or at the nodes for which `at` is true.

    Raises:
        GraphError: A name starts no stage, or a cut falls inside a block such as `vmap`.
    """
    starts = _starts_where(program.graph, at) if callable(at) else _starts_named(program, at)
    firsts = sorted(starts)
    stage_of: dict[Node, int] = {}
    for node in program.graph.nodes:
        if node.op == "call_function":
            stays = node.target in _STAYS_WITH_ARGUMENT
            parent = node.all_input_nodes[0] if stays else node
            stage_of[node] = stage_of.get(parent, 0) if stays else bisect_right(firsts, node)
    cuts = Cuts(stage_of, [starts[first] for first in firsts])
    _refuse_cuts_in_modes(cuts)
    return cuts


def _does_work(node: Node) -> bool:
    """Whether a stage can start at this node.

    Arithmetic on sizes does not count, because torch moves it away from the module that it is in.
    """
    idle = node.target in _STAYS_WITH_ARGUMENT or node.target in _NUMBER_CHECKS
    reads_data = "unbacked_bindings" in node.meta
    return node.op == "call_function" and not idle and (reads_data or not is_number(node))


def _starts_where(graph: Graph, is_boundary: Callable[[Node], object]) -> dict[Node, str]:
    """The first node of each stage after the first, with the label of its cut."""
    starts: dict[Node, str] = {}
    boundary, started = None, False
    for node in graph.nodes:
        if is_boundary(node):
            boundary = node
        if _does_work(node):
            if boundary is not None and started:
                starts[node] = boundary.name
            boundary, started = None, True
    return starts


def _starts_named(program: ExportedProgram, names: Sequence[str]) -> dict[Node, str]:
    firsts = _first_nodes(program.graph)
    starts: dict[Node, str] = {}
    for name in names:
        if name not in firsts:
            raise GraphError(_why_not_found(name, program, firsts))
        node, inside = firsts[name]
        if inside:
            raise GraphError(
                f"cannot cut at '{name}': it starts inside the subgraph that '{node.name}' calls. "
                "For a no_grad or autocast block, call run_decompositions() first."
            )
        if node in starts or node is next(filter(_does_work, program.graph.nodes)):
            other = f"'{starts[node]}'" if node in starts else "the program"
            raise GraphError(
                f"cannot cut at '{name}': it starts where {other} does, so a stage would be empty"
            )
        starts[node] = name
    return starts


def _first_nodes(graph: Graph) -> dict[str, tuple[Node, bool]]:
    """The node at which each submodule starts, and whether that is midway through a subgraph."""
    firsts: dict[str, tuple[Node, bool]] = {}
    for node in filter(_does_work, graph.nodes):
        for path, inside in _modules_at(node, {}):
            firsts.setdefault(path, (node, inside))
    return firsts


def _modules_at(node: Node, call: Stack) -> Iterator[tuple[str, bool]]:
    """The submodules that run at a node, each with whether it starts midway through a subgraph.

    Args:
        call: The module stack of the `invoke_subgraph` call whose body holds the node, if any.
    """
    stack = stack_in_call(stack_of(node), call) if call else stack_of(node)
    for path, _ in stack.values():
        # A container such as ModuleList is never called, so it is in no stack.
        yield from ((name, False) for name in with_parents(path)[1:])
    for body in bodies_of(node):
        for index, inner in enumerate(filter(_does_work, body.module.graph.nodes)):
            modules = _modules_at(inner, stack if _calls_shared_body(node) else call)
            yield from ((path, inside or index > 0) for path, inside in modules)


def _calls_shared_body(node: Node) -> bool:
    return higher_order_name(node.target) == "invoke_subgraph"


def _calls_cut_by(graph: Graph, names: Sequence[str]) -> list[Node]:
    starts = filter(None, map(_first_nodes(graph).get, names))
    return sorted({node for node, inside in starts if inside and _calls_shared_body(node)})


def _why_not_found(name: str, program: ExportedProgram, known: Collection[str]) -> str:
    if name and any(entry.fqn == name for entry in program.module_call_graph):
        return (
            f"cannot cut at '{name}': it has no node of its own. It computes nothing, was folded "
            "into a neighbour, or lost its place to deduplication. Split before such passes."
        )
    choices = (
        f"the choices are {listed(known)}" if known else "the graph has none, so pass a function"
    )
    return f"no submodule is named '{name}'; {did_you_mean(name, known, choices)}"


def _refuse_cuts_in_modes(cuts: Cuts) -> None:
    """Refuse a cut between the nodes that enter and leave a `vmap`, `jvp` or autocast block."""
    entered: list[Node] = []
    for node in cuts.stage_of:
        change = nesting_change(node.target)
        if change > 0:
            entered.append(node)
        elif change < 0 and entered:
            stage = cuts.stage_of[first := entered.pop()]
            if stage != cuts.stage_of[node]:
                raise cuts.refusal(
                    stage + 1,
                    f"the block from '{first.name}' to '{node.name}' runs in a mode of its own. "
                    "Cut outside it, or call run_decompositions() first.",
                )
