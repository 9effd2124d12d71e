"""Following values forward: the bounds of each term, from the inputs, sizes and stored tensors."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from exportkit._contract.limits import ops
from exportkit._contract.limits.arithmetic import Bounds, IntervalArithmetic, any_value
from exportkit._contract.limits.flow import Term, is_from_data, sweep, terms_in
from exportkit._contract.limits.graph import MAX_STORED_ELEMENTS
from exportkit._contract.limits.lookups import element_count, number_of
from exportkit._contract.limits.ramps import Ramp, long_axes, ramp_of, viewed
from exportkit._symbolic.expressions import Expr, Op, apply, is_whole
from exportkit._symbolic.inequalities import Prover, add, subtract

_Known: TypeAlias = dict[Term, Bounds | None]
_Read: TypeAlias = Callable[[Any], Bounds | None]

_NEGATED = {"lt": "ge", "le": "gt", "gt": "le", "ge": "lt", "eq": "ne", "ne": "eq"}
_MIRRORED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le", "eq": "eq", "ne": "ne"}
# How many ops back the test of a `where` is applied, and how many of those a nested one costs.
_REFINED_DEPTH, _NESTING_COST = 16, 5


def sources(term: Term) -> list[Any] | None:
    """The arguments from which each element of a term is taken, or None if it is computed."""
    op, arguments = term.op, term.arguments
    if op in ops.REARRANGES or op in ops.SLICES or (op in ops.PICKS and term.result == 0):
        return [arguments["self"]]
    if op in ops.MIXES and not (arguments.get("accumulate") or arguments.get("reduce")):
        given = [arguments[name] for name in ops.MIXES[op] if arguments.get(name) is not None]
        return [arguments["self"], *(given or [0])]
    if op in ops.FILLS:
        return [arguments.get(ops.FILLS[op], ops.FILLS[op])]
    if op == "either" and any(part.dtype != term.dtype for part in arguments["parts"]):
        return None  # The memory was written as another dtype.
    if op in ops.JOINS or op == "either":
        return list(arguments["parts" if op == "either" else "tensors"])
    return [arguments["weight"]] if op == "embedding" else None


def keeps_all(term: Term) -> bool:
    """Whether a term that is not empty has every element of each of its `sources`."""
    if term.op in ops.SLICES:
        return long_axes(term.shape) == long_axes(term.arguments["self"].shape)
    return term.op in ops.REARRANGES or term.op in ops.JOINS or term.op in ops.FILLS


def branches(term: Term) -> tuple[Term, Any, Any]:
    """The test of a `where` or a `masked_fill`, what it gives if true, and what if false."""
    arguments = term.arguments
    if term.op == "where":
        return arguments["condition"], arguments["self"], arguments["other"]
    return arguments["mask"], arguments["value"], arguments["self"]


def comparisons(test: Any, holds: bool, depth: int = 8) -> Iterator[tuple[Any, str, Any]]:
    """Comparisons that are true at each place where a tensor of bools is equal to `holds`."""
    if not isinstance(test, Term) or test.dtype != "bool" or not depth:
        return
    operands = [test.arguments.get(name) for name in ("self", "other")]
    if test.op in ops.COMPARISONS:
        relation = test.op if holds else _NEGATED[test.op]
        yield operands[0], relation, operands[1]
        yield operands[1], _MIRRORED[relation], operands[0]
    elif test.op in ("logical_not", "bitwise_not"):
        yield from comparisons(operands[0], not holds, depth - 1)
    elif test.op in ops.CASTS or test.op in (
        ("logical_and", "bitwise_and") if holds else ("logical_or", "bitwise_or", "__or__")
    ):
        for operand in operands[:1] if test.op in ops.CASTS else operands:
            yield from comparisons(operand, holds, depth - 1)


class Forward:
    """The bounds of terms, each worked out when it is first asked for.

    Args:
        inputs: The bounds that some inputs are taken to have, by path.
        stored: The elements of the stored tensors that have been read, by name. More are added.
    """

    def __init__(
        self, prover: Prover, inputs: Mapping[str, Bounds], stored: dict[str, Sequence[int] | None]
    ) -> None:
        self.prover = prover
        self._inputs, self._stored = inputs, stored
        self._arithmetic = IntervalArithmetic(prover)
        self._known: _Known = {}

    def __call__(self, argument: Any) -> Bounds | None:
        """The bounds of a term, a literal or a size. None for a float that may be anything."""
        if isinstance(argument, str | Op):
            return Bounds.of_number(argument)
        if not isinstance(argument, Term):
            is_finite = isinstance(argument, int | float) and math.isfinite(argument)
            return Bounds.of_number(argument + 0) if is_finite else None
        found: Bounds | None = sweep(argument, self._known, _read_by, self._compute)
        return found

    def in_branch(
        self, term: Term, holds: bool, outer: _Known | None = None, depth: int = _REFINED_DEPTH
    ) -> Bounds | None:
        """The bounds of one branch of a `where`, at the places where that branch is taken."""
        test, *values = branches(term)
        known = dict(outer or {})
        for left, relation, right in comparisons(test, holds):
            if isinstance(left, Term) and left.dtype in ops.INTEGERS:
                own = known.get(left) or self(left)
                known[left] = own and self._narrowed(left, own, relation, right)
        value = values[0 if holds else 1]
        return self._refined(value, known, depth) if known else self(value)

    def _narrowed(self, term: Term, own: Bounds, relation: str, other: Any) -> Bounds:
        limit = self(other)
        # A limit that the dtype cannot hold may wrap around before it is compared.
        if limit is None or self._arithmetic.cast(limit, term.dtype) != limit:
            return own
        is_float = isinstance(other, float) or not (is_whole(limit.low) and is_whole(limit.high))
        if is_float or (isinstance(other, Term) and other.shape and other.dtype != term.dtype):
            return own
        low, high, strict = own.low, own.high, relation in ("lt", "gt")
        if relation in ("lt", "le", "eq"):
            high = self.prover.least(high, subtract(limit.high, strict))
        if relation in ("gt", "ge", "eq"):
            low = self.prover.greatest(low, add(limit.low, strict))
        return Bounds(low, high, premises=own.premises | limit.premises)

    def _refined(self, argument: Any, known: _Known, depth: int) -> Bounds | None:
        """The bounds at some places, given what is `known` of other terms at the same places."""
        if not isinstance(argument, Term):
            return self(argument)
        if argument not in known:
            if depth <= 0 or not (argument.op in ops.ARITHMETIC or argument.op in ops.CASTS):
                return self(argument)
            known[argument] = self._compute(argument, known, depth - 1)
        return known[argument]

    def _compute(self, term: Term, known: _Known | None = None, depth: int = 0) -> Bounds | None:
        if _is_known_number(term):
            number = number_of(term)
            return Bounds.of_number(number) if is_whole(number) else None
        if term.dtype in ("bool", ""):
            return any_value(term.dtype)
        premises: set[Expr] = set()

        def fit(found: Bounds | None) -> Bounds | None:
            found = self._arithmetic.cast(found, term.dtype)
            premises.update(found.premises if found else ())
            return found

        def read(argument: Any) -> Bounds | None:
            return fit(self(argument) if known is None else self._refined(argument, known, depth))

        if term.op in ("where", "masked_fill"):
            left = _REFINED_DEPTH if known is None else depth - _NESTING_COST
            found = self._hull([fit(self.in_branch(term, x, known, left)) for x in (True, False)])
        else:
            found = self._result(term, read)
        found = self._arithmetic.cast(found, term.dtype)
        if found is None or found == any_value(term.dtype) or not premises:
            return found
        return replace(found, premises=found.premises | premises)

    def _result(self, term: Term, read: _Read) -> Bounds | None:
        if term.op == "input":
            return self._inputs.get(term.arguments["path"])
        if term.op == "stored":
            return self._read_stored(term)
        if (parts := sources(term)) is not None:
            found = list(map(read, parts))
            return self._moved(term, found[0]) if len(found) == 1 else self._hull(found)
        if term.op in ops.ARITHMETIC:
            return self._arithmetic_result(term, read)
        if term.dtype not in ops.INTEGERS:
            return None
        if term.op in ("cumsum", "sum"):
            return self._total(term, read(term.arguments["self"]))
        return self._arange(term) if term.op == "arange" else self._positions(term)

    def _hull(self, parts: list[Bounds | None]) -> Bounds | None:
        return self._arithmetic.hull(list(filter(None, parts))) if parts and all(parts) else None

    def _moved(self, term: Term, given: Bounds | None) -> Bounds | None:
        """The bounds of a term that takes its elements from one other."""
        if given is None or term.op in ops.CASTS:
            return given
        if given.constant is not None:
            return Bounds.of_number(given.constant)
        if given.ramp and (ramp := viewed(given.ramp, term, self.prover)):
            return Bounds.of_ramp(ramp)
        return Bounds(given.low, given.high, reached=given.reached and keeps_all(term))

    def _read_stored(self, term: Term) -> Bounds | None:
        tensor, count = term.arguments["tensor"], element_count(term)
        is_small = isinstance(count, int) and 0 < count <= MAX_STORED_ELEMENTS
        if term.dtype not in ops.INTEGERS or not is_small:
            return None
        if tensor.name not in self._stored:
            self._stored[tensor.name] = tensor.read()
        elements = self._stored[tensor.name]
        if elements is None or len(elements) != count:
            return None
        if ramp := ramp_of(elements, term.shape):  # type: ignore[arg-type]
            return Bounds.of_ramp(ramp)
        ascending = all(left <= right for left, right in itertools.pairwise(elements))
        return Bounds(min(elements), max(elements), reached=True, ascending=ascending)

    def _arithmetic_result(self, term: Term, read: _Read) -> Bounds | None:
        """Most ops are written here in terms of `add`, `mul`, `minimum` and `maximum`."""
        op, arguments = term.op, term.arguments

        def combine(op: str, *operands: Bounds | None) -> Bounds | None:
            known = list(filter(None, operands))
            if len(known) < len(operands):
                return None
            if term.dtype in ops.INTEGERS:
                return self._arithmetic.integers(op, term.shape, *known)
            return self._arithmetic.floats(op, term.dtype, *known)

        own = read(arguments["self"])
        if op in ("add", "sub", "rsub"):
            other = read(arguments["other"])
            first, second = (other, own) if op == "rsub" else (own, other)
            if (alpha := arguments.get("alpha", 1)) != 1:
                second = combine("mul", second, read(alpha))
            return combine(
                "add", first, second if op == "add" else combine("mul", second, self(-1))
            )
        if op == "neg":
            return combine("mul", own, self(-1))
        if op in ("clamp", "clamp_min", "clamp_max", "relu"):
            for name, limit in clamps(term):
                own = combine(name, own, read(limit))
            return own
        if op == "div" and (mode := arguments.get("rounding_mode")):
            op = f"{mode}_divide"
        if arguments.get("decimals"):
            return None
        return combine(op, own, *([read(arguments["other"])] if "other" in arguments else []))

    def _total(self, term: Term, given: Bounds | None) -> Bounds | None:
        shape, axes = term.arguments["self"].shape, term.arguments.get("dim")
        if given is None or not shape:
            return given
        axes = [axes] if isinstance(axes, int) else axes or range(len(shape))
        count = apply("*", *(shape[axis] for axis in axes))
        if term.op == "cumsum" and isinstance(step := given.constant, int):
            steps = tuple(step * (axis == axes[0] % len(shape)) for axis in range(len(shape)))
            return Bounds.of_ramp(Ramp(step, steps, shape))
        whole = self._arithmetic.integers("mul", (), Bounds.of_number(count), given)
        if whole is None or term.op == "sum":
            return whole and Bounds(whole.low, whole.high)
        # A running sum has at least one element, which the prover does not know of `count`.
        at_most, both = self.prover.at_most, self._arithmetic.hull([given, whole])
        low = given.low if at_most(0, given.low) else both.low
        return Bounds(low, whole.high if at_most(0, given.high) else both.high)

    def _arange(self, term: Term) -> Bounds | None:
        given = (
            term.arguments.get("start", 0),
            term.arguments["end"],
            term.arguments.get("step", 1),
        )
        start, end, step = map(number_of, given)
        if not all(map(is_whole, (start, end, step))) or any(
            isinstance(each, Term) and each.dtype != "int64" for each in given
        ):
            return None
        if isinstance(step, int):
            return Bounds.of_ramp(Ramp(start, (step,), term.shape))
        is_rising = self.prover.at_most(0, step)
        return Bounds(start, subtract(end, 1), ascending=True) if is_rising else None

    def _positions(self, term: Term) -> Bounds | None:
        """The bounds of an op that gives positions or counts, whatever its operands hold."""
        op, arguments = term.op, term.arguments
        own = arguments.get("self", arguments.get("condition"))
        shape = own.shape if isinstance(own, Term) else ()
        if ops.POSITIONS.get(op) == term.result:
            axis = arguments.get("dim", None if op in ("argmax", "argmin") else -1)
            return _below(apply("*", *shape) if axis is None or not shape else shape[axis])
        if op == "nonzero_numpy" and shape:
            return _below(shape[term.result])
        if op == "nonzero" and shape:
            return self._arithmetic.hull(list(map(_below, shape)))
        if op in ("bucketize", "searchsorted"):
            edges = arguments["boundaries" if op == "bucketize" else "sorted_sequence"]
            return Bounds(0, edges.shape[-1])
        if op in ("randint", "randint_like") and isinstance(arguments["high"], int):
            return Bounds(number_of(arguments.get("low", 0)), arguments["high"] - 1)
        if op == "randperm":
            return _below(term.shape[0])
        return Bounds(0, 1) if op == "one_hot" else None


def clamps(term: Term) -> list[tuple[str, Any]]:
    """A clamp as the `maximum` and then the `minimum` with its limits, where it has them."""
    low = 0 if term.op == "relu" else term.arguments.get("min")
    limits = (("maximum", low), ("minimum", term.arguments.get("max")))
    return [(name, limit) for name, limit in limits if limit is not None]


def _below(count: Expr) -> Bounds:
    return Bounds(0, subtract(count, 1))


def _is_known_number(term: Term) -> bool:
    """Whether a number is best described by its recorded value. One read from a tensor is not."""
    if term.is_tensor or term.dtype != "int64" or term.number is None:
        return False
    return not (is_from_data(term.number) and (term.op in ops.CASTS or term.op in ops.ARITHMETIC))


def _read_by(term: Term) -> Iterator[Term]:
    """The terms whose bounds the rule for this one reads."""
    if term.dtype == "bool" or _is_known_number(term):
        return iter(())
    parts = sources(term)
    if parts is None and (term.op in ops.ARITHMETIC or term.op in ("cumsum", "sum")):
        parts = list(term.arguments.values())
    return terms_in(parts or ())
