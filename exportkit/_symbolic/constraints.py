"""Writing conditions as polynomials that must not be negative, with choices among them.

A quotient, a minimum and the like each become a new variable, with constraints that define it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple, TypeAlias

from exportkit._symbolic.expressions import COMPARISONS, FUNCTIONS, TESTS, Expr, Op, apply, is_whole
from exportkit._symbolic.inequalities import join
from exportkit._symbolic.intervals import ANY, Interval, bounds
from exportkit._symbolic.linear import Work
from exportkit._symbolic.polynomials import (
    ONE,
    Terms,
    combined,
    exact_quotient,
    multiplied,
    polynomial_bounds,
)


class Choice(NamedTuple):
    """At least one of the options must be met."""

    options: list[Constraints]


Constraints: TypeAlias = list[Terms | Choice]
"""All must be met. A polynomial is met where it is not negative."""

_ALWAYS_DEFINED = ("min", "max", "abs", "float", "floor", "ceil", "trunc")
_EXACT_IN_FLOAT = 2**52
_MAX_EXPONENT = 8


class NoConstraints(Exception):
    """A condition has a part that is no arithmetic of whole numbers, such as a logarithm."""


class Translator:
    """Translates the conditions of one question, so that equal quotients share a variable.

    Attributes:
        box: The range of each dim and of each new variable.
        definitions: What the new variables mean. Any sizes can meet these constraints.
        period: The least common multiple of the numbers by which products of dims are divided.
    """

    def __init__(self, ranges: Mapping[str, Interval], work: Work) -> None:
        self.box = dict(ranges)
        self.definitions: Constraints = []
        self.period = 1
        self._work = work
        self._variables: dict[Hashable, Terms] = {}
        self._quotients: dict[Expr, tuple[Terms, int]] = {}

    def outcome(self, test: Expr, holds: bool) -> Constraints:
        """The constraints under which a test holds, or does not. Without a value it does not."""
        return self._truth(with_value(test), holds)

    def _truth(self, test: Expr, truth: bool) -> Constraints:
        match test:
            case Op("not", (inner,)):
                return self._truth(inner, not truth)
            case Op("and" | "or" as name, parts):
                each = [self._truth(part, truth) for part in parts]
                is_all = (name == "and") == truth
                return [x for part in each for x in part] if is_all else _any_of(*each)
            case Op(name, (left, right)) if name in COMPARISONS:
                gap = combined((1, self._value(left)), (-1, self._value(right)))
                return _compared(gap, name, truth)
        return _compared(self._value(test), "!=", truth)

    def _value(self, expr: Expr) -> Terms:
        if not isinstance(expr, Op):
            if isinstance(expr, float):
                raise NoConstraints
            return {(expr,): 1} if isinstance(expr, str) else {(): int(expr)}
        match expr:
            case Op("+", operands):
                return combined(*((1, self._value(operand)) for operand in operands))
            case Op("*", operands):
                return self._product(*map(self._value, operands))
            case Op("pow", (base, int(exponent))) if 0 <= exponent <= _MAX_EXPONENT:
                return self._product(*[self._value(base)] * exponent)
            case Op("//" | "%" as name, operands):
                dividend, divisor = map(self._value, operands)
                quotient = self._quotient(dividend, divisor)
                return quotient if name == "//" else self._rest(dividend, divisor, quotient)
            case Op("min" | "max" | "if"):
                return self._variable(expr, bounds(expr, self.box), lambda x: self._picks(x, expr))
        return self._value(self._in_simpler_terms(expr))

    def _in_simpler_terms(self, expr: Op) -> Expr:
        match expr:
            case Op("abs", (operand,)):
                return Op("max", (operand, Op("*", (-1, operand))))
            case Op(name) if name in TESTS:
                return Op("if", (expr, 1, 0))
            case Op("floor", (operand,)):
                return Op("//", self._fraction(operand))
            case Op("ceil", (operand,)):
                above, below = self._fraction(operand)
                return Op("*", (-1, Op("//", (Op("*", (-1, above)), below))))
            case Op("trunc", (operand,)):
                is_negative = Op("<", (Op("*", self._fraction(operand)), 0))
                return Op("if", (is_negative, Op("ceil", (operand,)), Op("floor", (operand,))))
        raise NoConstraints

    def _fraction(self, expr: Expr) -> tuple[Expr, Expr]:
        """A float as a ratio of whole numbers, where those are too small for rounding to matter."""
        match expr:
            case Op("/", (above, below)):
                pass
            case Op("*", (float(scale), Op("float", (size,)) | size)):
                numerator, below = scale.as_integer_ratio()
                above = Op("*", (numerator, size))
            case _:
                raise NoConstraints
        ends = (end for part in (above, below) for end in bounds(part, self.box))
        if not (is_whole(above) and is_whole(below) and max(map(abs, ends)) < _EXACT_IN_FLOAT):
            raise NoConstraints
        return above, below

    def _product(self, *factors: Terms) -> Terms:
        self._work.spend(math.prod(map(len, factors)) * len(factors))
        return multiplied(*factors)

    def _variable(
        self, key: Hashable, limits: Interval, define: Callable[[Terms], Constraints]
    ) -> Terms:
        if key not in self._variables:
            name = f"#{len(self.box)}"
            self.box[name] = limits
            definition = define({(name,): 1})
            self.definitions += definition
            self._variables[key] = {(name,): 1}
        return self._variables[key]

    def _picks(self, result: Terms, expr: Op) -> Constraints:
        """The constraints that make `result` the operand that `min`, `max` or `if` picks."""
        operands = expr.args[1:] if expr.name == "if" else expr.args
        gaps = [combined((1, self._value(operand)), (-1, result)) for operand in operands]
        if expr.name == "if":
            cases = zip((True, False), gaps, strict=True)
            return _any_of(*(self._truth(expr.args[0], t) + _compared(x, "==") for t, x in cases))
        within, beyond = (">=", "<=") if expr.name == "min" else ("<=", ">=")
        bounded = [row for gap in gaps for row in _compared(gap, within)]
        return bounded + _any_of(*(_compared(gap, beyond) for gap in gaps))

    def _rest(self, dividend: Terms, divisor: Terms, quotient: Terms) -> Terms:
        return combined((1, dividend), (-1, self._product(divisor, quotient)))

    def _quotient(self, dividend: Terms, divisor: Terms) -> Terms:
        if any(divisor) or (number := divisor.get((), 0)) <= 0:
            for atom in next(iter(divisor), ()):  # `n // (n*m)` is `1 // m`.
                above, below = (exact_quotient(x, {(atom,): 1}) for x in (dividend, divisor))
                if above is not None and below is not None:
                    return self._quotient(above, below)
            exact = exact_quotient(dividend, divisor)
            return self._new_quotient(dividend, divisor) if exact is None else exact
        # One normal form makes `(n - 1)//2 + 1` and `(n + 1)//2` the same, inside products too.
        whole = {atoms: factor // number for atoms, factor in dividend.items()}
        rest = combined((1, dividend), (-number, whole))
        if any(rest):
            common = math.gcd(number, *(factor for atoms, factor in rest.items() if atoms))
            rest = combined((1, {atoms: factor // common for atoms, factor in rest.items()}))
            return combined((1, whole), (1, self._reduced_quotient(rest, number // common)))
        return combined((1, whole))

    def _reduced_quotient(self, dividend: Terms, number: int) -> Terms:
        match [(atoms, factor) for atoms, factor in dividend.items() if atoms]:
            case [((inner,), 1)] if inner in self._quotients:  # `n//2//3` is `n//6`.
                above, below = self._quotients[inner]
                shifted = combined((1, above), (below * dividend.get((), 0), ONE))
                return self._quotient(shifted, {(): below * number})
        if any(len(atoms) > 1 for atoms in dividend):
            self.period = math.lcm(self.period, number)
        quotient = self._new_quotient(dividend, {(): number})
        self._quotients[next(iter(quotient))[0]] = dividend, number
        return quotient

    def _new_quotient(self, dividend: Terms, divisor: Terms) -> Terms:
        def define(quotient: Terms) -> Constraints:
            rest = self._rest(dividend, divisor, quotient)
            to_next = combined((1, divisor), (-1, rest))
            positive = _compared(rest, ">=") + _compared(to_next, ">")
            if polynomial_bounds(divisor, self.box)[0] > 0:
                return positive
            negative = _compared(rest, "<=") + _compared(to_next, "<")
            return _any_of(positive, negative, _compared(divisor, "=="))

        low, high = polynomial_bounds(dividend, self.box)
        most = max(-low, high)
        is_natural = min(low, polynomial_bounds(divisor, self.box)[0]) >= 0
        limits = (0 if is_natural else -most, most) if most >= 0 else ANY
        key = frozenset(dividend.items()), frozenset(divisor.items())
        return self._variable(key, limits, define)


def _any_of(*options: Constraints) -> Constraints:
    possible = [option for option in options if not any(map(_is_impossible, option))]
    return possible[0] if len(possible) == 1 else [Choice(possible)]


def _is_impossible(constraint: Terms | Choice) -> bool:
    if isinstance(constraint, Choice):
        return not constraint.options
    return not any(constraint) and constraint.get((), 0) < 0


def _compared(gap: Terms, name: str, truth: bool = True) -> Constraints:
    """The constraints under which `gap <name> 0` is true, or false."""
    if name in ("==", "!="):
        if (name == "==") == truth:
            return _compared(gap, ">=") + _compared(gap, "<=")
        return _any_of(_compared(gap, ">"), _compared(gap, "<"))
    sign = 1 if (name[0] == ">") == truth else -1
    is_strict = (name[-1] != "=") == truth
    return [combined((sign, gap), (-is_strict, ONE))]


def with_value(test: Expr) -> Expr:
    """A test that has a value at all sizes, and is false where this one has none."""
    return Op("and", (_has_value(test), test))


def _has_value(expr: Expr) -> Expr:
    """A test of whether all the operands that Python evaluates have a value."""
    match expr:
        case Op("and" | "or" as name, (first, *rest)) if rest:
            skips_rest = first if name == "or" else Op("not", (first,))
            later = join("or", [skips_rest, _has_value(Op(name, tuple(rest)))])
            return join("and", [_has_value(first), later])
        case Op("if", (test, then, otherwise)):
            first = join("or", [Op("not", (test,)), _has_value(then)])
            return join("and", [_has_value(test), first, join("or", [test, _has_value(otherwise)])])
        case Op(_, operands):
            return join("and", [*map(_has_value, operands), _is_in_domain(expr)])
    return True


def _is_in_domain(expr: Op) -> Expr:
    if expr.name in ("/", "//", "%"):
        return apply("!=", expr.args[1], 0)
    if expr.name in ("sqrt", "log2"):
        return apply(">=" if expr.name == "sqrt" else ">", expr.args[0], 0)
    # Intervals prove this comparison only where they can work out the function's value.
    return expr.name not in FUNCTIONS or expr.name in _ALWAYS_DEFINED or Op("==", (expr, expr))
