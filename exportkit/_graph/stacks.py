"""The `nn_module_stack` of the nodes in a body that is shared by the calls of many modules.

A node's stack lists the module calls that were under way when it was traced. When repeated regions
of a graph become calls of one body, each call gets the stack that its region's nodes have in
common, and the body's nodes keep their stacks from the first region. `stack_in_call` combines the
two, which gives back the stack that a node had in any of the regions.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from itertools import takewhile

from torch.fx import Node

from exportkit._torch.spellings import NO_MODULE

# torch's key for each module call, outermost first, with the path and the class of the module.
Stack = dict[str, tuple[str, str]]


def stack_of(node: Node) -> Stack:
    """A node's stack, which is empty if it has none."""
    return node.meta.get("nn_module_stack") or {}


def module_name(node: Node) -> str:
    """The qualified name of the innermost module that a node lies in. The root's is empty."""
    return innermost(stack_of(node))


def with_parents(name: str) -> list[str]:
    """The names from the root's down to this one: `"a.b"` gives `["", "a", "a.b"]`.

    torch may number a later call of a module, as in `"a.b@1"`. That number is dropped.
    """
    steps = re.sub(r"@\d+$", "", name).split(".") if name else []
    return [".".join(steps[:count]) for count in range(len(steps) + 1)]


def innermost(stack: Stack) -> str:
    """The qualified name of the last module in a stack."""
    return next((path for key, (path, _) in reversed(stack.items()) if key != NO_MODULE), "")


def common_stack(nodes: Iterable[Node]) -> Stack:
    """The module calls that all these nodes lie in."""
    levels = zip(*(stack_of(node).items() for node in nodes), strict=False)
    return dict(level[0] for level in takewhile(lambda level: len(set(level)) == 1, levels))


def body_stack(column: Sequence[Node], calls: Sequence[Stack]) -> Stack:
    """The stack for one node of a shared body.

    It is the stack from the first region, cut off at the depth from which `stack_in_call` would
    give a wrong module for another region.

    Args:
        column: The node's counterpart in each region.
        calls: The stack of the call that replaces each region.
    """
    first = stack_of(column[0])
    depth = len(first)
    for node, call in zip(column, calls, strict=True):
        pairs = zip(stack_in_call(first, call).values(), stack_of(node).values(), strict=False)
        depth = min(depth, sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs)))
    return dict(list(first.items())[:depth])


def stack_in_call(stack: Stack, call: Stack) -> Stack:
    """The stack that a body's node has when it runs for a call with the stack `call`."""
    entries = list(stack.items())
    if not 0 < len(call) < len(entries):
        return dict(call)
    old_key, (old_path, _) = entries[len(call) - 1]
    new_key, (new_path, _) = list(call.items())[-1]
    if old_key == new_key:
        return {**call, **dict(entries[len(call) :])}
    result = dict(call)
    _, at, visit = new_key.partition("@")  # torch numbers the later calls of one module.
    for key, (path, kind) in entries[len(call) :]:
        if not path.startswith(f"{old_path}."):
            break
        moved = new_path + path.removeprefix(old_path)
        name, _, inner_visit = key.replace(path, moved).partition("@")
        result[name + at + visit + (f"@{inner_visit}" if inner_visit else "")] = (moved, kind)
    return result
