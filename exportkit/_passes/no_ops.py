"""Dropping the ops whose result is their input."""

from __future__ import annotations

import operator
from collections import Counter
from typing import Any

import torch
from torch.fx import Node

from exportkit._graph.calls import (
    READS_SHAPE_ONLY,
    aten_name,
    aten_ops,
    both_feed_data_sizes,
    first_argument,
    replace_call_,
    same_layout,
    set_argument_,
    tensor_of,
)
from exportkit._graph.effects.calls import DROPOUTS
from exportkit._graph.types.recorded import expressions, symbolic_values
from exportkit._graph.walk import arguments_of
from exportkit._passes.assertions import SCALAR_ASSERTIONS
from exportkit._passes.framework.scope import Scope, TopLevel
from exportkit._passes.framework.sharing import Sharing

_aten = torch.ops.aten
_DROPOUTS = aten_ops(*DROPOUTS, *(f"{name}_" for name in DROPOUTS))
_CASTS = aten_ops("to.dtype", "to.dtype_layout", "to.device", "to.other", "type_as")
_COPIES = aten_ops("clone", "_to_copy")
_RESHAPES = aten_ops("view", "_unsafe_view", "reshape", "flatten.using_ints")
_PERMUTATIONS = aten_ops("permute", "transpose.int", "t")
_SCALES = aten_ops("mul.Tensor", "mul.Scalar", "div.Tensor", "div.Scalar")
_SHIFTS = aten_ops("add.Tensor", "add.Scalar", "sub.Tensor", "sub.Scalar")
# The shapes that these give hold for every size.
_EXACT = {
    *(*_RESHAPES, *READS_SHAPE_ONLY, *SCALAR_ASSERTIONS, operator.getitem),
    *aten_ops("select.int", "index.Tensor", "sum", "sum.dim_IntList", "mean", "mean.dim"),
}
_WHOLE_AXIS = 2**63 - 1


def drop_no_ops_(scope: Scope) -> None:
    finder = _NoOps(scope)
    for node in list(scope.graph.nodes):
        finder.visit_(node)


class _NoOps:
    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._sharing = Sharing(scope)
        self._output = scope.graph.output_node()
        self._inexact: set[Node] = set()  # At size 1, their shapes may not be the traced ones.
        self._dense: set[Node] = set()  # They have no gaps, whatever strides the inputs have.

    def visit_(self, node: Node) -> None:
        if not self._inexact.isdisjoint(node.all_input_nodes) or _assumes_large_size(node):
            self._inexact.add(node)
        if self._is_dense(node):
            self._dense.add(node)
        source = first_argument(node)
        if not aten_name(node) or tensor_of(node) is None or tensor_of(source) is None:
            return
        if self._sharing.is_reshaped(node) or self._sharing.is_reshaped(source):
            return
        if node.target is source.target is _aten.view.default:
            source = self._skip_view_(node, source)
        if _undoes(node, source):
            self._drop_alias_(node, first_argument(source))
        elif self._is_alias(node, source):
            self._drop_alias_(node, source)
        elif (copied := _copied(node)) in self._dense and self._can_skip_copy(node, copied):
            replace_call_(node, copied)

    def _skip_view_(self, node: Node, source: Node) -> Node:
        """A view of a view can be taken from the first tensor."""
        base: Node = first_argument(source)
        set_argument_(node, "self", base)
        return base

    def _drop_alias_(self, node: Node, source: Node) -> None:
        sharing, nested = self._sharing, not isinstance(self._scope, TopLevel)
        # torch refuses a body whose operands or results alias each other. It counts a dropout as
        # a copy, so a program may rely on one to keep them apart.
        leaves = sharing.is_passed(node) or (nested and sharing.is_returned(node))
        keeps_apart = leaves and node.target in _DROPOUTS
        # `module()` returns the buffer itself for an output that is also the buffer's update.
        both_returned = self._output in node.users and self._output in source.users
        if not (keeps_apart or both_returned or both_feed_data_sizes(node, source)):
            replace_call_(node, source)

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
            if arguments["end"] in (None, _WHOLE_AXIS):
                return True
        return op is _aten.alias.default or (
            op in (*_RESHAPES, _aten.expand.default, _aten.slice.Tensor)
            and node not in self._inexact
            and expressions(before.shape) == expressions(after.shape)
        )

    def _can_skip_copy(self, node: Node, source: Node) -> bool:
        alike = same_layout(node.meta["val"], source.meta["val"])
        return alike and self._sharing.merge(node, source)

    def _is_dense(self, node: Node) -> bool:
        if node.target is operator.getitem:
            return node.args[0] in self._dense
        if node.target in (*_RESHAPES, *_PERMUTATIONS, _aten.unsqueeze.default):
            return first_argument(node) in self._dense
        name = aten_name(node)
        # An op such as `slice_scatter` gives its result the gaps that its input has.
        picks_strides = "strided" in name or name.endswith("_scatter")
        return bool(name) and not (picks_strides or self._scope.memory.effects[node].aliases)


def _copied(node: Node) -> Any:
    """The tensor that the node copies bit for bit, given that their dtypes are the same."""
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
    first, second = _order(source), _order(node)
    return [first[axis] for axis in second] == sorted(first)


def _order(permutation: Node) -> list[int]:
    arguments, axes = arguments_of(permutation), list(range(permutation.meta["val"].ndim))
    if "dims" in arguments:
        return [axes[axis] for axis in arguments["dims"]]
    if axes:
        one, other = arguments.get("dim0", 0), arguments.get("dim1", -1)
        axes[one], axes[other] = axes[other], axes[one]
    return axes


def _assumes_large_size(node: Node) -> bool:
    """Whether the traced shape may rest on a size being 2 or more, as that of `x[:2]` does."""
    if node.target in _EXACT:
        return False
    after = Counter(expressions(symbolic_values(node)))
    for source in node.all_input_nodes:
        before = Counter(() if tensor_of(source) is None else expressions(symbolic_values(source)))
        if before - after or (before and aten_name(node).startswith("squeeze")):
            return True
    return False
