"""The graphs that a node calls, such as the branches of a `cond`, and what it passes to them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch.fx import GraphModule, Node

from exportkit._graph.walk import attribute_of, flatten, placeholders, unwrap_call
from exportkit._torch.higher_order import CONVENTIONS
from exportkit._torch.operators import higher_order_name


@dataclass(frozen=True)
class Body:
    """A graph that a node calls.

    Attributes:
        module: The graph's module. Several nodes may call the same one.
        operands: The caller's node or literal that feeds each placeholder, in the placeholders'
            order, or None when the op's convention is unknown.
        loop: Whether it runs many times. A placeholder then holds a slice of its operand or a
            value carried from the last round, and the node's results are not the body's own.
            Otherwise each placeholder is its operand, and the node returns what the body does.
        carried: How many leading operands a loop carries. It may return them untouched.
        sliced: The positions of the operands of which a loop passes one slice in each round.
    """

    module: GraphModule
    operands: tuple[Any, ...] | None
    loop: bool = False
    carried: int = 0
    sliced: range = range(0)

    @property
    def feeds(self) -> dict[Node, Any]:
        """Each placeholder's operand. Empty when the operands are unknown."""
        return dict(zip(placeholders(self.module.graph), self.operands or (), strict=False))


def bodies_of(node: Node) -> tuple[Body, ...]:
    """The graphs that a higher-order or `call_module` node calls, in argument order."""
    if node.op == "call_module":
        module = _graph_module_at(node)
        return () if module is None else (_body(module, None if node.kwargs else node.args),)
    if higher_order_name(node.target) is None:
        return ()
    function, args = unwrap_call(node)
    name = higher_order_name(function) or ""
    convention = CONVENTIONS.get(name)
    operands = _operands(name, args)
    loop = convention is not None and convention.loop
    carried = len(flatten(args[convention.operands][0])) if convention and convention.carries else 0
    attributes = [
        argument
        for argument in flatten((args, node.kwargs))
        if isinstance(argument, Node) and argument.op == "get_attr"
    ]
    return tuple(
        _body(module, operands, loop, carried, _sliced(name, args))
        for module in map(_graph_module_at, attributes)
        if module is not None
    )


def extra_operands(call: Node) -> list[Any] | None:
    """The last operands of a call, which it hands to each body unchanged, or None if it has none.

    Operands can be added to these and taken from them. They feed the last placeholders of a body.
    """
    if call.op == "call_module":
        return list(call.args)
    convention = CONVENTIONS.get(higher_order_name(call.target) or "")
    if convention is None or not convention.extensible:
        return None
    found: Any = call.args[convention.operands]
    return list(found if convention.operands.stop is None else found[-1])


def set_extra_operands_(call: Node, operands: Sequence[Any]) -> None:
    """Replace what `extra_operands` gave. The caller gives the bodies placeholders to match."""
    name = higher_order_name(call.target)
    place = slice(0, None) if name is None else CONVENTIONS[name].operands
    if place.stop is None:
        call.args = (*call.args[: place.start], *operands)
    else:
        sequence = list if isinstance(call.args[place.stop - 1], list) else tuple
        call.update_arg(place.stop - 1, sequence(operands))


def receivers(call: Node, operand: Node) -> list[Node] | None:
    """The placeholders that get an extra operand of a call, or None if it is passed in another way.

    Unlike `bodies_of`, this does no Python work for each of the call's other operands.
    """
    extra = extra_operands(call) if call.op == "call_function" else None
    if extra is None or extra.count(operand) != 1:
        return None
    place = CONVENTIONS[str(higher_order_name(call.target))].operands
    others = flatten(call.args[: place.start if place.stop is None else place.stop - 1])
    named = (each for each in others if isinstance(each, Node) and each.op == "get_attr")
    inputs = [placeholders(body.graph) for body in map(_graph_module_at, named) if body is not None]
    if operand in others or min(map(len, inputs), default=0) < len(extra):
        return None
    return [each[extra.index(operand) - len(extra)] for each in inputs]


def _operands(name: str, args: Sequence[Any]) -> list[Any] | None:
    if name not in CONVENTIONS:
        return None
    if name == "associative_scan":  # Its body combines two slices of the same operands.
        return flatten((args[1], args[CONVENTIONS[name].operands]))
    return flatten(args[CONVENTIONS[name].operands])


def _sliced(name: str, args: Sequence[Any]) -> range:
    match name:
        case "map_impl":
            return range(len(args[1]))
        case "associative_scan":
            return range(2 * len(args[1]))
        case "scan":
            return range(len(args[1]), len(args[1]) + len(args[2]))
    return range(0)


def _body(
    module: GraphModule,
    operands: Sequence[Any] | None,
    loop: bool = False,
    carried: int = 0,
    sliced: range = range(0),
) -> Body:
    if operands is None or len(operands) != len(placeholders(module.graph)):
        return Body(module, None, loop)
    return Body(module, tuple(operands), loop, carried, sliced)


def _graph_module_at(node: Node) -> GraphModule | None:
    value = attribute_of(node) if node.graph.owning_module is not None else None
    return value if isinstance(value, GraphModule) else None
