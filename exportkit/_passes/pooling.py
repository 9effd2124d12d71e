"""Moving a ReLU from before a max pooling to after it, where it has fewer elements to process."""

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


def pool_before_relu_(scope: Scope) -> bool:
    """The step that swaps the two, which gives the same result because ReLU is monotonic."""
    pools = [n for n in scope.graph.nodes if n.target in _POOLS and _can_swap(n, scope)]
    for pool in pools:
        relu, result = first_argument(pool), with_first_result(pool)[-1]
        replace_call_(relu, first_argument(relu))
        readers = list(result.users)
        with scope.graph.inserting_after(result):
            moved = scope.graph.call_function(torch.ops.aten.relu.default, (result,), name="relu")
        moved.meta = copy_meta(result.meta)
        for reader in readers:
            reader.replace_input_with(result, moved)
    return bool(pools)


def _can_swap(pool: Node, scope: Scope) -> bool:
    """Whether a ReLU feeds the pool, and nothing else sees the ReLU's input or result."""
    relu = first_argument(pool)
    if relu.target not in _RELUS or len(relu.users) > 1:
        return False
    source, dilation = first_argument(relu), arguments_of(pool)["dilation"]
    return (
        bool(with_first_result(pool))
        and set(flatten(dilation)) <= {1}  # A dilated window may hold only padding, and give -inf.
        and len(source.users) == 1
        and source.op == "call_function"
        and not scope.memory.effects[source].aliases
        and same_layout(source.meta["val"], relu.meta["val"])
    )
