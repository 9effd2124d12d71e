"""The graphs that a node calls, and what it passes to them.

A body is a graph that a node calls, such as a branch of a `cond` or the step of a `while_loop`. Its
operands are the arguments of that node which feed the body's placeholders.
"""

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
        operands: The caller's node or literal for each placeholder, in order. It is None if we do
            not know how the op passes its operands.
        loop: Whether the body runs many times. If so, a placeholder may hold a slice of its operand
            or a result of the previous round, and the node's results are not those of one round.
            If not, each placeholder holds its operand, and the node returns what the body returns.
        carried: How many leading operands a loop replaces with the results of each round. A loop
            that runs no round returns these operands themselves.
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
    modules = _graph_modules_among((args, node.kwargs))
    if (convention := CONVENTIONS.get(higher_order_name(function) or "")) is None:
        return tuple(Body(module, None) for module in modules)
    groups = args[convention.operands]
    carried = len(flatten(groups[0])) if convention.carries else 0
    operands, sliced = flatten(groups), range(0)
    if convention.sliced is not None:
        start = len(flatten(args[convention.operands.start : convention.sliced]))
        repeated = flatten(args[convention.sliced]) if convention.pairs else []
        operands = [*repeated, *operands]
        sliced = range(start, start + len(repeated) + len(args[convention.sliced]))
    return tuple(_body(module, operands, convention.loop, carried, sliced) for module in modules)


def extra_operands(call: Node) -> list[Any] | None:
    """The trailing operands that a call passes unchanged to the last placeholders of each body.

    A rewrite may add to these or remove some. The result is None if the op does not allow that.
    """
    if call.op == "call_module":
        return list(call.args)
    convention = CONVENTIONS.get(higher_order_name(call.target) or "")
    if convention is None or not convention.extensible:
        return None
    found: Any = call.args[convention.operands]
    return list(found if convention.operands.stop is None else found[-1])


def set_extra_operands_(call: Node, operands: Sequence[Any]) -> None:
    """Replace a call's `extra_operands`. The caller must give the bodies placeholders to match."""
    name = higher_order_name(call.target)
    place = slice(0, None) if name is None else CONVENTIONS[name].operands
    if place.stop is None:
        call.args = (*call.args[: place.start], *operands)
    else:
        sequence = list if isinstance(call.args[place.stop - 1], list) else tuple
        call.update_arg(place.stop - 1, sequence(operands))


def placeholders_fed_by(call: Node, operand: Node) -> list[Node] | None:
    """The placeholder in each body that gets `operand`, if it is passed once, as an extra operand.

    Otherwise the result is None. This is faster than `bodies_of` for a call with many operands.
    """
    extra = extra_operands(call) if call.op == "call_function" else None
    if extra is None or extra.count(operand) != 1:
        return None
    place = CONVENTIONS[str(higher_order_name(call.target))].operands
    others = flatten(call.args[: place.start if place.stop is None else place.stop - 1])
    inputs = [placeholders(body.graph) for body in _graph_modules_among(others)]
    if operand in others or min(map(len, inputs), default=0) < len(extra):
        return None
    return [each[extra.index(operand) - len(extra)] for each in inputs]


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


def _graph_modules_among(arguments: Any) -> list[GraphModule]:
    reads = (
        each for each in flatten(arguments) if isinstance(each, Node) and each.op == "get_attr"
    )
    return [module for module in map(_graph_module_at, reads) if module is not None]


def _graph_module_at(node: Node) -> GraphModule | None:
    value = attribute_of(node) if node.graph.owning_module is not None else None
    return value if isinstance(value, GraphModule) else None
