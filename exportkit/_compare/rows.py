"""Measuring the error and the own error of every call, and putting them in rows."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch.fx import Node

from exportkit._compare.blame import OwnError
from exportkit._compare.distance import Distance, distance, worst
from exportkit._compare.replay import CallOutcome, Replay, Seen, Tensors
from exportkit._compare.result import ComparisonRow
from exportkit._graph.calls import op_name
from exportkit._graph.stacks import module_name
from exportkit._tensors.compare import Tolerance, compare, limits


def total_errors(reference: Replay, seen: Seen) -> tuple[dict[Node, Distance], CallOutcome]:
    """How far each call's tensors are from those of a plain run, and the outcome of that run."""
    errors = {}

    def measure(node: Node, tensors: Tensors) -> None:
        if node in seen and node not in reference.uninitialized:
            errors[node] = _distance(seen[node], tensors)

    return errors, reference.run(measure, adopt=seen)


def own_errors(
    reference: Replay, seen: Seen, tolerance: Tolerance, *, at_any_scale: bool
) -> dict[Node, OwnError]:
    """The own error of each call that has one right result for the operands that it was given.

    Args:
        at_any_scale: Whether to suspect a tensor that only the default `atol` excuses. Later ops
            may have scaled its error up.
    """
    errors = {}

    def is_off(got: torch.Tensor, wanted: torch.Tensor, error: Distance) -> bool:
        if at_any_scale and tolerance.atol is None:
            return error.peak > limits(got, wanted, Tolerance(tolerance.rtol, 0))[0]
        return bool(compare(got.to(wanted.dtype), wanted, tolerance))

    def measure(node: Node, tensors: Tensors) -> None:
        if node not in seen or node in reference.uninitialized:
            return
        error = _distance(seen[node], tensors)
        off = error.peak > 0 and any(is_off(x, tensors[s], error) for s, x in seen[node].items())
        if node not in reference.random or not off:
            kept = {slot: tensors[slot].clone() for slot in seen[node]} if off else None
            errors[node] = OwnError(error, kept)

    reference.run_forced(measure, seen)
    return errors


def make_rows(
    reference: Replay, errors: Mapping[Node, Distance], own: Mapping[Node, OwnError]
) -> dict[Node, ComparisonRow]:
    depths: dict[Node, int] = {}
    for node in reference.program.graph.nodes:
        deepest = max((depths[source] for source in node.all_input_nodes), default=0)
        depths[node] = deepest + (node.op == "call_function")
    return {
        node: ComparisonRow(
            name=node.name,
            op=op_name(node),
            module=module_name(node),
            depth=depths[node],
            error=error.peak,
            own_error=own[node].distance.peak if node in own else None,
        )
        for node, error in errors.items()
    }


def _distance(got: Tensors, wanted: Tensors) -> Distance:
    return worst(distance(tensor, wanted[slot]) for slot, tensor in got.items())
