"""Replacing a node with another node, a literal or a container of them."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from typing import Any

from torch.fx import Graph, Node, map_arg

from exportkit._errors import (
    GraphError,
    require_type,
)
from exportkit._graph.copy import copy_meta
from exportkit._graph.walk import (
    ancestors,
    flatten,
    is_erased,
)

# fx spells these as `a ** b`, `a.b` or `a += b`, which is wrong for a literal `a` such as -2.
_NEEDS_VARIABLE_FIRST = {
    *(getattr, operator.pow, operator.setitem, operator.delitem, operator.iadd, operator.isub),
    *(operator.imul, operator.itruediv, operator.ifloordiv, operator.imod, operator.ipow),
    *(operator.iand, operator.ior, operator.ixor, operator.ilshift, operator.irshift),
    operator.imatmul,
}
_LEAVE_CONTAINERS_ALONE = {"torch", "_operator", "builtins"}
_PROVENANCE = (
    "nn_module_stack",
    "stack_trace",
    "source_fn_stack",
    "torch_fn",
    "from_node",
    "custom",
)


def replace_node_(old: Node, new: Node) -> None:
    """Make the users of `old` use `new`, and erase `old`.

    Where `new` is computed from `old`, those uses stay, and so does `old`. As with fx's own edits,
    call `recompile()` when you have finished, or `sync_signature_` for a program.

    A new node takes over the provenance of `old`: its module, its stack trace and its `custom`
    annotations. So do the new nodes that only it reads.

    Examples:
        >>> module = torch.fx.symbolic_trace(lambda x: x.neg() + 1)
        >>> _, neg, add, _ = module.graph.nodes
        >>> with module.graph.inserting_after(neg):
        ...     relu = module.graph.call_function(torch.relu, (neg,))
        >>> ek.replace_node_(neg, relu)
        >>> relu.args, add.args
        ((neg,), (relu, 1))

    Args:
        old: The node to replace.
        new: A node of the same graph.

    Raises:
        GraphError: The nodes are not in one graph, or `new` comes after a node that would use it.
    """
    for name, node in {"old": old, "new": new}.items():
        require_live(name, node)
        if node.op == "output":
            raise GraphError("the output node is no value. To return another, set its args.")
    if old.graph is not new.graph:
        raise GraphError(f"'{old.name}' and '{new.name}' are in different graphs")
    if old is new:
        return
    needed = ancestors([new], after=old)
    if early := [user for user in old.users if user < new and user not in needed]:
        raise GraphError(
            f"'{new.name}' comes after '{min(early).name}', which would use it. Create it under "
            "graph.inserting_after(old), or move it with Node.prepend."
        )
    provenance = {key: old.meta[key] for key in _PROVENANCE if key in old.meta}
    for node in _made_for(new, old):
        node.meta = copy_meta(provenance) | node.meta
    old.replace_all_uses_with(new, lambda user: user not in needed)
    if not old.users:
        old.graph.erase_node(old)


def _made_for(new: Node, old: Node) -> set[Node]:
    """Those of `new` and of the calls that serve only it which were not traced in any module."""
    found: set[Node] = set()
    pending = [new]
    while pending:
        node = pending.pop()
        untraced = node.op.startswith("call_") and "nn_module_stack" not in node.meta
        serves_new = node is new or found.issuperset(node.users)
        if untraced and serves_new and node is not old and node not in found:
            found.add(node)
            pending += node.all_input_nodes
    return found


def require_live(name: str, node: Node) -> None:
    """Refuse the argument with this name unless it is a node that is in a graph."""
    require_type(name, node, Node)
    if is_erased(node):
        raise GraphError(f"node '{node.name}' was erased from its graph")


def substitute_(node: Node, value: Any) -> Iterator[Node]:
    """Put `value` wherever `node` is used, and erase `node`. Indexing a container is folded.

    Yields:
        The nodes that were erased.
    """
    if needs_variable(value, node):
        with node.graph.inserting_before(node):
            value = variable(node.graph, value)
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


def needs_variable(value: Any, node: Node) -> bool:
    """Whether writing `value` out in each user of `node` could change what the graph does."""
    if isinstance(value, Node):
        return False
    return any(_is_receiver(node, user) for user in node.users) or (
        _is_mutable(value) and _may_be_edited(value, node)
    )


def variable(graph: Graph, value: Any) -> Node:
    """A new node whose result is `value`."""
    return graph.call_function(operator.getitem, ((value,), 0))


def _is_receiver(node: Node, user: Node) -> bool:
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
            return _is_mutable(value[key]) and needs_variable(value[key], user)
        library = str(getattr(user.target, "__module__", "")).partition(".")[0]
        return user.op in ("call_function", "call_module") and (
            library not in _LEAVE_CONTAINERS_ALONE
        )

    uses = [used for user in node.users for used in flatten((user.args, user.kwargs))]
    return sum(used is node for used in uses) > 1 and any(map(edits, node.users))
