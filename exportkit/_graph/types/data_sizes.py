"""Keeping what a graph knows about the sizes that a call reads from data.

Each fake run of an op such as `nonzero` gives its size a new symbol. The nodes after it know that
size by the symbol from the first trace, or by what an assertion has made it equal to.
"""

from __future__ import annotations

import operator
from typing import Any

import sympy
import torch
from torch.fx import Node

from exportkit._graph.types.fake_calls import FakeResult
from exportkit._graph.types.recorded import expressions, sizes_from_data
from exportkit._torch.operators import ASSERT_SCALAR
from exportkit._torch.shapes.environments import moved_to
from exportkit._torch.shapes.fake import FakeTensorMode
from exportkit._torch.trees.pytree import pytree

_aten = torch.ops.aten


def with_known_sizes(
    node: Node, result: FakeResult, mode: FakeTensorMode
) -> tuple[Any, dict[Any, Any]]:
    """The result's value in terms of the sizes that the graph knows, and the node's bindings."""
    own = {path: symbol for symbol, path in sizes_from_data(node).items()}
    renames, bindings = {}, {}
    for symbol, path in result.bindings.items():
        known = own[path] if path in own else _size_from_elsewhere(node, path)
        if known is not None and known.is_integer == symbol.is_integer:
            renames[symbol] = known
        if path in own or symbol not in renames:
            bindings[renames.get(symbol, symbol)] = path
    if not renames:
        return result.value, bindings
    return pytree.tree_map(lambda leaf: moved_to(mode, leaf, renames), result.value), bindings


def _size_from_elsewhere(node: Node, path: Any) -> sympy.Expr | None:
    """The recorded size at `path`, if an assertion or an earlier call still vouches for it."""
    try:
        (size,) = expressions([pytree.key_get(node.meta["val"], path)])
        size = sympy.sympify(size, strict=True)
    except (LookupError, AttributeError, TypeError, sympy.SympifyError):
        return None  # The node is new, or gave another sort of value.
    # torch gives two calls one symbol when they select by the same tensor, as `x[m]` and `y[m]` do.
    selector = node.all_input_nodes[-1]
    twins = (user for user in selector.users if user.all_input_nodes[-1] is selector)
    shared = any(size in sizes_from_data(twin) for twin in twins)
    return size if shared or _is_asserted_equal(node) else None


def _is_asserted_equal(node: Node) -> bool:
    for user in node.users:
        if user.target in (_aten.sym_size.int, operator.getitem) and _is_asserted_equal(user):
            return True
        checks = (each.target for each in user.users)
        if user.target is operator.eq and ASSERT_SCALAR in checks:
            return True
    return False
