"""What torch records about an operator: its kind, its schema and its registered effects."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from exportkit._torch import private_names
from exportkit._torch.spellings import GUARD_MODULE

with private_names():
    from torch._higher_order_ops.effects import _get_effect
    from torch._ops import HigherOrderOperator, OpOverload

ASSERT_SCALAR = torch.ops.aten._assert_scalar.default
TO_COPY = torch.ops.aten._to_copy.default


@dataclass(frozen=True)
class Schema:
    """An operator's declaration. Arguments are given by name.

    Attributes:
        namespace: Such as `"aten"`.
        name: The name without namespace or overload, such as `"add_"`.
        defaults: Every argument in order, with its default or None.
        written: The arguments that it declares it writes.
        has_out: Whether it writes a keyword-only argument, such as `out`.
        returned: The arguments that it declares its results may alias.
        returns_nothing: Whether it has no result.
        takes_object: Whether an argument is a custom object.
        seeded: Whether it is tagged as drawing random numbers.
        composite: Whether it is implemented by calling other ops. torch does not check that such
            an op keeps to the aliasing that it declares.
    """

    namespace: str
    name: str
    defaults: dict[str, Any]
    written: tuple[str, ...]
    has_out: bool
    returned: tuple[str, ...]
    returns_nothing: bool
    takes_object: bool
    seeded: bool
    composite: bool

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """Every argument of a call by name, in the declared order, with defaults filled in."""
        return {**self.defaults, **dict(zip(self.defaults, args, strict=False)), **kwargs}


def higher_order_name(target: object) -> str | None:
    """The name of a higher-order operator, or None for anything else."""
    return str(target.name()) if isinstance(target, HigherOrderOperator) else None


def schema_of(target: object) -> Schema | None:
    """The schema of an operator overload, or None for anything else."""
    return _read_schema(target) if isinstance(target, OpOverload) else None


def has_registered_effect(target: object) -> bool:
    """Whether torch threads an effect token through calls of this operator overload."""
    return isinstance(target, OpOverload) and _get_effect(target) is not None


def switches_mode(target: object) -> bool:
    """Whether this function enters or leaves a grad, autocast or functorch mode."""
    return getattr(target, "__module__", None) == "torch._functorch.predispatch" or target in (
        torch._C._set_grad_enabled,
        torch.set_grad_enabled,
        torch.amp.autocast_mode._enter_autocast,
        torch.amp.autocast_mode._exit_autocast,
    )


def flop_formula(target: object) -> Callable[..., int] | None:
    """The formula that torch or a user registered for an op. It also takes `out_val=result`."""
    with private_names():
        from torch.utils.flop_counter import flop_registry

    return flop_registry.get(target.overloadpacket) if isinstance(target, OpOverload) else None


def is_guard_call(node: torch.fx.Node) -> bool:
    """Whether this is the node with which `program.module()` checks its inputs."""
    return node.op == "call_module" and node.target == GUARD_MODULE


@cache
def _read_schema(operator: OpOverload) -> Schema:
    schema = operator._schema
    aliased = {a.name: a.alias_info for a in schema.arguments if a.alias_info is not None}
    # The alias set of a list's elements is not exposed, so an empty set may be any of them.
    results = [r.alias_info.before_set for r in schema.returns if r.alias_info is not None]
    return Schema(
        namespace=operator.namespace,
        name=schema.name.partition("::")[2],
        defaults={argument.name: argument.default_value for argument in schema.arguments},
        written=tuple(name for name, alias in aliased.items() if alias.is_write),
        has_out=any(argument.is_out for argument in schema.arguments),
        returned=tuple(
            name
            for name, alias in aliased.items()
            if any(not result or result & alias.before_set for result in results)
        ),
        returns_nothing=not schema.returns,
        takes_object=any(a.type.kind() in ("ClassType", "PyObjectType") for a in schema.arguments),
        seeded=torch.Tag.nondeterministic_seeded in operator.tags,
        composite=torch._C._dispatch_has_kernel(operator.name())
        and operator.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd),
    )
