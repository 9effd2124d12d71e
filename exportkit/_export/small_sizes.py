"""Making a program right at the sizes 0 and 1, or making it refuse them.

torch traces as if each dynamic size were at least 2, and then lets 0 and 1 through. That is right
unless the trace relied on it. It did so if the model's Python compares sizes and would get another
answer, or if an op cuts a dynamic axis to a fixed length or drops it. In those cases the program is
run beside the model at the small size, and it refuses a size at which the two differ.
"""

from __future__ import annotations

import warnings
from collections.abc import Collection, Iterator
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.fx import Node

from exportkit._errors import UnsupportedError
from exportkit._export.declared import DynamicSize
from exportkit._export.examples import resized
from exportkit._export.prepare import ExportRequest
from exportkit._export.trial import SideBySide
from exportkit._graph.walk import all_nodes, arguments_of
from exportkit._program.dims import dim_names
from exportkit._program.state.lookup import user_inputs
from exportkit._symbolic.intervals import ASSUMED_MIN
from exportkit._text import listed
from exportkit._torch.programs import guards_of, set_guards_
from exportkit._torch.shapes.recorded_guards import (
    add_guard_,
    implied_range,
    meets_guards,
    value_at,
)
from exportkit._torch.shapes.symbols import expression, shape_env_of
from exportkit._torch.spellings import OPEN_END
from exportkit._torch.tracing.control_flow import quietly
from exportkit._torch.tracing.options import SizeTest
from exportkit._torch.trees.pytree import pytree

Sizes = dict[sympy.Symbol, int]

_aten = torch.ops.aten


