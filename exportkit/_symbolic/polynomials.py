"""Expressions multiplied out into polynomials.

An *atom* is a symbol, or whatever else is no sum or product, such as `n // 2` or `min(n, 8)`. A
*monomial* is a product of atoms.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import lru_cache
from typing import TypeAlias

from exportkit._symbolic.expressions import Expr, Op, apply, render
from exportkit._symbolic.intervals import Interval, bounds, product_of

Monomial: TypeAlias = tuple[Expr, ...]
Terms: TypeAlias = dict[Monomial, int]
"""A polynomial: the coefficient of each monomial. The constant is under `()`."""

ONE: Terms = {(): 1}

_MAX_TERMS = 64


@lru_cache(maxsize=4096)
def terms_of(expr: Expr) -> Terms:
    """The result is shared, and must not be changed. A very long product stays one atom."""
    match expr:
        case int():
            return {(): int(expr)}
        case Op("+", operands):
            return combined(*((1, terms_of(operand)) for operand in operands))
        case Op("*", operands) if math.prod(len(terms_of(x)) for x in operands) <= _MAX_TERMS:
            return multiplied(*map(terms_of, operands))
    return {(expr,): 1}


def expression_of(terms: Terms) -> Expr:
    return apply("+", *(apply("*", factor, *atoms) for atoms, factor in terms.items()))


def combined(*scaled: tuple[int, Terms]) -> Terms:
    """The sum of some polynomials, each times a number."""
    total: Terms = {}
    for scale, terms in scaled:
        for atoms, factor in terms.items():
            total[atoms] = total.get(atoms, 0) + scale * factor
    return {atoms: factor for atoms, factor in total.items() if factor}


def difference(left: Expr, right: Expr) -> Terms:
    return combined((1, terms_of(left)), (-1, terms_of(right)))


def multiplied(*factors: Terms) -> Terms:
    result = ONE
    for terms in factors:
        result = combined(*((scale, _times(atoms, terms)) for atoms, scale in result.items()))
    return result


def exact_quotient(dividend: Terms, divisor: Terms) -> Terms | None:
    """`dividend / divisor` by long division, or None if that leaves a remainder."""

    def leading(terms: Terms) -> Monomial:
        return max(terms, key=lambda atoms: (len(atoms), list(map(render, atoms))), default=())

    quotient: Terms = {}
    head = leading(divisor)
    while dividend and divisor.get(head) and len(quotient) < _MAX_TERMS:
        atoms = cofactor(first := leading(dividend), head)
        if atoms is None or dividend[first] % divisor[head]:
            break
        quotient[atoms] = dividend[first] // divisor[head]
        dividend = combined((1, dividend), (-quotient[atoms], _times(atoms, divisor)))
    return None if dividend else quotient


def replaced(terms: Terms, atom: Expr, value: Terms) -> Terms:
    """The polynomial with `value` in place of an atom."""
    if not any(atom in atoms for atoms in terms):
        return terms
    products = (
        (factor, multiplied({without(atoms, atom): 1}, *[value] * atoms.count(atom)))
        for atoms, factor in terms.items()
    )
    return combined(*products)


def without(atoms: Monomial, atom: Expr) -> Monomial:
    return tuple(each for each in atoms if each != atom)


def cofactor(atoms: Monomial, divisor: Monomial) -> Monomial | None:
    """`atoms / divisor`, or None if that is no monomial."""
    rest = list(atoms)
    for atom in divisor:
        if atom not in rest:
            return None
        rest.remove(atom)
    return tuple(rest)


def monomial_bounds(atoms: Monomial, ranges: Mapping[str, Interval], factor: int = 1) -> Interval:
    result: Interval = (factor, factor)
    for atom in atoms:
        result = product_of(result, bounds(atom, ranges))
    return result


def polynomial_bounds(terms: Terms, ranges: Mapping[str, Interval]) -> Interval:
    spans = [monomial_bounds(atoms, ranges, factor) for atoms, factor in terms.items()]
    return sum(low for low, _ in spans), sum(high for _, high in spans)


def _times(atoms: Monomial, terms: Terms) -> Terms:
    return {tuple(sorted(atoms + others, key=render)): factor for others, factor in terms.items()}
