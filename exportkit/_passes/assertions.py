"""Dropping the assertions that cannot fail.

The traced value of a condition proves nothing: torch simplified it with the very facts that the
assertions check, and with the assumption that no size is 0 or 1.
"""

from __future__ import annotations

import math
import operator
from typing import Any

import torch
from torch.fx import Node

from exportkit._graph.calls import READS_SHAPE_ONLY, aten_ops, tensor_of
from exportkit._graph.walk import arguments_of
from exportkit._passes.framework.scope import Scope, TopLevel
from exportkit._symbolic.expressions import Op
from exportkit._symbolic.intervals import ANY, TRUE, Interval, bounds
from exportkit._torch.transforms import is_type_assertion

SCALAR_ASSERTIONS = aten_ops("_assert_scalar")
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


def drop_proven_assertions_(scope: Scope) -> None:
    known: dict[Node, Interval] = {}
    for node in list(scope.graph.nodes):
        if node.target in READS_SHAPE_ONLY:
            known[node] = (0, math.inf)
        elif node.target in _OPERATIONS:
            operands = {str(i): _interval(arg, known) for i, arg in enumerate(node.args)}
            if all(map(_is_whole, node.args)):
                known[node] = bounds(Op(_OPERATIONS[node.target], tuple(operands)), operands)
        elif node.target in SCALAR_ASSERTIONS:
            condition = arguments_of(node)["self"]
            if _interval(condition, known) == TRUE and not node.users:
                scope.graph.erase_node(node)
            elif isinstance(condition, Node) and isinstance(condition.meta["val"], torch.SymBool):
                known[condition] = TRUE
        elif is_type_assertion(node) and _has_metadata(scope, node) and not node.users:
            scope.graph.erase_node(node)


def _is_whole(argument: Any) -> bool:
    value = argument.meta.get("val") if isinstance(argument, Node) else argument
    return isinstance(value, int | torch.SymInt | torch.SymBool)


def _interval(argument: Any, known: dict[Node, Interval]) -> Interval:
    if isinstance(argument, Node):
        return known.get(argument, ANY)
    return (argument, argument) if isinstance(argument, int) else ANY


def _has_metadata(scope: Scope, assertion: Node) -> bool:
    """Whether the assertion only repeats what follows from the types of the inputs."""
    wanted = arguments_of(assertion)
    subject = wanted.pop("a")
    value = tensor_of(subject)
    from_caller = isinstance(scope, TopLevel) and subject.op == "placeholder"
    if value is None or (from_caller and subject not in scope.constants):
        return False
    actual = {"dtype": value.dtype, "device": value.device, "layout": value.layout}
    return all(fact is None or fact == actual.get(key) for key, fact in wanted.items())
