"""From the dims that a user gives to a number for each size in a graph."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from exportkit._contract.check.explain_sizes import read_dims
from exportkit._contract.plan import Plan
from exportkit._contract.read.symbols import symbol_values
from exportkit._contract.sample.calls import pins_of
from exportkit._errors import UnsupportedValueError
from exportkit._graph.types.recorded import symbolic_values
from exportkit._graph.walk import all_nodes
from exportkit._torch.shapes.symbols import SYMBOLIC, example_of, expression, typical_size


class UnknownSize(Exception):
    """A size depends on the elements of a tensor. The arguments are the names of its symbols."""


class ConcreteSizes:
    """The sizes of one call of a graph.

    Args:
        inputs: The placeholders of the user inputs, in the order of `plan.inputs`.
        sizes: What the user gave. Other dims stay as near to the example as conditions allow.

    Attributes:
        dims: The value of each dim, and of each size from data that was given.

    Raises:
        InputError: The program does not accept these sizes.
    """

    def __init__(
        self,
        module: GraphModule,
        inputs: Sequence[Node],
        plan: Plan,
        sizes: Mapping[str, int] | None,
    ) -> None:
        pins = dict(pins_of(sizes))
        values = [value for node in all_nodes(module) for value in symbolic_values(node)]
        unbacked = {symbol.name for symbol in free_unbacked_symbols(values)}
        from_data = {name: pins.pop(name) for name in sorted(unbacked & pins.keys())}
        if negative := [name for name, size in from_data.items() if size < 0]:
            raise UnsupportedValueError(f"sizes['{negative[0]}'] must be 0 or more")
        dims = _valid_dims(plan, pins, _example_dims(plan, inputs))
        self.dims = dims | from_data
        self._symbols = symbol_values(plan, inputs, dims) | from_data
        self._known: dict[sympy.Basic, Any] = {}

    def number(self, value: Any) -> Any:
        """The number for a symbolic one. Anything else is returned as it is."""
        if not isinstance(value, SYMBOLIC):
            return value
        formula = expression(value)
        if formula not in self._known:
            given = (each for each in formula.free_symbols if each.name in self._symbols)
            numbers = {each: sympy.Integer(self._symbols[each.name]) for each in given}
            self._known[formula] = sympy.sympify(formula.xreplace(numbers))
        if unknown := self._known[formula].free_symbols:
            raise UnknownSize(*map(str, unknown))
        kind = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}[type(value)]
        return kind(self._known[formula])

    def numbers(self, values: Iterable[Any]) -> list[int]:
        return [self.number(value) for value in values]

    def strides(self, tensor: torch.Tensor, shape: Sequence[int]) -> Sequence[int]:
        """The strides of a recorded tensor of this shape, or dense ones if they are unknown."""
        try:
            return self.numbers(tensor.stride())
        except UnknownSize:  # An example that was a slice has strides with symbols of their own.
            return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def _example_dims(plan: Plan, inputs: Sequence[Node]) -> dict[str, int]:
    """The dims in the example, as far as the graph records them."""
    examples = {}
    for path, node in zip(plan.inputs, inputs, strict=True):
        value = node.meta.get("val")
        if isinstance(value, torch.Tensor):
            examples[path] = torch.empty(list(map(typical_size, value.shape)), device="meta")
        else:
            examples[path] = example_of(value)
    return read_dims(plan, examples)


def _valid_dims(plan: Plan, pins: dict[str, int], examples: Mapping[str, int]) -> dict[str, int]:
    smallest = plan.search.pick(pins, lambda: 0, start=1)
    others = {name: examples.get(name, size) for name, size in smallest.items() if name not in pins}
    nearest = plan.search.nearest(pins | others)
    return dict(nearest if nearest and pins.items() <= nearest.items() else smallest)
