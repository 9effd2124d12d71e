"""Running one call on the recorded types of its inputs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch.fx import Node, map_arg
from torch.fx.experimental.symbolic_shapes import compute_unbacked_bindings

from exportkit._graph.walk import attribute_of
from exportkit._torch.assumptions import assuming
from exportkit._torch.fake import FakeTensorMode


@dataclass(frozen=True)
class FakeResult:
    """What a call gives.

    Attributes:
        value: The fake value.
        bindings: Where in the value each size lies that the call reads from data.
        fixed: The sizes for which the value only holds if they are constants, as equations.
    """

    value: Any
    bindings: dict[sympy.Symbol, Any]
    fixed: list[sympy.Eq]


def fake_call(node: Node, mode: FakeTensorMode, *, general: bool = False) -> FakeResult:
    """Run a node on fake values. No recorded value changes, and no guard is added.

    Args:
        node: A `call_function` node whose inputs have values.
        mode: The mode of those values.
        general: Whether to look for sizes that hold for all inputs, and not only near the example.
    """
    assert callable(node.target)
    with assuming(mode, general=general) as assumed, torch.no_grad():
        args, kwargs = map_arg((node.args, node.kwargs), _value)
        value = node.target(*args, **kwargs)
        bindings = compute_unbacked_bindings(mode.shape_env, value) or {}
    return FakeResult(value, bindings, [fact for fact in assumed if _fixes_a_size(fact)])


def _value(node: Node) -> Any:
    if "val" not in node.meta and node.op == "get_attr":
        return attribute_of(node)
    value = node.meta["val"]
    # An op such as `t_` changes its argument, and `nonzero` leaves a note of its size on it.
    return value.detach() if isinstance(value, torch.Tensor) else value


def _fixes_a_size(fact: sympy.Basic) -> bool:
    """Whether the fact is an equation such as `2*n == 8`, as opposed to `n % 2 == 0`."""
    if not isinstance(fact, sympy.Eq) or len(fact.free_symbols) != 1:
        return False
    return all(side.is_polynomial() for side in fact.args)
