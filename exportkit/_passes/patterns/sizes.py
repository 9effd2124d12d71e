"""Checking that a replacement, which is traced at the example's sizes, works at the others too.

A *trial* is a run on fake values with one dynamic size changed: to 0, 1, 2, one more than in the
example, or its largest value. Trials are a test and no proof.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.fx import Node, map_arg
from torch.fx.experimental.symbolic_shapes import ShapeEnv, free_symbols

from exportkit._graph.types.fake import detect_shape_env
from exportkit._graph.types.recorded import symbolic_values
from exportkit._passes.patterns.search import PatternMatch
from exportkit._passes.patterns.templates import Setting
from exportkit._symbolic.intervals import ASSUMED_MIN
from exportkit._text import error_summary, type_of
from exportkit._torch.shapes.assumptions import NEEDS_REAL_VALUES, always_holds, assuming
from exportkit._torch.shapes.recorded_guards import meets_guards, value_at
from exportkit._torch.shapes.symbols import SYMBOLIC, expression
from exportkit._torch.tracing.options import SizeTest

Sizes = Mapping[sympy.Symbol, int]

# On sympy's expressions, `==` asks only whether the two are written alike.
_RELATIONS: dict[Any, Any] = {operator.eq: sympy.Eq, operator.ne: sympy.Ne}
_USUAL, _LARGE = 64, 1_000_003  # Stand-ins for a size read from data, and for one without limit.


class SizeChecks:
    """Holds a replacement to the pattern at the sizes that a program accepts."""

    def __init__(self, program: ExportedProgram, pattern: Callable[..., list[Any]]) -> None:
        self._env = detect_shape_env(program) or ShapeEnv()
        self._ranges = program.range_constraints
        self._pattern = pattern

    def is_settled(self, test: SizeTest, setting: Setting) -> bool:
        """Whether a comparison of sizes has the same outcome in every call."""
        corners: list[Sizes] = [{}]
        # torch takes a dynamic size to be at least 2, though a call may give less. Its own
        # functions, such as `instance_norm`, test for that only to raise an error.
        if not Path(test.place).is_relative_to(torch.__path__[0]):
            symbols = test.left.free_symbols | test.right.free_symbols
            small = [(s, n) for s in symbols for n in (0, 1) if self._is_in_range(s, n)]
            corners += [{symbol: n for symbol, n in small if n}, *({s: n} for s, n in small)]
        compare = _RELATIONS.get(test.compare, test.compare)
        try:
            # The sizes go in first, because sympy would answer `n == 0` with False at once.
            facts = [compare(test.left.subs(each), test.right.subs(each)) for each in corners]
        except (ArithmeticError, TypeError):  # The test divides by a size that may be 0.
            return False
        return any(
            all(fact is not sympy.false and always_holds(setting.mode, fact) for fact in outcome)
            for outcome in (facts, map(sympy.Not, facts))
        )

    def problem(
        self, replacement: Callable[..., Any], match: PatternMatch, setting: Setting
    ) -> str | None:
        """What the traced replacement does wrong in a trial that the pattern passes, or None."""
        for sizes in self._trials(match.inputs):
            wanted = self._outcome(self._pattern, match.arguments, sizes, setting)
            if isinstance(wanted, Exception):
                continue
            found = self._outcome(replacement, match.inputs, sizes, setting)
            if found != wanted and not isinstance(found, NEEDS_REAL_VALUES):
                given = self._outcome(lambda *inputs: inputs, match.inputs, sizes, setting)
                if isinstance(found, Exception):
                    return f"fails on ({given}), and the pattern does not: {error_summary(found)}"
                return f"returns {found} for ({given}), but the pattern returns {wanted}"
        return None

    def _trials(self, inputs: Sequence[Node]) -> Iterator[Sizes]:
        symbols = free_symbols([value for node in inputs for value in symbolic_values(node)])
        usual = {symbol: self._usual(symbol) for symbol in sorted(symbols, key=str)}
        for symbol, size in usual.items():
            for other in sorted({0, 1, 2, size + 1, int(min(self._range(symbol)[1], _LARGE))}):
                sizes = {**usual, symbol: other}
                if other != size and self._is_in_range(symbol, other) and self._accepts(sizes):
                    yield sizes

    def _outcome(
        self, function: Callable[..., Any], arguments: Sequence[Any], sizes: Sizes, setting: Setting
    ) -> str | Exception:
        """The types of a function's results at these sizes, as text, or the error it raises."""
        try:
            with assuming(setting.mode, general=False), setting.autocast():
                values = map_arg(tuple(arguments), lambda node: self._at(node.meta["val"], sizes))
                results = function(*values)
        except Exception as error:
            return error
        return ", ".join(type_of(x) if torch.is_tensor(x) else repr(x) for x in results)

    def _at(self, value: Any, sizes: Sizes) -> Any:
        """A recorded tensor or number as it is at these sizes."""
        if isinstance(value, torch.Tensor):
            shape, steps = (
                [self._at(n, sizes) for n in ns] for ns in (value.shape, value.stride())
            )
            return torch.empty_strided(shape, steps, dtype=value.dtype, device=value.device)
        if not isinstance(value, SYMBOLIC):
            return value
        kind = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}[type(value)]
        return kind(value_at(self._env, expression(value), sizes))

    def _usual(self, symbol: sympy.Symbol) -> int:
        example, (low, high) = value_at(self._env, symbol, {}), self._range(symbol)
        return int(max(low, min(_USUAL, high)) if example is None else example)

    def _accepts(self, sizes: Sizes) -> bool:
        values = {size: value_at(self._env, size, sizes) for size in self._ranges}
        return meets_guards(self._env, sizes) and all(
            value is None or self._is_in_range(size, value) for size, value in values.items()
        )

    def _is_in_range(self, size: sympy.Expr, value: int) -> bool:
        low, high = self._range(size)
        return bool(low <= value <= high)

    def _range(self, size: sympy.Expr) -> tuple[Any, Any]:
        """The bounds of a size. A minimum of 2 may be torch's own, and calls may then give 1."""
        bounds = self._ranges.get(size) or self._env.bound_sympy(size)
        return 1 if bounds.lower == ASSUMED_MIN else bounds.lower, bounds.upper
