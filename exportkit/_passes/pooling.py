"""Taking ReLU after max pooling instead of before it, on a fraction of the elements."""

from __future__ import annotations

import torch
from torch.fx import Node

from exportkit._graph.calls import (
    aten_ops,
    first_argument,
    replace_call_,
    same_layout,
    with_first_result,
)
from exportkit._graph.copy import copy_meta
from exportkit._graph.walk import arguments_of, flatten
from exportkit._passes.framework.scope import Scope

_POOLS = aten_ops(*(f"max_pool{n}d{kind}" for n in (1, 2, 3) for kind in ("", "_with_indices")))
_RELUS = aten_ops("relu", "relu_")


def pool_before_relu_(scope: Scope) -> None:
    pools = [node for node in scope.graph.nodes if node.target in _POOLS]
    for pool in [pool for pool in pools if _can_go_first(pool, scope)]:
        relu, result = first_argument(pool), with_first_result(pool)[-1]
        replace_call_(relu, first_argument(relu))
        readers = list(result.users)
        with scope.graph.inserting_after(result):
            moved = scope.graph.call_function(torch.ops.aten.relu.default, (result,), name="relu")
        moved.meta = copy_meta(result.meta)
        for reader in readers:
            reader.replace_input_with(result, moved)


def _can_go_first(pool: Node, scope: Scope) -> bool:
    """Whether a ReLU feeds the pool, and nothing else sees the ReLU's input or result."""
    relu = first_argument(pool)
    if relu.target not in _RELUS or len(relu.users) > 1:
        return False
    source, dilation = first_argument(relu), arguments_of(pool)["dilation"]
    return (
        bool(with_first_result(pool))
        and set(flatten(dilation)) <= {1}  # Otherwise a window may be all padding.
        and len(source.users) == 1
        and source.op == "call_function"
        and not scope.memory.effects[source].aliases
        and same_layout(source.meta["val"], relu.meta["val"])
    )
