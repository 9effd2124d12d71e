"""Putting any value in the place of a node: another node, a literal, or a container of them.

fx writes a literal or a container out again in the code of each node that uses it. Where that would
change what the code does, the value is first assigned to a variable, by a node of its own.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator
from typing import Any

from torch.fx import Graph, Node, map_arg

from exportkit._graph.walk import flatten, is_erased
from exportkit._torch.fx.users import complete_users_

# fx writes these as `a ** b`, `a.b` or `a += b`, which goes wrong if `a` is a literal such as -2.
_NEEDS_VARIABLE_FIRST = {
    *(getattr, operator.pow, operator.setitem, operator.delitem, operator.iadd, operator.isub),
    *(operator.imul, operator.itruediv, operator.ifloordiv, operator.imod, operator.ipow),
    *(operator.iand, operator.ior, operator.ixor, operator.ilshift, operator.irshift),
    operator.imatmul,
}
_LIBRARIES_THAT_EDIT_NO_CONTAINER = {"torch", "_operator", "builtins"}


def substitute_(node: Node, value: Any) -> Iterator[Node]:
    """Put `value` wherever `node` is used, and erase `node`.

    A `getitem` that picks a known item of `value` is replaced by that item in turn.

    Yields:
        The nodes that were erased.
    """
    complete_users_(node.graph)
    with node.graph.inserting_before(node):
        value = as_argument(value, node, node.graph)
    if isinstance(value, Node):
        node.replace_all_uses_with(value)
    for user in list(node.users):
        if is_erased(user):
            continue
        user.args, user.kwargs = map_arg(
            (user.args, user.kwargs), lambda used: value if used is node else used
        )
        if user.target is operator.getitem and has_item(*user.args):
            yield from substitute_(user, operator.getitem(*user.args))
    node.graph.erase_node(node)
    yield node


def has_item(container: Any, key: Any) -> bool:
    """Whether `container[key]` is known before the graph runs."""
    if isinstance(container, dict):
        return isinstance(key, str | int) and key in container
    if not isinstance(container, tuple | list):
        return False
    if isinstance(key, slice):
        return not any(isinstance(part, Node) for part in (key.start, key.stop, key.step))
    return isinstance(key, int) and -len(container) <= key < len(container)


def as_argument(value: Any, node: Node, graph: Graph) -> Any:
    """What to pass for `node` to its users: `value`, or a new node of `graph` that returns it."""
    if _needs_variable(value, node):
        return graph.call_function(operator.getitem, ((value,), 0))
    return value


def _needs_variable(value: Any, node: Node) -> bool:
    """Whether writing `value` out in each user of `node` could change what the graph does."""
    if isinstance(value, Node):
        return False
    return any(_is_receiver(node, user) for user in node.users) or (
        _is_mutable(value) and _may_be_edited(value, node)
    )


def _is_receiver(node: Node, user: Node) -> bool:
    """Whether the code of `user` starts with `node`, as in `node.add(1)` or `node ** 2`."""
    spelled_first = user.op == "call_method" or user.target in _NEEDS_VARIABLE_FIRST
    return spelled_first and user.args[0] is node


def _is_mutable(value: Any) -> bool:
    if isinstance(value, tuple):
        return any(map(_is_mutable, value))
    return isinstance(value, list | dict)


def _may_be_edited(value: Any, node: Node) -> bool:
    """Whether a user may change a list or dictionary in `value` that another use would see."""

    def edits(user: Node) -> bool:
        if user.target is operator.getitem and has_item(value, key := user.args[1]):
            return _is_mutable(value[key]) and _needs_variable(value[key], user)
        library = str(getattr(user.target, "__module__", "")).partition(".")[0]
        return user.op in ("call_function", "call_module") and (
            library not in _LIBRARIES_THAT_EDIT_NO_CONTAINER
        )

    uses = [used for user in node.users for used in flatten((user.args, user.kwargs))]
    return sum(used is node for used in uses) > 1 and any(map(edits, node.users))
