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
    """The result of running a call on fake values, and the dynamic sizes that the run made static.

    Attributes:
        value: The fake value.
        bindings: The symbol of each new data-dependent size, with its key path in the value.
        required: Equations, such as `2*n == 8`, that the op checked and that fix a dynamic size.
        read: Equations for the dynamic sizes that the op's fake kernel turned into numbers. The
            real op may work for other sizes too.
        conditions: Everything that the op assumed about dynamic sizes.
    """

    value: Any
    bindings: dict[sympy.Symbol, Any] = field(default_factory=dict)
    required: Sequence[sympy.Eq] = ()
    read: Sequence[sympy.Eq] = ()
    conditions: Sequence[sympy.Basic] = ()


def fake_call(node: Node, mode: FakeTensorMode, *, general: bool = False) -> FakeResult:
    """Run a node on fake values. No recorded value changes, and no guard is added.

    Args:
        node: A `call_function` node whose inputs have values.
        mode: The mode of those values.
        general: Whether to prefer result sizes that hold for all inputs. See `assuming`.
    """
    with assuming(mode, general=general) as assumed, torch.no_grad():
        value = call_node(node, _value)
        bindings = compute_unbacked_bindings(mode.shape_env, value) or {}
    required, read = (list(filter(_fixes_a_size, f)) for f in (assumed.conditions, assumed.reads))
    return FakeResult(value, bindings, required, read, assumed.conditions)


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
    # Pass a new fake tensor: `t_` changes its argument, and `nonzero` caches its symbol on it.
    return value.detach() if isinstance(value, torch.Tensor) else value


def _fixes_a_size(fact: sympy.Basic) -> bool:
    """Whether the fact is a linear equation in one size of the inputs, such as `2*n == 8`.

    Any other fact, such as `n*m == 8`, can hold while all the sizes stay dynamic.
    """
    if not isinstance(fact, sympy.Eq) or len(fact.free_symbols) != 1 or free_unbacked_symbols(fact):
        return False
    difference = fact.lhs - fact.rhs
    return bool(difference.is_polynomial() and sympy.degree(difference) == 1)
