"""Narrowing a spec by the ranges, values and conditions that a user gives."""

from __future__ import annotations

import ast
import math
import operator
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, SupportsIndex, TypeAlias

from exportkit._contract.elements import describe_limit
from exportkit._contract.limits.merge import ElementLimits
from exportkit._contract.limits.ops import INTEGERS
from exportkit._contract.narrow import narrowed
from exportkit._contract.plan import Plan
from exportkit._contract.rename import require_dim
from exportkit._contract.spec import ElementLimit, Spec, TensorLeaf
from exportkit._contract.text import describe
from exportkit._errors import UnsupportedError, UnsupportedValueError, require_type
from exportkit._symbolic.decide import SizeRegion
from exportkit._symbolic.expressions import (
    TESTS,
    Condition,
    Expr,
    Op,
    apply,
    conjuncts,
    render,
    symbols,
)
from exportkit._symbolic.inequalities import Prover, within
from exportkit._symbolic.intervals import ANY, Interval, describe_range
from exportkit._symbolic.linear import Work
from exportkit._symbolic.parse import parse
from exportkit._symbolic.search import tied_groups
from exportkit._text import because, clipped, did_you_mean, listed

Ends: TypeAlias = int | tuple[int | None, int | None]
"""The least and the greatest value, with None for an end that stays. One number is both."""

_STEPS_TO_FIND_A_CONFLICT = 2_000_000


def restricted(
    plan: Plan, dims: Mapping[str, Ends], values: Mapping[str, Ends], conditions: Iterable[str]
) -> Spec:
    require_type("dims", dims, Mapping, advice="give a range by name, as in {'batch': (1, 16)}")
    require_type("values", values, Mapping, advice="give a range by path, as in {'mask': (0, 1)}")
    require_type("conditions", conditions, Iterable, advice="give a list such as ['n % 8 == 0']")
    texts = [conditions] if isinstance(conditions, str) else list(conditions)
    asked = dict(_dim_tests(plan, dims)) | dict(_condition_test(plan, text) for text in texts)
    tests = [_as_bound(part) for test in asked.values() for part in conjuncts(test)]
    spec = replace(plan.spec, values=True, elements=_limits(plan, values)) if values else plan.spec
    # A restriction would have no effect while its code is ignored.
    codes = {"range" if _is_bound(test) else "guard" for test in tests}
    spec = replace(spec, ignore=spec.ignore - codes - ({"element"} if values else set()))
    _refuse_conflict(Plan(spec), asked)
    known = {condition.expr for condition in spec.conditions} | {True}
    return narrowed(spec, (Condition(test) for test in dict.fromkeys(tests) if test not in known))


def _ends(argument: str, given: Any) -> Interval:
    pair = given if isinstance(given, tuple | list) else (given, given)
    if len(pair) != 2 or given is None or not all(map(_is_end, pair)):
        raise TypeError(
            f"{argument} must be an int, or a pair (min, max) of ints or None, but got "
            + clipped(repr(given))
        )
    low, high = (
        open_end if end is None else operator.index(end)
        for end, open_end in zip(pair, ANY, strict=True)
    )
    if low > high:
        raise UnsupportedValueError(f"{argument} is {given}, whose min is above its max")
    if any(2**64 < abs(end) < math.inf for end in (low, high)):
        raise UnsupportedValueError(f"{argument} does not fit 64 bits; give None for no limit")
    return low, high


def _is_end(end: object) -> bool:
    return end is None or (isinstance(end, SupportsIndex) and not isinstance(end, bool))


def _dim_tests(plan: Plan, dims: Mapping[str, Ends]) -> Iterator[tuple[str, Expr]]:
    for name, given in dims.items():
        require_dim("dims", name, plan.ranges)
        limits = _ends(f"dims[{name!r}]", given)
        yield f"{name} is {describe_range(limits)}", within(name, limits)


def _condition_test(plan: Plan, text: str) -> tuple[str, Expr]:
    require_type("each of conditions", text, str)
    shown = f"conditions has {clipped(repr(text))}"
    # `n^2` and `n < 8 & m < 4` are Python too, but do not mean what they seem to.
    if any(sign in text for sign in "^&|"):
        raise UnsupportedValueError(f"{shown}; write ** for a power, and join tests with and, or")
    try:
        test = parse(text, _name_or_whole_float)
    except UnsupportedError as error:
        raise UnsupportedValueError(f"conditions: {error}") from None
    for name in symbols(test):
        require_dim("conditions", name, plan.ranges)
    if not _is_test(test):
        raise UnsupportedValueError(f"{shown}, which is no test; compare it, as in 'n*m <= 8192'")
    if not _joins_only_tests(test):
        raise UnsupportedValueError(f"{shown}; and, or must join tests, as in 'n == 0 or m < n'")
    return text.strip(), test


