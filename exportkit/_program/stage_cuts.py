"""Where a program is cut: the stage in which each of its calls runs."""

from __future__ import annotations

import difflib
import operator
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import torch
from torch.export import ExportedProgram
from torch.fx import Graph, Node

from exportkit._errors import GraphError
from exportkit._graph.walk import bodies_of
from exportkit._torch.operators import switches_mode

aten = torch.ops.aten
NUMBERS = (int, float, torch.SymInt, torch.SymFloat, torch.SymBool)

# These run where their first argument is made, so no tuple crosses, and no tensor for its size.
_STAYS_WITH_ARGUMENT = (
    operator.getitem,
    aten.sym_size.int,
    aten.sym_numel.default,
    aten.sym_stride.int,
    aten.sym_storage_offset.default,
)
_NUMBER_CHECKS = (
    aten._assert_scalar.default,
    aten.sym_constrain_range.default,
    aten.sym_constrain_range_for_size.default,
)


@dataclass(frozen=True)
class Cuts:
    """Cut `k` comes before stage `k`, for `k` from 1 to `last`.

    Attributes:
        stage_of: The stage of each call, in graph order.
        labels: What the user would call each cut, starting with the first.
    """

    stage_of: dict[Node, int]
    labels: list[str]

    @property
    def last(self) -> int:
        return len(self.labels)

    def refusal(self, cut: int, reason: str) -> GraphError:
        return GraphError(f"cannot cut at '{self.labels[cut - 1]}': {reason}")


def find_cuts(program: ExportedProgram, at: Iterable[str] | Callable[[Node], object]) -> Cuts:
    """Raises `GraphError` for a name that starts no stage, or a cut inside a mode such as vmap."""
    starts = _starts_where(program.graph, at) if callable(at) else _starts_named(program, at)
    firsts = sorted(starts)
    stage_of: dict[Node, int] = {}
    for node in program.graph.nodes:
        if node.op == "call_function":
            stays = node.target in _STAYS_WITH_ARGUMENT
            parent = node.all_input_nodes[0] if stays else node
            stage_of[node] = stage_of.get(parent, 0) if stays else bisect_right(firsts, node)
    cuts = Cuts(stage_of, [starts[first] for first in firsts])
    _refuse_open_modes(cuts)
    return cuts


def is_number(node: Node) -> bool:
    return isinstance(node.meta.get("val"), NUMBERS)


def _does_work(node: Node) -> bool:
    """Whether a stage can start here. torch moves arithmetic on sizes away from its module."""
    idle = node.target in _STAYS_WITH_ARGUMENT or node.target in _NUMBER_CHECKS
    reads_data = "unbacked_bindings" in node.meta
    return node.op == "call_function" and not idle and (reads_data or not is_number(node))


def _starts_where(graph: Graph, is_boundary: Callable[[Node], object]) -> dict[Node, str]:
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


def _starts_named(program: ExportedProgram, names: Iterable[str]) -> dict[Node, str]:
    firsts: dict[str, tuple[Node, bool]] = {}
    working = list(filter(_does_work, program.graph.nodes))
    for node in working:
        for path, inside in _modules_at(node):
            firsts.setdefault(path, (node, inside))
    starts: dict[Node, str] = {}
    for name in [names] if isinstance(names, str) else names:
        if not isinstance(name, str):
            raise TypeError(f"`at` takes submodule names or a function of a node, got {name!r}")
        if name not in firsts:
            raise GraphError(_unknown(name, program, firsts))
        node, inside = firsts[name]
        if inside:
            raise GraphError(
                f"cannot cut at '{name}': it starts inside the subgraph that '{node.name}' calls. "
                "run_decompositions() opens no_grad and autocast blocks, and inline_subgraphs "
                "opens deduplicated ones."
            )
        if node is working[0] or node in starts:
            other = f"'{starts[node]}'" if node in starts else "the program"
            raise GraphError(
                f"cannot cut at '{name}': it starts where {other} does, so a stage would be empty"
            )
        starts[node] = name
    return starts


def _modules_at(node: Node) -> Iterator[tuple[str, bool]]:
    """The modules that run at a node, and whether each starts only part of the way into it."""
    for path, _ in (node.meta.get("nn_module_stack") or {}).values():
        steps = path.partition("@")[0].split(".") if path else []
        # A container such as ModuleList is never called, so it is in no stack.
        yield from ((".".join(steps[: end + 1]), False) for end in range(len(steps)))
    for body in bodies_of(node):
        for index, inner in enumerate(filter(_does_work, body.module.graph.nodes)):
            yield from ((path, inside or index > 0) for path, inside in _modules_at(inner))


def _unknown(name: str, program: ExportedProgram, known: Iterable[str]) -> str:
    if name and any(entry.fqn == name for entry in program.module_call_graph):
        return (
            f"cannot cut at '{name}': it has no node of its own. It computes nothing, was folded "
            "away, or runs inside a shared subgraph, which inline_subgraphs opens."
        )
    nearest = difflib.get_close_matches(name, list(known), cutoff=0)
    if not nearest:
        return f"no submodule is named '{name}': the graph records none. Pass a function of a node."
    return f"no submodule is named '{name}'. The nearest are {', '.join(map(repr, nearest))}."


def _refuse_open_modes(cuts: Cuts) -> None:
    entered: list[Node] = []
    for node in filter(lambda node: switches_mode(node.target), cuts.stage_of):
        name = getattr(node.target, "__name__", "")
        if name.endswith(("increment_nesting", "enter_autocast")):
            entered.append(node)
        elif name.endswith(("decrement_nesting", "exit_autocast")) and entered:
            stage = cuts.stage_of[first := entered.pop()]
            if stage != cuts.stage_of[node]:
                raise cuts.refusal(
                    stage + 1,
                    f"the block from '{first.name}' to '{node.name}' runs in a mode of its own. "
                    "Cut outside it, or call run_decompositions() first.",
                )
