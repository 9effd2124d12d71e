"""Templates: the ATen ops that some calls of a pattern run for arguments of given types."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Node

from exportkit._graph.calls import NUMBERS, aten_ops, is_number, tensor_of
from exportkit._graph.walk import arguments_of, flatten
from exportkit._torch.operators import schema_of
from exportkit._torch.shapes.assumptions import Assumptions, assuming
from exportkit._torch.shapes.fake import FakeTensorMode
from exportkit._torch.shapes.symbols import expression
from exportkit._torch.spellings import OPEN_END
from exportkit._torch.tracing.recording import recording

aten = torch.ops.aten

_MAY_BE_IDLE = aten_ops("alias", "slice.Tensor", "to.dtype", "to.device", "to.dtype_layout")
_GLOBAL_SETTINGS = {"cudnn_enable", "cudnn_enabled"}  # Export turns cuDNN off while it traces.


@dataclass(frozen=True)
class Setting:
    """The conditions under which a pattern or a replacement is traced for one graph.

    Attributes:
        mode: A fake mode with the program's symbols. It is a copy, so nothing reaches the program.
        ops: The ops that the program calls.
        autocasts: The autocast blocks that the graph runs in, outermost first.
    """

    mode: FakeTensorMode
    ops: Collection[Any]
    autocasts: tuple[AbstractContextManager[Any], ...]

    @contextmanager
    def autocast(self) -> Iterator[None]:
        with ExitStack() as stack:
            for block in self.autocasts:
                stack.enter_context(block)
            yield


@dataclass(frozen=True)
class Slot:
    """In a template, the tensor that is the operand with this index."""

    index: int


@dataclass(frozen=True, eq=False)
class TemplateCall:
    """In a template, a call of an op.

    Attributes:
        arguments: All of them, defaults included. A tensor is a `Slot` or another call.
        dtype: That of its result, if that is one tensor.
        position: How many calls came before it.
    """

    op: Any
    arguments: list[Any]
    dtype: torch.dtype | None
    position: int


Template = Sequence[Any]
"""A slot or a call for each result."""


def templates(
    function: Callable[..., list[Any]], make_arguments: Callable[[], list[Any]], setting: Setting
) -> list[Template]:
    """The sequences of ops by which a graph may compute the function, or none if that raises.

    In the first, an op stays whole if the program calls it anywhere. The second is all decomposed,
    because an earlier replacement may have put a whole op into a decomposed program.
    """
    kept = []

    def keeps(op: Any) -> bool:
        kept.append(op in setting.ops)
        return kept[-1]

    found = [_record(function, make_arguments(), setting, keeps)]
    if any(kept):
        found.append(_record(function, make_arguments(), setting, lambda op: False))
    return [template for template in found if template is not None]


def reads_a_dynamic_size(assumed: Assumptions) -> bool:
    """Whether a function turned a dynamic size into the number that it was in the example."""
    return any(equation.free_symbols for equation in assumed.reads)


def _record(
    function: Callable[..., list[Any]],
    arguments: list[Any],
    setting: Setting,
    keeps: Callable[[Any], bool],
) -> Template | None:
    # Each entry holds its tensor, so that no other tensor gets the same id.
    known: dict[int, tuple[Any, Any]] = {id(x): (Slot(i), x) for i, x in enumerate(arguments)}
    calls: list[TemplateCall] = []

    def spelled(value: Any) -> Any:
        if isinstance(value, tuple | list):
            return list(map(spelled, value))
        return known.get(id(value), (value,))[0] if isinstance(value, torch.Tensor) else value

    def add(op: Any, operands: list[Any], result: Any) -> None:
        call = TemplateCall(op, operands, getattr(result, "dtype", None), len(calls))
        calls.append(call)
        known[id(result)] = call, result
        for index, item in enumerate(result if isinstance(result, tuple | list) else ()):
            add(operator.getitem, [call, index], item)

    def run(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        with setting.autocast():
            result = op(*args, **kwargs)
        schema = schema_of(op)
        assert schema is not None
        named = _canonical(op, schema.bind(args, kwargs))
        if op in _MAY_BE_IDLE and _does_nothing(op, named, args[0], result):
            known[id(result)] = spelled(args[0]), result
        else:
            add(op, spelled(list(named.values())), result)
        return result

    try:
        with assuming(setting.mode, general=False) as assumed, recording(run, keeps):
            results = function(*arguments)
    except Exception:
        return None
    return None if reads_a_dynamic_size(assumed) else spelled(results)


@dataclass
class Overlay:
    """Compares a template with a graph, and records which node stands for each of its parts.

    Attributes:
        number_of: Gives the value of a node that is a number, as the template would have it.
        slots: The node for each operand.
        calls: The node for each call.
    """

    number_of: Callable[[Node], Any]
    slots: dict[int, Node] = field(default_factory=dict)
    calls: dict[TemplateCall, Node] = field(default_factory=dict)

    def fits(self, wanted: Any, found: Any) -> bool:
        """Whether an argument in the graph is what the template has. If so, remember its nodes."""
        while isinstance(found, Node) and is_idle(found):
            found = found.all_input_nodes[0]
        if isinstance(wanted, Slot):
            is_tensor = isinstance(found, Node) and torch.is_tensor(found.meta.get("val"))
            return is_tensor and self.slots.setdefault(wanted.index, found) is found
        if isinstance(wanted, TemplateCall):
            return isinstance(found, Node) and self._call_fits(wanted, found)
        if isinstance(wanted, list):
            is_alike = isinstance(found, tuple | list) and len(found) == len(wanted)
            return is_alike and all(map(self.fits, wanted, found))
        if isinstance(found, Node):
            return is_number(found) and _is_same(wanted, self.number_of(found))
        return _is_same(wanted, found)

    def _call_fits(self, call: TemplateCall, node: Node) -> bool:
        if call in self.calls or node.target is not call.op:
            return self.calls.get(call) is node
        self.calls[call] = node
        is_typed_alike = getattr(node.meta.get("val"), "dtype", None) == call.dtype
        arguments = list(_canonical(node.target, arguments_of(node)).values()) or node.args
        return (
            is_typed_alike
            and self.fits(call.arguments, arguments)
            and (_computes_in_floats(node) or _floats(call.arguments) == _floats(arguments))
        )


def _computes_in_floats(node: Node) -> bool:
    """Whether an op treats 2 as 2.0. Integers are rounded when they are compared with a float."""
    values = flatten([each.meta.get("val") for each in (node, *node.all_input_nodes)])
    return any(isinstance(value, torch.Tensor) and value.is_floating_point() for value in values)


def _floats(arguments: Any) -> list[bool]:
    """For each argument of a template's call or of a node, whether it is a float."""
    values = (x.meta.get("val") if isinstance(x, Node) else x for x in flatten(arguments))
    return [isinstance(value, float | torch.SymFloat) for value in values]