def _is_test(expr: Expr) -> bool:
    return isinstance(expr, bool) or (isinstance(expr, Op) and expr.name in TESTS)


def _joins_only_tests(expr: Expr) -> bool:
    """In Python `n or 1` is a number, but in a contract it would be true or false."""
    if not isinstance(expr, Op):
        return True
    is_sound = expr.name not in ("and", "or") or all(map(_is_test, expr.args))
    return is_sound and all(map(_joins_only_tests, expr.args))


def _name_or_whole_float(node: ast.expr) -> Expr | None:
    """Reads `1e6` as an int, since only conditions on whole numbers can be reasoned about."""
    match node:
        case ast.Name(name):
            return name
        case ast.Constant(float(number)) if number.is_integer():
            return apply("+", int(number))
    return None


def _as_bound(test: Expr) -> Expr:
    match test:
        case Op("<" | ">" as name, (str(dim), int(limit))):
            return apply(f"{name}=", dim, limit + (1 if name == ">" else -1))
    return test


def _is_bound(test: Expr) -> bool:
    match test:
        case Op("<=" | ">=", (str(), int())):
            return True
    return False


def _limits(plan: Plan, values: Mapping[str, Ends]) -> tuple[ElementLimit, ...]:
    """The limits of the spec together with those that the user gave."""
    merged = ElementLimits(Prover(plan.ranges))
    merged.add(plan.spec.elements, even_if_empty=True)
    for path, given in values.items():
        leaf, argument = plan.leaves.get(path), f"values[{path!r}]"
        if leaf is None:
            hint = did_you_mean(str(path), plan.leaves, f"its inputs are {listed(plan.leaves)}")
            raise UnsupportedValueError(f"values has {path!r}, which is no input; {hint}")
        dtype = leaf.dtype if isinstance(leaf, TensorLeaf) and leaf.layout == "strided" else ""
        if dtype not in (*INTEGERS, "bool"):
            raise UnsupportedValueError(
                f"{argument} is for {describe(leaf)}, but only the elements of dense integer "
                "tensors can be limited; a dynamic int is limited through dims"
            )
        (low, high), (least, most) = _ends(argument, given), INTEGERS.get(dtype, (0, 1))
        if low <= least and most <= high:
            continue
        if dtype == "bool" or low > most or high < least:
            raise UnsupportedValueError(
                f"{argument} is {given}, but a {dtype} holds values from {least} to {most}"
                + ", and cannot be limited further" * (dtype == "bool")
            )
        limit = ElementLimit(path, int(max(low, least)), int(min(high, most)))
        limit = replace(limit, min=None) if low == -math.inf else limit
        if not merged.add([replace(limit, max=None) if high == math.inf else limit]):
            own = (" ".join(describe_limit(each)) for each in plan.elements[path])
            ignored = (each.ignore_index for each in plan.elements[path])
            has_ignored = any(value is not None and low <= value <= high for value in ignored)
            left = "only the ignore_index" if has_ignored else "no call"
            raise UnsupportedValueError(
                f"{left} would be left: {argument} is {given}, but the contract needs {listed(own)}"
            )
    return merged.limits(list(plan.leaves))


def _refuse_conflict(plan: Plan, asked: dict[str, Expr]) -> None:
    """Raise if no sizes meet the plan and what was asked, and name as few causes as will do."""
    own = {f"{x} is {describe_range(ends)}": within(x, ends) for x, ends in plan.ranges.items()}
    implicit = [*plan.sizes_exist, *(plan.values_exist if plan.spec.values else ())]
    for condition in (*plan.held.conditions, *implicit):
        own[render(condition.expr) + because(condition.reason)] = condition.expr
    tests, work = own | asked, Work(_STEPS_TO_FIND_A_CONFLICT)
    for dims, texts in tied_groups(list(tests), lambda text: symbols(tests[text]), plan.ranges):
        unbounded = dict.fromkeys(dims, ANY)
        if asked.keys().isdisjoint(texts) and not plan.spec.values:
            continue
        if not SizeRegion(unbounded, map(tests.__getitem__, texts), work).is_empty():
            continue
        for text in list(texts):
            others = (tests[other] for other in texts if other != text)
            if SizeRegion(unbounded, others, Work(_STEPS_TO_FIND_A_CONFLICT // 20)).is_empty():
                texts.remove(text)
        given, needed = ([x for x in texts if (x in asked) == mine] for mine in (True, False))
        causes = [f"the restriction says {listed(given)}"] * bool(given)
        causes += [f"the contract says {listed(needed)}"] * bool(needed)
        raise UnsupportedValueError(f"no call would be left: {', but '.join(causes)}")
