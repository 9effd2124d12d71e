"""Finding the nodes whose recorded shape may be wrong when a dynamic size is 0 or 1.

torch records shapes as if every dynamic size were at least 2. So `x[:2]` has the length 2 on
record, though a call may give an `x` of length 1. We call such a node *inexact*.
"""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Iterable

from torch.fx import Graph, Node

from exportkit._graph.bodies import bodies_of
from exportkit._graph.calls import READS_SHAPE_ONLY, aten_name, aten_ops, tensor_of
from exportkit._graph.types.recorded import expressions, symbolic_values
from exportkit._torch.operators import ASSERT_SCALAR

# The shapes that torch records for these ops are right for sizes 0 and 1 too.
_EXACT_OPS = {
    *(*READS_SHAPE_ONLY, ASSERT_SCALAR, operator.getitem),
    *aten_ops("view", "_unsafe_view", "reshape", "flatten.using_ints"),
    *aten_ops("select.int", "index.Tensor", "sum", "sum.dim_IntList", "mean", "mean.dim"),
}


def inexact_nodes(graph: Graph, inputs: Iterable[Node] = ()) -> set[Node]:
    """The graph's inexact nodes, given those of its placeholders that are."""
    found = set(inputs)
    for node in graph.nodes:
        if not found.isdisjoint(node.all_input_nodes) or _assumes_large_size(node):
            found.add(node)
    return found


def _assumes_large_size(node: Node) -> bool:
    """Whether a dynamic size of an input is missing from the result, as it is from `x[:2]`."""
    if node.op == "output" or node.target in _EXACT_OPS:
        return False
    if bodies := bodies_of(node):
        return any(inexact_nodes(body.module.graph) for body in bodies)
    after = Counter(expressions(symbolic_values(node)))
    for source in node.all_input_nodes:
        before = Counter(() if tensor_of(source) is None else expressions(symbolic_values(source)))
        if before - after or (before and aten_name(node).startswith("squeeze")):
            return True
    return False
