"""Dropping the ops whose result is their input."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch.fx import Node

from exportkit._graph.calls import (
    aten_name,
    aten_ops,
    both_feed_data_sizes,
    first_argument,
    replace_call_,
    same_layout,
    set_argument_,
    tensor_of,
)
from exportkit._graph.types.recorded import expressions
from exportkit._graph.walk import arguments_of
from exportkit._passes.framework.scope import ProgramScope, Scope
from exportkit._passes.framework.sharing import Sharing
from exportkit._torch.operators import TO_COPY
from exportkit._torch.spellings import DROPOUTS, OPEN_END

_aten = torch.ops.aten
_DROPOUTS = aten_ops(*DROPOUTS, *(f"{name}_" for name in DROPOUTS))
_CASTS = aten_ops("to.dtype", "to.dtype_layout", "to.device", "to.other", "type_as")
_COPIES = {_aten.clone.default, TO_COPY}
_RESHAPES = aten_ops("view", "_unsafe_view", "reshape", "flatten.using_ints")
_PERMUTATIONS = aten_ops("permute", "transpose.int", "t")
_SCALES = aten_ops("mul.Tensor", "mul.Scalar", "div.Tensor", "div.Scalar")
_SHIFTS = aten_ops("add.Tensor", "add.Scalar", "sub.Tensor", "sub.Scalar")


def drop_no_ops_(scope: Scope) -> bool:
    """The step that drops the casts, views, copies and dropouts that change nothing."""
    remover = _NoOpRemover(scope)
    changed = False
    for node in list(scope.graph.nodes):
        changed |= remover.visit_(node)
    return changed


class _NoOpRemover:
    """Visits a graph's nodes in order, and tracks which of their results are dense."""

    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._sharing = Sharing(scope)
        self._output = scope.graph.output_node()
        self._inexact = scope.inexact
        # The nodes whose result has no gaps in memory, whatever strides the user's inputs have.
        self._dense: set[Node] = set()

    def visit_(self, node: Node) -> bool:
        """Drop or simplify the node if that is possible, and return whether it was."""
        if self._is_dense(node):
            self._dense.add(node)
        source = first_argument(node)
        if not aten_name(node) or tensor_of(node) is None or tensor_of(source) is None:
            return False
        if self._sharing.is_reshaped(node) or self._sharing.is_reshaped(source):
            return False
        view_of_view = node.target is source.target is _aten.view.default
        if view_of_view:
            source = first_argument(source)
            set_argument_(node, "self", source)
        replacement = self._replacement(node, source)
        if replacement is not None:
            replace_call_(node, replacement)
        return view_of_view or replacement is not None

    def _replacement(self, node: Node, source: Node) -> Node | None:
        """The earlier node that can take this one's place, given its first argument."""
        if _undoes(node, source):
            original: Node = first_argument(source)
            return original if self._can_skip_alias(node, original) else None
        if self._is_alias(node, source):
            return source if self._can_skip_alias(node, source) else None
        copied = _copied_tensor(node)
        return copied if copied in self._dense and self._can_skip_copy(node, copied) else None

    def _can_skip_alias(self, node: Node, source: Node) -> bool:
        sharing, in_body = self._sharing, not isinstance(self._scope, ProgramScope)
        # torch refuses a body whose operands or results alias each other. It counts a dropout as
        # a copy, so a program may rely on one to pass that check.
        at_boundary = sharing.is_body_operand(node) or (in_body and sharing.is_returned(node))
        needed_as_copy = at_boundary and node.target in _DROPOUTS
        # If one node were both a user output and a buffer's update, `module()` would return the
        # buffer itself.
        both_returned = self._output in node.users and self._output in source.users
        return not (needed_as_copy or both_returned or both_feed_data_sizes(node, source))

    def _is_alias(self, node: Node, source: Node) -> bool:
        """Whether the result is the input itself, or a view of all of it."""
        op, arguments = node.target, arguments_of(node)
        before, after = source.meta["val"], node.meta["val"]
        if (before.dtype, before.device) != (after.dtype, after.device):
            return False
        if op in _DROPOUTS:
            return self._scope.memory.effects[node].pure
        if op in _CASTS:
            copies = arguments.get("copy") or arguments.get("pin_memory")
            return not copies and arguments.get("memory_format") is None
        if op is _aten.slice.Tensor:
            if arguments["start"] not in (None, 0) or arguments["step"] != 1:
                return False
            if arguments["end"] in (None, OPEN_END):
                return True
        return op is _aten.alias.default or (
            op in (*_RESHAPES, _aten.expand.default, _aten.slice.Tensor)
            and node not in self._inexact
            and expressions(before.shape) == expressions(after.shape)
        )

    def _can_skip_copy(self, node: Node, source: Node) -> bool:
        alike = same_layout(node.meta["val"], source.meta["val"])
        # Autograd forbids the caller of a `no_grad` block to write to a view that the block made.
        leaves_body = not isinstance(self._scope, ProgramScope) and self._sharing.is_returned(node)
        returns_view = leaves_body and bool(self._scope.memory.effects[source].aliases)
        return alike and not returns_view and self._sharing.try_merge(node, source)

    def _is_dense(self, node: Node) -> bool:
        if node.target is operator.getitem:
            return node.args[0] in self._dense
        if node.target in (*_RESHAPES, *_PERMUTATIONS, _aten.unsqueeze.default):
            return first_argument(node) in self._dense
        name = aten_name(node)
        # An op such as `slice_scatter` gives its result the gaps that its input has.
        picks_strides = "strided" in name or name.endswith("_scatter")
        return bool(name) and not (picks_strides or self._scope.memory.effects[node].aliases)


def _copied_tensor(node: Node) -> Any:
    """The tensor that the node copies bit for bit, or None. The caller compares their dtypes."""
    arguments = arguments_of(node)
    if node.target in _COPIES:
        kept = arguments["memory_format"] in (None, torch.preserve_format)
        return arguments["self"] if kept and not arguments.get("pin_memory") else None
    other, dtype = arguments.get("other"), node.meta["val"].dtype
    if not isinstance(other, int | float) or dtype.is_complex or dtype is torch.bool:
        return None
    by_one = node.target in _SCALES and other == 1
    # Adding 0 to a float is no copy: it turns -0.0 into 0.0.
    by_zero = node.target in _SHIFTS and other == 0 and not dtype.is_floating_point
    return arguments["self"] if by_one or by_zero else None


def _undoes(node: Node, source: Node) -> bool:
    """Whether two permutations in a row leave every axis where it was."""
    if not {node.target, source.target} <= _PERMUTATIONS:
        return False
    first, second = _permuted_axes(source), _permuted_axes(node)
    return [first[axis] for axis in second] == sorted(first)


def _permuted_axes(permutation: Node) -> list[int]:
    arguments, axes = arguments_of(permutation), list(range(permutation.meta["val"].ndim))
    if "dims" in arguments:
        return [axes[axis] for axis in arguments["dims"]]
    if axes:
        one, other = arguments.get("dim0", 0), arguments.get("dim1", -1)
        axes[one], axes[other] = axes[other], axes[one]
    return axes
