"""Refusing the cuts that would change what a program does, because of how it uses memory.

A stage gets a contiguous copy of each tensor that crosses a cut, and has its own copy of the state
that it mutates. That is wrong if the program relies on shared memory or on a tensor's strides.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable
from functools import partial

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from exportkit._graph.bodies import bodies_of
from exportkit._graph.calls import aten_name
from exportkit._graph.effects.calls import READS_STORAGE
from exportkit._graph.effects.memory import Memory
from exportkit._graph.walk import all_nodes
from exportkit._partition.plan import StagePlan, input_change_reason
from exportkit._tensors.strides import has_gaps, has_overlapping_windows, is_contiguous

# ATen ops that may copy a tensor with gaps, but return a view of one that has none.
_COPIES_UNLESS_DENSE = {"contiguous", "reshape", "reshape_as", "flatten", "ravel", "to"}


def refuse_hazards(plan: StagePlan) -> None:
    """Raise `GraphError` if the stages would not do what the whole program does."""
    _refuse_split_state(plan)
    for cut in range(1, len(plan.stages)):
        writers = {
            node: [writer for writer in plan.memory.writers(node) if plan.stage_of(writer) >= cut]
            for node in plan.stages[cut].received
        }
        _refuse_lost_writes(plan, cut, writers)
        _refuse_lost_layouts(plan, cut, writers)


def _refuse_split_state(plan: StagePlan) -> None:
    holders: dict[Hashable, int] = {}
    for index, stage in enumerate(plan.stages):
        for node in filter(plan.memory.is_written, sorted(stage.held & plan.state.keys())):
            first = min(holders.setdefault(block, index) for block in plan.memory.blocks(node))
            if first != index:
                raise plan.cuts.refusal(
                    first + 1,
                    f"'{plan.state[node].target}' is mutated and used on both sides, so the "
                    "stages' copies would differ. Keep all its uses in one stage.",
                )


def _refuse_lost_writes(plan: StagePlan, cut: int, writers: dict[Node, list[Node]]) -> None:
    """Refuse a write to a received copy if another value would have seen it in the whole program.

    Args:
        writers: For each tensor that crosses the cut, the calls that write it after the cut.
    """
    seen: dict[Hashable, Node] = {}
    for node in filter(writers.get, writers):
        aliased, writer = plan.aliased_input(node), writers[node][0]
        if aliased is not None and aliased not in plan.state:
            raise plan.cuts.refusal(cut, input_change_reason(aliased.name, writer))
        others = {seen.setdefault(block, node) for block in plan.memory.blocks(node)} - {node}
        if aliased is not None or others:
            other = min(others).name if aliased is None else plan.state[aliased].target
            raise plan.cuts.refusal(
                cut,
                f"'{node.name}' may share memory with '{other}', and '{writer.name}' "
                "writes to it after the cut. Cut elsewhere, or call run_decompositions first.",
            )


def _refuse_lost_layouts(plan: StagePlan, cut: int, writers: dict[Node, list[Node]]) -> None:
    """Refuse a call that depends on the offset, gaps or overlaps of a received tensor.

    A stage restores only the order of a tensor's axes, and which of them are expanded.
    """
    memory, calls = plan.memory, plan.stages[cut].calls
    raw, copying = _calls_of(READS_STORAGE, calls), _calls_of(_COPIES_UNLESS_DENSE, calls)
    for node, writes in writers.items():
        value = node.meta["val"]
        readers = _applied_to(memory, node, raw)
        dependents = readers if readers and not _fills_its_storage(memory, node) else []
        if writes:
            dependents += writes if has_overlapping_windows(value) else []
            dependents += _applied_to(memory, node, copying) if has_gaps(value) else []
        if dependents:
            raise plan.cuts.refusal(
                cut,
                f"'{dependents[0].name}' depends on how '{node.name}' lies in memory, which "
                "changes when it is sent. Cut elsewhere.",
            )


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


def _applied_to(memory: Memory, node: Node, calls: dict[Node, list[Node]]) -> list[Node]:
    """Those of the calls from `_calls_of` with an input that may share memory with `node`."""
    shares = partial(memory.may_share, node)
    return [call for call, inputs in calls.items() if any(map(shares, inputs))]


def _fills_its_storage(memory: Memory, node: Node) -> bool:
    tensors = (n for n in node.graph.nodes if isinstance(n.meta.get("val"), torch.Tensor))
    base = next(other for other in tensors if memory.may_share(node, other))
    value = node.meta["val"]
    return (
        is_contiguous(value)
        and statically_known_true(value.storage_offset() == 0)
        and statically_known_true(value.numel() == base.meta["val"].numel())
    )
