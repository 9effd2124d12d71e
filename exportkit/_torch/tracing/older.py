"""What the exporter of an older torch cannot take, and the nodes that it leaves behind."""

from __future__ import annotations

import enum
import operator
from collections.abc import Iterable

from torch.fx import Graph

from exportkit._torch.versions import require_torch


def require_traceable(inputs: Iterable[object], *, strict_formulas: bool) -> None:
    """Refuse a call that only a later torch can trace.

    Args:
        inputs: The leaves of the arguments.
        strict_formulas: Whether Dynamo would have to read our code that works out sizes. That code
            has `match` statements, which Dynamo cannot read in torch 2.10.
    """
    for value in inputs:
        if isinstance(value, enum.Enum) and not isinstance(value, int | float | str):
            require_torch("2.12", f"passing {value} as an argument", "use an enum of ints")
    if strict_formulas:
        require_torch("2.11", "a strict export with these shapes", "leave out strict=True")


def drop_bool_casts_(graph: Graph) -> bool:
    """Turn each `int(flag) == 1` into `flag`, and say whether there were any.

    torch 2.10 and 2.11 assert a bool from data in that way, and can neither save nor decompose the
    cast.
    """
    casts = [
        node
        for node in graph.nodes
        if getattr(node.target, "__name__", "") == "cast_symbool_to_symint_guardless"
        and all(user.target is operator.eq and user.args == (node, 1) for user in node.users)
    ]
    for cast in casts:
        for test in list(cast.users):
            test.replace_all_uses_with(cast.args[0])
            graph.erase_node(test)
        graph.erase_node(cast)
    return bool(casts)