class SmallSizes:
    """The sizes below 2 that were asked of a program that torch has just traced.

    Attributes:
        _least: The declared minimum of each symbol whose minimum is 0 or 1.
        _example: The values below 2 that symbols have in the user's example.
    """

    def __init__(self, program: ExportedProgram, request: ExportRequest) -> None:
        self._program, self._request = program, request
        inputs = user_inputs(program.graph, program.graph_signature)
        self._inputs = [node.meta.get("val") for node in inputs]
        self._leaves, self._structure = pytree.tree_flatten((request.args, request.kwargs))
        self._least: Sizes = {}
        self._example: Sizes = {}
        self._labels: dict[sympy.Symbol, str] = {}
        self._env: Any = None
        # The weights of a module that is an input shift the places of the other inputs.
        if not any(isinstance(leaf, torch.nn.Module) for leaf in self._leaves):
            for size in request.declared.sizes:
                self._add(size)

    def _add(self, size: DynamicSize) -> None:
        traced, declared = size.of(self._inputs), self._request.declared
        least, value = declared.least(size), size.size
        if least is None or not isinstance(traced, torch.SymInt):
            return
        self._env, expr = shape_env_of(traced), expression(traced)
        if not expr.is_Symbol:
            if size.line is None or len(expr.free_symbols) != 1:
                return
            name, slope, offset = size.line
            (symbol,) = expr.free_symbols
            if expr != slope * symbol + offset:
                return
            expr, least, value = symbol, declared.limits[name][0], declared.values[name]
        if least < ASSUMED_MIN:
            self._least[expr] = max(least, self._least.get(expr, 0))
            self._labels.setdefault(expr, size.expr if isinstance(size.expr, str) else str(size))
            if value < ASSUMED_MIN:
                self._example[expr] = value

    def names(self) -> dict[str, str]:
        """The name of each symbol that a string names. torch knows none for `Dim.DYNAMIC`."""
        sizes = self._request.declared.sizes if self._env else ()
        named = [(expression(x.of(self._inputs)), x.expr) for x in sizes if isinstance(x.expr, str)]
        found = {str(expr): name for expr, name in named[::-1] if isinstance(expr, sympy.Symbol)}
        return {**found, **dim_names(self._program)}

    def are_refused(self) -> bool:
        """Whether a guard refuses the example, or a dim at its declared minimum of 1."""
        wanted = [{symbol: 1} for symbol, least in self._least.items() if least == 1]
        return not all(meets_guards(self._env, each) for each in (*wanted, self._example) if each)

    def example_is_refused(self) -> bool:
        return bool(self._example) and not meets_guards(self._env, self._example)

    def widen_ranges_(self) -> None:
        """Take the minimum of 2 that torch assumed out of the ranges of sizes and of their sums."""
        ranges = self._program.range_constraints
        for symbol in self._least.keys() & ranges.keys():
            if ranges[symbol].lower == ASSUMED_MIN:
                ranges[symbol] = type(ranges[symbol])(self._least[symbol], ranges[symbol].upper)
        for expr in [expr for expr in ranges if not expr.is_Symbol]:
            if expr.free_symbols <= ranges.keys() and self._is_tied(expr):
                implied = implied_range(expr, ranges)
                if ranges[expr].upper >= implied.upper:
                    del ranges[expr]

    def _is_tied(self, expr: sympy.Basic) -> bool:
        """Whether only strings give this size, so that its range is torch's and not the user's."""
        own = [x for x in self._request.declared.sizes if expression(x.of(self._inputs)) == expr]
        return (
            bool(own)
            and all(x.expr is not None or x.spec.min is None for x in own)
            and (len(expr.free_symbols) > 1 and not expr.free_symbols.isdisjoint(self._least))
        )

    def try_out_(self, tests: Collection[SizeTest] | None) -> None:
        """Refuse each small size at which the program differs from the model.

        Args:
            tests: The comparisons that the model made, or None if they are not known.

        Raises:
            UnsupportedError: The example has such a size.
        """
        if not self._least:
            return
        cut = {symbol for node in all_nodes(self._program.graph_module) for symbol in _cut(node)}
        trial = None
        for sizes in self._corners():
            places = sorted({test.place for test in tests or () if self._flips(test, sizes)})
            is_doubted = tests is None or places or not cut.isdisjoint(sizes)
            if not is_doubted or not meets_guards(self._env, sizes):
                continue
            trial = trial or SideBySide(self._request.model, self._program)
            # A model that differs at the traced sizes too is random, and nothing can be learned.
            if (problem := self._problem(trial, sizes)) and not self._problem(trial, {}):
                self._refuse_(sizes, problem, list(filter(None, places)))

    def _corners(self) -> Iterator[Sizes]:
        """The sizes to try: the example's, each dim at 1 and at 0 by itself, and all at 1."""
        corners = [self._example]
        for value in (1, 0):
            corners += [{symbol: value} for symbol, least in self._least.items() if least <= value]
        corners += [dict.fromkeys(self._least, 1)]
        distinct = {frozenset(each.items()): each for each in corners if each}
        yield from distinct.values()

    def _flips(self, test: SizeTest, sizes: Sizes) -> bool:
        """Whether a comparison has another answer at these sizes than it had in the trace."""
        sides = [
            [value_at(self._env, x, at) for x in (test.left, test.right)] for at in ({}, sizes)
        ]
        if any(side is None for pair in sides for side in pair):
            return False
        return bool(test.compare(*sides[0])) != bool(test.compare(*sides[1]))

    def _problem(self, trial: SideBySide, sizes: Sizes) -> str | None:
        wanted = {}
        for leaf, traced in enumerate(self._inputs):
            axes = enumerate(traced.shape) if isinstance(traced, torch.Tensor) else [(None, traced)]
            for axis, size in axes:
                if isinstance(size, torch.SymInt):
                    wanted[leaf, axis] = value_at(self._env, expression(size), sizes)
        call = self._request.args, self._request.kwargs
        if any(size is None or size < 0 for size in wanted.values()) or not trial.is_possible(call):
            return None
        leaves = resized(self._leaves, {place: int(size) for place, size in wanted.items()})
        generator = torch.Generator().manual_seed(0)
        call = self._structure.unflatten(_varied(leaf, generator) for leaf in leaves)
        with quietly():  # torch logs each error in a `cond`, and here errors are expected.
            return trial.problem(call, call)

    def _refuse_(self, sizes: Sizes, problem: str, places: list[str]) -> None:
        where = listed(f"{self._labels[symbol]} is {size}" for symbol, size in sizes.items())
        cause = f"The model compares sizes at {listed(places[:3])}. " if places else ""
        report = (
            f"Where {where}, the program differs from the model: {problem}. {cause}A program "
            "follows the path that the model takes for sizes of 2 and more."
        )
        symbol = next((s for s, size in sizes.items() if self._example.get(s, 2) > size), None)
        if symbol is None:
            raise UnsupportedError(
                f"{report} Make that size static, or give a larger example and a minimum of 2."
            )
        least, ranges = sizes[symbol] + 1, self._program.range_constraints
        if symbol in ranges:
            ranges[symbol] = type(ranges[symbol])(least, ranges[symbol].upper)
        set_guards_(
            self._program, [*guards_of(self._program), add_guard_(self._env, symbol, least)]
        )
        if least > 1:
            warnings.warn(f"{report} So it needs {self._labels[symbol]} >= {least}.", stacklevel=4)


def _varied(leaf: Any, generator: torch.Generator) -> Any:
    """Floats near those of the example. Two paths may well agree on a tensor of ones."""
    is_dense = isinstance(leaf, torch.Tensor) and leaf.layout is torch.strided
    if not is_dense or leaf.is_nested or not leaf.is_floating_point() or leaf.element_size() < 2:
        return leaf
    noise = torch.rand(leaf.shape, generator=generator, device="cpu").to(leaf.device, leaf.dtype)
    return leaf.detach() * (1 - noise / 2) + noise / 8


def _cut(node: Node) -> set[sympy.Symbol]:
    """The symbols of the axes that a node cuts to a fixed length, or drops if they have size 1."""
    packet = getattr(node.target, "overloadpacket", None)
    if packet not in (_aten.slice, _aten.squeeze, _aten.squeeze_, _aten.diagonal):
        return set()
    arguments = arguments_of(node)
    shape = getattr(arguments["self"].meta.get("val"), "shape", ())
    axes = arguments.get("dim", [0] if packet is _aten.slice else range(len(shape)))
    if packet is _aten.slice:
        ends = (arguments.get("start"), arguments.get("end"))
        if not any(isinstance(end, int) and end not in (0, OPEN_END) for end in ends):
            return set()
    sizes = (shape[axis] for axis in ([axes] if isinstance(axes, int) else axes) if shape)
    return {s for size in sizes for s in getattr(expression(size), "free_symbols", ())}
