"""Dropping the ops whose result is their input."""

from __future__ import annotations

import operator
from collections import Counter
from typing import Any

import torch
from torch.fx import Node

from exportkit._graph.values import symbolic_values
from exportkit._passes.rewrite.calls import (
    READS_SHAPE_ONLY,
    arguments_of,
    aten_name,
    both_decide_sizes,
    expressions,
    first_argument,
    replace_call_,
    same_layout,
    set_argument_,
    tensor_of,
)
from exportkit._passes.rewrite.scope import Scope, TopLevel
from exportkit._passes.rewrite.sharing import Sharing

_DROPOUTS = {"dropout", "alpha_dropout", "feature_dropout", "feature_alpha_dropout"}
_RESHAPES = {"view", "_unsafe_view", "reshape", "flatten"}
_PERMUTATIONS = {"permute", "transpose", "t"}
_EXACT = {*_RESHAPES, *READS_SHAPE_ONLY, "select", "index", "sum", "mean", "_assert_scalar"}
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
        if aten_name(node) == aten_name(source) == "view" and "size" in arguments_of(node):
            source = self._skip_view_(node, source)
        if _undoes(node, source):
            self._drop_alias_(node, first_argument(source))
        elif self._is_alias(node, source):
            self._drop_alias_(node, source)
        elif (copied := _copied(node)) in self._dense and self._can_skip_copy(node, copied):
            replace_call_(node, copied)

    def _skip_view_(self, node: Node, source: Node) -> Node:
        """A view of a view can be taken from the first tensor."""
        if "size" not in arguments_of(source):
            return source
        base: Node = first_argument(source)
        set_argument_(node, "self", base)
        return base

    def _drop_alias_(self, node: Node, source: Node) -> None:
        sharing, nested = self._sharing, not isinstance(self._scope, TopLevel)
        # Decomposing turns a dropout into the copy that keeps the tensors of a body apart.
        leaves = sharing.is_passed(node) or (nested and sharing.is_returned(node))
        keeps_apart = leaves and aten_name(node).removesuffix("_") in _DROPOUTS
        # `module()` returns the buffer itself for an output that is also the buffer's update.
        both_returned = self._output in node.users and self._output in source.users
        if not (keeps_apart or both_returned or both_decide_sizes(node, source)):
            replace_call_(node, source)

    def _is_alias(self, node: Node, source: Node) -> bool:
        """Whether the result is the input itself, or a view of all of it."""
        name, arguments = aten_name(node), arguments_of(node)
        before, after = source.meta["val"], node.meta["val"]
        if (before.dtype, before.device) != (after.dtype, after.device):
            return False
        if name.removesuffix("_") in _DROPOUTS:
            return self._scope.memory.effects[node].pure
        if name in ("to", "type_as"):
            return not arguments.get("copy") and arguments.get("memory_format") is None
        if name == "slice" and (arguments["start"] not in (None, 0) or arguments["step"] != 1):
            return False
        if name == "alias" or (name == "slice" and arguments["end"] in (None, _WHOLE_AXIS)):
            return True
        return (
            name in (*_RESHAPES, "expand", "slice")
            and node not in self._inexact
            and expressions(before.shape) == expressions(after.shape)
        )

    def _can_skip_copy(self, node: Node, source: Node) -> bool:
        alike = same_layout(node.meta["val"], source.meta["val"])
        return alike and self._sharing.merge(node, source)

    def _is_dense(self, node: Node) -> bool:
        name = aten_name(node)
        if node.target is operator.getitem:
            return node.args[0] in self._dense
        if name in (*_RESHAPES, *_PERMUTATIONS, "unsqueeze"):
            return first_argument(node) in self._dense
        return bool(name) and "strided" not in name and not self._scope.memory.effects[node].aliases


def _copied(node: Node) -> Any:
    """The tensor that the node copies bit for bit, given that their dtypes are the same."""
    name, arguments = aten_name(node), arguments_of(node)
    other = arguments.get("other")
    if name in ("clone", "_to_copy"):
        kept = arguments["memory_format"] in (None, torch.preserve_format)
        return arguments["self"] if kept and not arguments.get("pin_memory") else None
    dtype = node.meta["val"].dtype
    if not isinstance(other, int | float) or dtype.is_complex or dtype is torch.bool:
        return None
    # Adding 0 to a float is no copy: it turns -0.0 into 0.0.
    neutral = {"mul": 1, "div": 1} if dtype.is_floating_point else {"mul": 1, "add": 0, "sub": 0}
    plain = arguments.get("rounding_mode") is None
    return arguments["self"] if plain and neutral.get(name) == other else None


def _undoes(node: Node, source: Node) -> bool:
    """Whether two permutations in a row leave every axis where it was."""
    if not {aten_name(node), aten_name(source)} <= _PERMUTATIONS:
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
    name = aten_name(node)
    if name in _EXACT or node.target is operator.getitem:
        return False
    after = Counter(expressions(symbolic_values(node)))
    for source in node.all_input_nodes:
        before = Counter(() if tensor_of(source) is None else expressions(symbolic_values(source)))
        if before - after or (before and name.startswith("squeeze")):
            return True
    return False
