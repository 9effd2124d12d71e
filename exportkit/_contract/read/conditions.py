"""From the conditions that torch records, in four places, to the dims and conditions of a spec.

The four places are the shapes of the placeholders, `range_constraints`, the guard strings and the
`_assert_scalar` nodes. Live programs and archives both come through here, which is why their
contracts agree.
"""

from __future__ import annotations

import keyword
import math
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from exportkit._contract.read.guards import GuardReader, InnerShapes
from exportkit._contract.spec import (
    Dimension,
    Leaf,
    NamedArgument,
    NumberLeaf,
    Spec,
    TensorLeaf,
    leaves,
    map_leaves,
    sizes_of,
)
from exportkit._symbolic.expressions import (
    Condition,
    Expr,
    Op,
    apply,
    conjuncts,
    is_whole,
    substitute,
    symbols,
)
from exportkit._symbolic.intervals import ANY, ASSUMED_MIN, TRUE, Interval, bounds, finite
from exportkit._symbolic.parse import Parser

_SYMBOL = re.compile(r"\b[a-z]+\d+\b(?!\()")
_FORMULA = re.compile(r"(?:(?P<slope>[1-9]\d*)\*)?(?P<root>\w+)(?P<offset> [+-] \d+)?")
_NO_LIMIT = 2**63 - 2  # The largest size, which torch records for some that have no bound.


@dataclass(frozen=True)
class Recorded:
    """What torch records about sizes, in its own symbols and spellings."""

    ranges: list[tuple[str, Interval]]
    guards: list[str]
    assertions: list[str]
    names: Mapping[str, str]
    """Symbol -> `Dim` name, or the formula of a derived `Dim`."""
    examples: Mapping[Expr, int]
    """A size -> its value in the example."""
    inner_shapes: InnerShapes = field(default_factory=dict)


def make_spec(
    arguments: tuple[NamedArgument, ...], recorded: Recorded
) -> tuple[Spec, dict[str, Expr]]:
    """The spec of inputs whose sizes are in torch's symbols, and what each symbol is in it."""
    system = _System(arguments, recorded)
    system.restore_derived_dims()
    system.eliminate_equal_symbols()
    system.settle_ranges()
    return system.spec()