def is_idle(node: Node) -> bool:
    """Whether the node gives its input as it is, as `x[:]` or a cast to the same dtype does.

    Matches see through such a node. torch records it only at times, and may then make the other
    users of its input use the node instead.
    """
    if node.target not in _MAY_BE_IDLE:
        return False
    source, result = tensor_of(node.all_input_nodes[0]), tensor_of(node)
    if source is None or result is None:
        return False
    return _does_nothing(node.target, _canonical(node.target, arguments_of(node)), source, result)


def _does_nothing(op: Any, arguments: Mapping[str, Any], source: Any, result: Any) -> bool:
    if op is aten.slice.Tensor:
        whole = {"start": 0, "end": OPEN_END, "step": 1}
        return all(_is_same(arguments[name], value) for name, value in whole.items())
    may_copy = arguments.get("copy") or arguments.get("memory_format") is not None
    kinds = {(each.dtype, each.device, each.layout) for each in (source, result)}
    return not may_copy and len(kinds) == 1


def _canonical(op: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    """The arguments, without the differences that come from the way in which they were traced."""
    if op is aten.slice.Tensor:
        ends = {"start": 0, "end": OPEN_END}
        return arguments | {name: end for name, end in ends.items() if arguments[name] is None}
    return {name: value for name, value in arguments.items() if name not in _GLOBAL_SETTINGS}


def _is_same(first: Any, second: Any) -> bool:
    """Whether two constants have the same value. `2` is the same as `2.0` here."""
    if not (isinstance(first, NUMBERS) and isinstance(second, NUMBERS)):
        return type(first) is type(second) and bool(first == second)
    first, second = expression(first), expression(second)
    if isinstance(first, float) and isinstance(second, float):
        return repr(first) == repr(second)  # NaN equals itself, and -0.0 is not 0.0.
    if first == second == 0:
        return math.copysign(1, first) == math.copysign(1, second)
    return bool(first == second)
