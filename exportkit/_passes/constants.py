"""Computing ahead of time the ops that depend only on constants."""

from __future__ import annotations

from functools import partial
from numbers import Real
from typing import SupportsFloat

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from exportkit._errors import require_type
from exportkit._graph.calls import tensor_of
from exportkit._graph.copy import copy_meta
from exportkit._passes.framework.evaluation import MAX_GROWTH, Evaluator
from exportkit._passes.framework.runner import GraphStep, run_pass
from exportkit._passes.framework.scope import ProgramScope, Scope, Values
from exportkit._passes.framework.sharing import Sharing
from exportkit._tensors.strides import axis_order, expanded_axes, has_gaps, has_overlapping_windows


def fold_constants(program: ExportedProgram, *, max_growth: int = MAX_GROWTH) -> ExportedProgram:
    """Return a program that stores the results of the ops which depend on no input.

    Examples:
        >>> class Scaled(torch.nn.Module):
        ...     def forward(self, x):
        ...         return x * torch.arange(3).exp()
        >>> folded = ek.fold_constants(torch.export.export(Scaled(), (torch.ones(3),)))
        >>> folded.constants
        {'folded_exp': tensor([1.0000, 2.7183, 7.3891])}

    Every parameter and buffer that the program never mutates counts as a constant, inside control
    flow too. Random ops, custom ops, broadcasts and ops that dequantize a weight are left to run,
    and so is the op that makes an output or a tensor that is written later.

    Args:
        program: The program, which is not changed.
        max_growth: How many bytes a new constant may take beyond those of the weights that it is
            made from.

    Returns:
        A program without the weights that only the folded ops used.

    Raises:
        TypeError: `program` is not an `ExportedProgram`, or `max_growth` is not a number.
        ValueError: `max_growth` is negative.
        GraphError: The program's graph was edited without a call of `sync_signature_`, or the
            program has let go of its weights.
    """
    return run_pass(program, constant_folding_step(max_growth))


def constant_folding_step(max_growth: int) -> GraphStep:
    """Check the user's `max_growth`, and return the step that folds constants within it."""
    if not isinstance(max_growth, SupportsFloat):  # A tensor with one element is a number too.
        require_type("max_growth", max_growth, Real)
    if max_growth < 0:
        raise ValueError(f"max_growth is a number of bytes, so it cannot be {max_growth}")
    return partial(_fold_, max_growth=max_growth)


def _fold_(scope: Scope, max_growth: int) -> bool:
    sharing = Sharing(scope)
    evaluator = Evaluator(scope, sharing, max_growth)
    wanted = _nodes_to_compute(scope, sharing, evaluator)
    copied = {node for node in wanted if _needs_own_memory(scope, sharing, node)}
    stored: dict[Node, Values] = {}
    done = []
    for node, values in evaluator.values(wanted):
        done.append(node)
        if node.users:
            stored[node] = [_packed(value, copy=node in copied) for value in values]
    for node, values in stored.items():
        _replace_(scope, node, values, evaluator.sources[node])
    evaluator.erase_unused_(done)
    return bool(done)


def _nodes_to_compute(scope: Scope, sharing: Sharing, evaluator: Evaluator) -> set[Node]:
    """The nodes whose values the remaining graph reads, and the unused ones, such as assertions.

    If a value cannot be stored, its node remains, and the values of its inputs are stored instead.
    """
    results: set[Node] = set()
    folded: set[Node] = set()
    for node in reversed(evaluator.sources):
        if node.op != "call_function":
            continue
        if not folded.issuperset(node.users):
            if not _can_store(scope, sharing, node):
                continue
            results.add(node)
        elif not node.users:
            results.add(node)
        folded.add(node)
    return results


def _can_store(scope: Scope, sharing: Sharing, node: Node) -> bool:
    value = tensor_of(node)
    return (
        value is not None
        and not value.is_meta
        and _keeps_order_when_packed(value)
        and sharing.keeps_value(node)
        and not (sharing.is_returned(node) or sharing.is_storage_read(node))
        # Taking a view of a weight in each call costs less than storing a copy of it.
        and not (sharing.aliases_input(node) and _needs_own_memory(scope, sharing, node))
    )


def _needs_own_memory(scope: Scope, sharing: Sharing, node: Node) -> bool:
    """Whether the constant will be passed to a body, whose operands must not alias each other."""
    return not isinstance(scope, ProgramScope) or sharing.is_body_operand(node)


def _keeps_order_when_packed(value: torch.Tensor) -> bool:
    """Whether a dense copy has the tensor's order of axes, and repeats none of its elements."""
    repeats = expanded_axes(value) or has_overlapping_windows(value)
    return not repeats and (not has_gaps(value) or axis_order(value) is None)


def _packed(value: torch.Tensor, *, copy: bool) -> torch.Tensor:
    """The value on a storage that holds nothing else, in a form that can be saved."""
    partial_view = value.nbytes != value.untyped_storage().nbytes()
    return value.clone() if copy or partial_view or value.is_conj() or value.is_neg() else value


def _replace_(scope: Scope, node: Node, values: Values, sources: frozenset[Node]) -> None:
    named_after = min(sources) if len(sources) == 1 else None
    constant = scope.add_constant_(values, f"folded_{node.name}", named_after)
    if "custom" in node.meta:
        constant.meta["custom"] = copy_meta(node.meta["custom"])
    node.replace_all_uses_with(constant)
