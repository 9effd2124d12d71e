"""Replacing a node with another node, which takes over the record of where the first came from."""

from __future__ import annotations

from typing import Any

from torch.fx import Node

from exportkit._errors import GraphError, require_type
from exportkit._graph.copy import copy_meta
from exportkit._graph.walk import ancestors, is_erased
from exportkit._torch.fx.users import complete_users_

_PROVENANCE_KEYS = (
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
    annotations. So do the new nodes that serve only to compute it.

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
        TypeError: `old` or `new` is not a node.
    """
    for name, node in {"old": old, "new": new}.items():
        require_live(name, node)
        if node.op == "output":
            raise GraphError("the output node is no value. To return another, set its args.")
    if old.graph is not new.graph:
        raise GraphError(f"'{old.name}' and '{new.name}' are in different graphs")
    if old is new:
        return
    complete_users_(old.graph)
    needed = ancestors([new], after=old)
    if early := [user for user in old.users if user < new and user not in needed]:
        raise GraphError(
            f"'{new.name}' comes after '{min(early).name}', which would use it. Create it under "
            "graph.inserting_after(old), or move it with Node.prepend."
        )
    for node in _new_calls(new, old):
        node.meta = provenance_of(old) | node.meta
    old.replace_all_uses_with(new, lambda user: user not in needed)
    if not old.users:
        old.graph.erase_node(old)


def provenance_of(node: Node) -> dict[str, Any]:
    """A copy of the metadata that says where a node came from."""
    return copy_meta({key: node.meta[key] for key in _PROVENANCE_KEYS if key in node.meta})


def _new_calls(new: Node, old: Node) -> set[Node]:
    """`new` and the calls that only feed it, as far as they were added and not traced."""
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
    """Raise unless the argument called `name` is a node that has not been erased."""
    require_type(name, node, Node)
    if is_erased(node):
        raise GraphError(f"node '{node.name}' was erased from its graph")
