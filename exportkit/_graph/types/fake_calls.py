"""Running one call on the recorded types of its inputs."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import compute_unbacked_bindings, free_unbacked_symbols

from exportkit._graph.run import call_node
from exportkit._graph.walk import attribute_of
from exportkit._torch.shapes.assumptions import assuming
from exportkit._torch.shapes.fake import FakeTensorMode

LOW_PRECISION = (torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class FakeResult:
    """What a call gives.

    Attributes:
        value: The fake value.
        bindings: Where in the value each size lies that the call reads from data.
        required: The equations, such as `2*n == 8`, by which the op needs a size to be constant.
        read: The same for the sizes that its fake kernel turned into numbers. The real op may
            work for others too.
    """

    value: Any
    bindings: dict[sympy.Symbol, Any] = field(default_factory=dict)
    required: Sequence[sympy.Eq] = ()
    read: Sequence[sympy.Eq] = ()


def fake_call(node: Node, mode: FakeTensorMode, *, general: bool = False) -> FakeResult:
    """Run a node on fake values. No recorded value changes, and no guard is added.

    Args:
        node: A `call_function` node whose inputs have values.
        mode: The mode of those values.
        general: Whether to look for sizes that hold for all inputs, and not only near the example.
    """
    with assuming(mode, general=general) as assumed, torch.no_grad():
        value = call_node(node, _value)
        bindings = compute_unbacked_bindings(mode.shape_env, value) or {}
    required, read = (list(filter(_fixes_a_size, f)) for f in (assumed.conditions, assumed.reads))
    return FakeResult(value, bindings, required, read)


def autocast_to(value: torch.Tensor) -> AbstractContextManager[Any]:
    """The autocast mode in which ops such as `linear` give the dtype of this value, if any does."""
    device = value.device.type
    if value.dtype not in LOW_PRECISION or not torch.amp.is_autocast_available(device):
        return nullcontext()
    return torch.autocast(device, value.dtype, cache_enabled=False)


def _value(node: Node) -> Any:
    if "val" not in node.meta and node.op == "get_attr":
        return attribute_of(node)
    value = node.meta["val"]
    # An op such as `t_` changes its argument, and `nonzero` leaves a note of its size on it.
    return value.detach() if isinstance(value, torch.Tensor) else value


def _fixes_a_size(fact: sympy.Basic) -> bool:
    """Whether the fact is a linear equation in one size of the inputs, such as `2*n == 8`.

    A program may rest on any other, such as `n*m == 8`, with all its sizes still dynamic.
    """
    if not isinstance(fact, sympy.Eq) or len(fact.free_symbols) != 1 or free_unbacked_symbols(fact):
        return False
    difference = fact.lhs - fact.rhs
    return bool(difference.is_polynomial() and sympy.degree(difference) == 1)