class _System:
    """The sizes, ranges and conditions of a program, while they are being simplified."""

    def __init__(self, arguments: tuple[NamedArgument, ...], recorded: Recorded) -> None:
        self._names = {s: name for s, name in recorded.names.items() if name.isidentifier()}
        self._formulas = {s: name for s, name in recorded.names.items() if s not in self._names}
        self._examples = dict(recorded.examples)
        self._set_arguments(arguments)
        self._meanings: dict[str, Expr] = {symbol: symbol for symbol in self._symbols}
        reader, parse = GuardReader(arguments, recorded.inner_shapes), Parser().parse
        tests = [reader.read(guard) for guard in recorded.guards]
        tests += [parse(text) for text in recorded.assertions if self._is_about_inputs(text)]
        self._conditions = [Condition(part) for test in tests for part in conjuncts(test)]
        self._ranges = [
            (parse(text), interval)
            for text, interval in recorded.ranges
            if self._is_about_inputs(text)
        ]
        self._limits: dict[str, Interval] = {}
        self._assumed: set[str] = set()
        self._in_formulas: set[str] = set()

    def _set_arguments(self, arguments: tuple[NamedArgument, ...]) -> None:
        self._arguments = arguments
        sites = [site for _, leaf in leaves(arguments) for site in sizes_of(leaf)]
        self._sizes = dict.fromkeys(size for _, size in sites)
        self._symbols = dict.fromkeys(name for size in self._sizes for name in symbols(size))
        axes = {size for axis, size in sites if axis is not None}
        self._in_tensors = {name for size in axes for name in symbols(size)}

    def _is_about_inputs(self, text: str) -> bool:
        """False for a condition on tensor values, which stays in the graph."""
        return all(name in self._symbols for name in _SYMBOL.findall(text))

    def _substitute(self, values: Mapping[str, Expr]) -> None:
        self._conditions = [
            replace(condition, expr=substitute(condition.expr, values))
            for condition in self._conditions
        ]
        self._ranges = [(substitute(size, values), limits) for size, limits in self._ranges]
        if not self._symbols.keys().isdisjoint(values):
            self._meanings = {s: substitute(expr, values) for s, expr in self._meanings.items()}
            self._set_arguments(_substitute_sizes(self._arguments, values, self._symbols))

    def restore_derived_dims(self) -> None:
        """Where torch has a symbol for `n - 1`, write `n - 1`, so that `n` keeps its bounds."""
        roots = {name: symbol for symbol, name in self._names.items() if symbol in self._symbols}
        values: dict[str, Expr] = {}
        root_ranges: list[tuple[Expr, Interval]] = []
        for symbol in self._symbols:
            if not (found := _FORMULA.fullmatch(self._formulas.get(symbol, ""))):
                continue
            slope, offset = int(found["slope"] or 1), int((found["offset"] or "0").replace(" ", ""))
            root = roots.setdefault(found["root"], symbol)
            values[symbol] = apply("+", apply("*", slope, root), offset)
            self._names[root] = found["root"]
            if root == symbol and symbol in self._examples:
                self._examples[root] = (self._examples[symbol] - offset) // slope
            for low, high in (limits for size, limits in self._ranges if size == symbol):
                least = low if low == -math.inf else -((offset - low) // slope)
                most = high if high == math.inf else (high - offset) // slope
                root_ranges.append((root, (least, most)))
        if values:
            self._substitute(values)
            self._ranges += root_ranges

    def eliminate_equal_symbols(self) -> None:
        """Where `z == x*y`, write `x*y` for `z`, as torch does in some modes and not in others."""
        while found := next(filter(None, map(self._definition, self._conditions)), None):
            ((name, value),) = found.items()
            if isinstance(value, Op) or name in self._in_formulas:
                self._in_formulas.update(symbols(value))
            self._substitute(found)
        # A condition that still has a symbol of no input is about how the example lay in memory.
        # Callers need not meet it.
        self._conditions = [
            condition
            for condition in self._conditions
            if all(name in self._symbols for name in symbols(condition.expr))
        ]

    def _definition(self, condition: Condition) -> dict[str, Expr] | None:
        match condition.expr:
            case Op("==", (left, right)):
                for name, value in ((right, left), (left, right)):
                    if isinstance(name, str) and self._can_replace(name, value):
                        return {name: value}
        return None

    def _can_replace(self, name: str, value: Expr) -> bool:
        if name in self._names or name in symbols(value) or not is_whole(value):
            return False
        if isinstance(value, Op) and name in self._in_formulas:
            return False  # Formulas put into formulas would grow exponentially.
        known = self._sizes if name in self._symbols else self._symbols
        return all(symbol in known for symbol in symbols(value))

    def settle_ranges(self) -> None:
        """Give each symbol its range. A tighter range of a formula becomes a condition."""
        self._limits = {n: (0, math.inf) if n in self._in_tensors else ANY for n in self._symbols}
        for size, limits in self._ranges:
            if isinstance(size, str):
                self._narrow(size, limits)
        self._assumed = {
            name
            for name in self._in_tensors - self._names.keys()
            if self._limits[name][0] == ASSUMED_MIN
        }
        derived = [(size, limits) for size, limits in self._ranges if isinstance(size, Op)]
        for size, (low, _) in derived:
            self._lower_hidden_root(size, low)
        self._conditions += [c for size, limits in derived for c in self._beyond(size, limits)]
        self._conditions = [c for c in self._conditions if not self._absorb(c.expr)]

    def _narrow(self, name: str, limits: Interval) -> None:
        low, high = self._limits[name]
        high = min(high, limits[1])
        self._limits[name] = max(low, limits[0]), high if high < _NO_LIMIT else math.inf

    def _lower_hidden_root(self, size: Op, low: float) -> None:
        """Recover the minimum of a dim that occurs only in a formula, such as `2*d`.

        torch records `d >= 2` whatever the user asked for. The range of `2*d` has the true minimum.
        """
        root, *others = symbols(size)
        if others or root in self._sizes or self._limits[root][0] != ASSUMED_MIN:
            return
        least = [bounds(size, {root: (value, value)})[0] for value in range(ASSUMED_MIN + 1)]
        if low in least[:-1] and low < least[-1]:
            self._limits[root] = least.index(low), self._limits[root][1]
            self._assumed.discard(root)

    def _beyond(self, size: Op, limits: Interval) -> Iterator[Condition]:
        """The bounds on a formula that the ranges of its symbols do not imply."""
        low, high = limits
        implied_low, implied_high = bounds(size, self._limits)
        if low > max(implied_low, -math.inf):
            yield Condition(apply(">=", size, low), "range")
        elif low >= 1:
            # The bound follows from those of the symbols, so it goes when their assumed minimum
            # of 2 is lowered to 1. The size must still not become 0, as `n - 1` would.
            yield Condition(apply(">=", size, 1), "range")
        if high < implied_high:
            yield Condition(apply("<=", size, high), "range")

    def _absorb(self, test: Expr) -> bool:
        """Move a bound on one symbol, such as `n <= 512`, into its range."""
        match test:
            case Op("<" | "<=" as name, (str(symbol), int(limit))):
                self._narrow(symbol, (-math.inf, limit - (name == "<")))
            case Op(">" | ">=" as name, (str(symbol), int(limit))):
                low = limit + (name == ">")
                self._narrow(symbol, (low, math.inf))
                if low >= ASSUMED_MIN:
                    self._assumed.discard(symbol)
            case _:
                return False
        return True

    def spec(self) -> tuple[Spec, dict[str, Expr]]:
        names = _distinct_names(self._symbols, self._names)
        widest = {**self._limits, **{n: (1, self._limits[n][1]) for n in self._assumed}}
        # Ranges come last, so a bound that is a guard as well keeps the code "range".
        codes = {
            substitute(condition.expr, names): condition.code
            for condition in self._conditions
            if bounds(condition.expr, widest) != TRUE
        }
        conditions = (Condition(test, code) for test, code in codes.items())
        dims = (
            Dimension(
                names[symbol],
                min=finite(self._limits[symbol][0]),
                max=finite(self._limits[symbol][1]),
                example=self._examples.get(symbol),
                assumed=symbol in self._assumed,
            )
            for symbol in self._symbols
        )
        arguments = _substitute_sizes(self._arguments, names, self._symbols)
        meanings = {symbol: substitute(expr, names) for symbol, expr in self._meanings.items()}
        return Spec(arguments, dims=tuple(dims), conditions=tuple(conditions)), meanings


def _distinct_names(found: Iterable[str], wanted: Mapping[str, str]) -> dict[str, str]:
    """A name for each symbol that reads back as itself: no keyword, and no two alike."""
    names: dict[str, str] = {}
    taken = {"true", "false"}
    for symbol in sorted(found, key=lambda symbol: symbol not in wanted):
        name = unicodedata.normalize("NFKC", wanted.get(symbol, symbol))
        while name in taken or keyword.iskeyword(name):
            name += "_"
        taken.add(name)
        names[symbol] = name
    return names


def _substitute_sizes(
    arguments: tuple[NamedArgument, ...], values: Mapping[str, Expr], known: Mapping[str, None]
) -> tuple[NamedArgument, ...]:
    done: dict[Leaf, Leaf] = {}

    def stride(expr: Expr | None) -> Expr | None:
        determined = expr is not None and all(name in known for name in symbols(expr))
        return substitute(expr, values) if expr is not None and determined else None

    def change(leaf: Leaf) -> Leaf:
        if isinstance(leaf, NumberLeaf) and leaf.size is not None:
            return replace(leaf, size=substitute(leaf.size, values))
        if isinstance(leaf, TensorLeaf) and leaf not in done:
            shape = tuple(substitute(size, values) for size in leaf.shape)
            done[leaf] = replace(leaf, shape=shape, strides=tuple(map(stride, leaf.strides)))
        return done.get(leaf, leaf)

    return map_leaves(arguments, change)
