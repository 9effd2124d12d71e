"""Keeping the symbols of data-dependent sizes when a node's type is worked out again.

Each fake run of an op such as `nonzero` gives the size of its result a new (unbacked) symbol. But
the later nodes refer to that size by the symbol from the first trace, or by an expression that an
assertion has made it equal to. So the new symbol is replaced with the old size.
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
from exportkit._torch.shapes.environments import moved_to_mode
from exportkit._torch.shapes.fake import FakeTensorMode
from exportkit._torch.trees.pytree import pytree

_aten = torch.ops.aten


def with_known_sizes(
    node: Node, result: FakeResult, mode: FakeTensorMode
) -> tuple[Any, dict[Any, Any]]:
    """The result's value with the old sizes for new symbols, and the node's `unbacked_bindings`."""
    own = {path: symbol for symbol, path in sizes_from_data(node).items()}
    renames, bindings = {}, {}
    for symbol, path in result.bindings.items():
        known = own[path] if path in own else _size_bound_elsewhere(node, path)
        if known is not None and known.is_integer == symbol.is_integer:
            renames[symbol] = known
        if path in own or symbol not in renames:
            bindings[renames.get(symbol, symbol)] = path
    if not renames:
        return result.value, bindings
    return pytree.tree_map(lambda leaf: moved_to_mode(mode, leaf, renames), result.value), bindings


def _size_bound_elsewhere(node: Node, path: Any) -> sympy.Expr | None:
    """The recorded size at `path`, if an assertion or another call still makes it valid."""
    try:
        (size,) = expressions([pytree.key_get(node.meta["val"], path)])
        size = sympy.sympify(size, strict=True)
    except (LookupError, AttributeError, TypeError, sympy.SympifyError):
        return None  # The node is new, or its old value has no size at this path.
    # torch gives two calls one symbol when they select by the same tensor, as `x[m]` and `y[m]` do.
    selector = node.all_input_nodes[-1]
    siblings = (user for user in selector.users if user.all_input_nodes[-1] is selector)
    shared = any(size in sizes_from_data(sibling) for sibling in siblings)
    return size if shared or _is_asserted_equal(node) else None


def _is_asserted_equal(node: Node) -> bool:
    """Whether the graph asserts that the node, or an item or size of it, equals something."""
    for user in node.users:
        if user.target in (_aten.sym_size.int, operator.getitem) and _is_asserted_equal(user):
            return True
        checks = (each.target for each in user.users)
        if user.target is operator.eq and ASSERT_SCALAR in checks:
            return True
    return False
