"""Writing conditions for a reader: none that the others imply, and each in its simplest form.

A shorter form is only a guess until `decide.py` has proved that it holds at the same sizes.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace

from exportkit._symbolic.decide import SizeRegion
from exportkit._symbolic.expressions import (
    COMPARISONS,
    UNDEFINED,
    Condition,
    Expr,
    Op,
    apply,
    conjuncts,
    is_whole,
    render,
    symbols,
)
from exportkit._symbolic.inequalities import join, solved
from exportkit._symbolic.intervals import Interval
from exportkit._symbolic.linear import Undecided, Work
from exportkit._symbolic.polynomials import (
    ONE,
    Terms,
    combined,
    difference,
    exact_quotient,
    expression_of,
    terms_of,
)

_MAX_STEPS = 1_000_000
"""After this much work, the conditions that are left stay as they are."""


def simplified(conditions: Iterable[Condition], ranges: Mapping[str, Interval]) -> list[Condition]:
    """Conditions that hold at the same sizes within these ranges. Each keeps its reason."""
    work = Work(_MAX_STEPS // 5)
    everywhere = SizeRegion(ranges, [], work)
    kept: dict[Expr, Condition] = {}
    for condition in conditions:
        for test in conjuncts(condition.expr):
            if work.spent > _MAX_STEPS or not everywhere.implies(test):
                kept.setdefault(test, condition)
    kept = _without_implied(kept, ranges, work)
    shortened: dict[Expr, Condition] = {}
    for test, condition in kept.items():
        shortest = test if work.spent > _MAX_STEPS else _shortest(test, everywhere)
        shortened.setdefault(shortest, condition)
    if shortened.keys() != kept.keys():  # What was too hard to prove may now be easy.
        shortened = _without_implied(shortened, ranges, work)
    return [replace(each, expr=test) for test, each in _with_equations(shortened).items()]


def _without_implied(
    tests: dict[Expr, Condition], ranges: Mapping[str, Interval], work: Work
) -> dict[Expr, Condition]:
    kept = dict(tests)
    for test in sorted(tests, key=lambda test: -len(render(test))):
        others = (other for other in kept if other != test)
        if work.spent <= _MAX_STEPS and SizeRegion(ranges, others, work).implies(test):
            del kept[test]
    return kept


def _with_equations(tests: dict[Expr, Condition]) -> dict[Expr, Condition]:
    """The tests with `a == b` in place of `a <= b` and `b <= a`."""
    merged: dict[Expr, Condition] = {}
    for test, condition in tests.items():
        match test:
            case Op("<=", (left, right)) if (opposite := Op("<=", (right, left))) in merged:
                sides = sorted((right, left), key=lambda side: len(render(side)))
                merged[apply("==", *sides)] = merged.pop(opposite)
            case _:
                merged[test] = condition
    return merged


def _shortest(test: Expr, region: SizeRegion) -> Expr:
    """Replace the test, again and again, by a guess that is no longer and says the same."""
    tried = {test}
    while True:
        guesses = sorted(_guesses(test, region), key=lambda guess: len(render(guess)))
        for guess in guesses:
            if guess not in tried and len(render(guess)) <= len(render(test)):
                tried.add(guess)
                if region.given(test).implies(guess) and region.given(guess).implies(test):
                    test = guess
                    break
        else:
            return test


def _guesses(test: Expr, region: SizeRegion) -> Iterator[Expr]:
    with suppress(*UNDEFINED):
        yield from _rearranged(test)
    with suppress(*UNDEFINED):
        yield from _with_less(test)
    match test:
        case Op("<=" | ">=" | "==", (str(), int())):
            return
    with suppress(Undecided):
        yield from _about_one_dim(test, region)


def _about_one_dim(test: Expr, region: SizeRegion) -> Iterator[Expr]:
    """Tests that fit the first sizes that pass, and the first that fail."""
    passing = region.given(test)
    first, failing = passing.point(symbols(test)), region.given(Op("not", (test,)))
    if first is None or (other := failing.point(symbols(test))) is None:
        return
    for dim in symbols(test):
        if first[dim] != other[dim]:
            yield apply(">=", dim, first[dim])
            yield apply("<=", dim, other[dim] - 1)
            yield apply("==", dim, first[dim])
            yield apply("!=", dim, other[dim])
            if second := passing.given(apply(">", dim, first[dim])).point([dim]):
                period = second[dim] - first[dim]
                yield apply("==", apply("%", dim, period), first[dim] % period)


def _rearranged(test: Expr) -> Iterator[Expr]:
    """The same comparison with like terms combined, and with a common factor cancelled."""
    match test:
        case Op("==" | "!=" as relation, (Op("%", (dividend, int(divisor))), 0)) if is_whole(
            dividend
        ):
            terms = {atoms: n % divisor for atoms, n in terms_of(dividend).items() if n % divisor}
            common = math.gcd(divisor, *terms.values())
            reduced = expression_of({atoms: n // common for atoms, n in terms.items()})
            yield apply(relation, apply("%", reduced, divisor // common), 0)
    match test:
        case Op(name, sides) if name in COMPARISONS and all(map(is_whole, sides)):
            gap = difference(*(reversed(sides) if name[0] == "<" else sides))
            atoms = dict.fromkeys(atom for monomial in gap for atom in monomial)
            for terms in (gap, *filter(None, (exact_quotient(gap, {(x,): 1}) for x in atoms))):
                yield from _compared_with_zero(terms, name)
            for atom in atoms:
                if isinstance(atom, Op) and atom.name == "//" and name in ("==", "!="):
                    yield apply(name, apply("%", *atom.args), 0)


def _compared_with_zero(terms: Terms, name: str) -> Iterator[Expr]:
    at_least = solved(terms)
    if name in ("<=", ">="):
        yield at_least
    elif name in ("<", ">"):
        yield solved(combined((1, terms), (-1, ONE)))
    if name not in ("<=", ">=") and isinstance(at_least, Op):
        yield apply(name if name in ("==", "!=") else at_least.name[0], *at_least.args)


def _with_less(expr: Expr) -> Iterator[Expr]:
    """The expression without one operand of a `min`, `max`, `if`, `and` or `or` in it."""
    if not isinstance(expr, Op):
        return
    name, args = expr.name, expr.args
    if name in ("min", "max", "if"):
        yield from args[1:] if name == "if" else args
    for index, arg in enumerate(args):
        if name in ("and", "or"):
            yield join(name, args[:index] + args[index + 1 :])
        inner = (*_with_less(arg), *(_rearranged(arg) if name in ("and", "or", "not") else ()))
        yield from (apply(name, *args[:index], less, *args[index + 1 :]) for less in inner)
