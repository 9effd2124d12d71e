"""Dropping the assertions that cannot fail.

The recorded value of a condition proves nothing, because torch simplified it by assuming that the
assertions hold and that no size is 0 or 1. So each condition is evaluated again, on intervals,
knowing only that sizes are not negative and that the earlier assertions passed.
"""

from __future__ import annotations

import math
import operator
from typing import Any

import torch
from torch.fx import Node

from exportkit._graph.calls import READS_SHAPE_ONLY, tensor_of
from exportkit._graph.walk import arguments_of
from exportkit._passes.framework.scope import ProgramScope, Scope
from exportkit._symbolic.expressions import Op
from exportkit._symbolic.intervals import ANY, TRUE, Interval, bounds
from exportkit._torch.operators import ASSERT_SCALAR
from exportkit._torch.transforms import is_type_assertion

_OPERATIONS: dict[object, str] = {
    operator.add: "+",
    operator.mul: "*",
    operator.floordiv: "//",
    operator.mod: "%",
    operator.eq: "==",
    operator.ne: "!=",
    operator.lt: "<",
    operator.le: "<=",
    operator.gt: ">",
    operator.ge: ">=",
    torch.sym_min: "min",
    torch.sym_max: "max",
    torch.sym_not: "not",
}


def drop_proven_assertions_(scope: Scope) -> bool:
    """The step that drops the assertions about sizes and tensor types that always pass."""
    proven = []
    known: dict[Node, Interval] = {}
    for node in scope.graph.nodes:
        if node.target in READS_SHAPE_ONLY:
            known[node] = (0, math.inf)
        elif node.target in _OPERATIONS:
            operands = {str(i): _interval(arg, known) for i, arg in enumerate(node.args)}
            if all(map(_is_integer, node.args)):
                known[node] = bounds(Op(_OPERATIONS[node.target], tuple(operands)), operands)
        elif node.target is ASSERT_SCALAR:
            condition = arguments_of(node)["self"]
            if _interval(condition, known) == TRUE and not node.users:
                proven.append(node)
            elif isinstance(condition, Node) and isinstance(condition.meta["val"], torch.SymBool):
                known[condition] = TRUE
        elif is_type_assertion(node) and _is_type_proven(scope, node) and not node.users:
            proven.append(node)
    for node in proven:
        scope.graph.erase_node(node)
    return bool(proven)


def _is_integer(argument: Any) -> bool:
    value = argument.meta.get("val") if isinstance(argument, Node) else argument
    return isinstance(value, int | torch.SymInt | torch.SymBool)


def _interval(argument: Any, known: dict[Node, Interval]) -> Interval:
    if isinstance(argument, Node):
        return known.get(argument, ANY)
    return (argument, argument) if isinstance(argument, int) else ANY


def _is_type_proven(scope: Scope, assertion: Node) -> bool:
    """Whether a type assertion matches the recorded type. One about a user's input must stay."""
    wanted = arguments_of(assertion)
    subject = wanted.pop("a")
    value = tensor_of(subject)
    from_caller = isinstance(scope, ProgramScope) and subject.op == "placeholder"
    if value is None or (from_caller and subject not in scope.constants):
        return False
    actual = {"dtype": value.dtype, "device": value.device, "layout": value.layout}
    return all(fact is None or fact == actual.get(key) for key, fact in wanted.items())
