"""Comparing the values that two contracts allow in integer tensors, such as a vocabulary."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from exportkit._contract.diff.result import UNDECIDED
from exportkit._contract.diff.sizes import SizeComparison
from exportkit._contract.elements import describe_limit, is_overflow_bound
from exportkit._contract.limits.ops import INTEGERS
from exportkit._contract.spec import ElementLimit, Stretch, TensorLeaf
from exportkit._symbolic.expressions import Expr, apply
from exportkit._symbolic.inequalities import join
from exportkit._symbolic.linear import Undecided
from exportkit._text import listed

_ELEMENT = "<element>"


def compare_elements(sizes: SizeComparison, *, given_limits: bool, exactly: bool) -> None:
    """Report each limit of the target that a call of the source can break.

    Args:
        given_limits: Whether the calls of the source keep to its own limits.
        exactly: Whether an end counts that only keeps int64 from overflowing.
    """
    for limit in sizes.target.spec.elements:
        path, leaf = sizes.pairs.get(limit.path, ("", None))
        if isinstance(leaf, TensorLeaf) and leaf.dtype in INTEGERS:
            own = sizes.source.elements.get(path, []) if given_limits else []
            _compare(sizes, path, leaf, own, limit if exactly else _without_overflow_bounds(limit))


def _compare(
    sizes: SizeComparison,
    path: str,
    leaf: TensorLeaf,
    own: Sequence[ElementLimit],
    limit: ElementLimit,
) -> None:
    """The value of one element is one more unknown, beside the dims."""
    covering = [each for each in own if _covers(each.stretch, limit.stretch)]
    if (test := sizes.translated(_allows(limit), keep=_ELEMENT)) is None:
        return
    has_elements = [apply(">=", size, 1) for size in leaf.shape]
    if limit.stretch:
        has_elements.append(apply(">", leaf.shape[limit.stretch.axis], limit.stretch.start))
    region = sizes.region.with_dim(_ELEMENT, INTEGERS[leaf.dtype])
    region = region.given(*has_elements, *map(_allows, covering))
    keeps_order = not limit.offsets or any(x.offsets and x.stretch == limit.stretch for x in own)
    try:
        if region.counterexample(keeps_order and test) is None:
            return
        # Several limits that each cover a part of the stretch may together imply this one.
        partly = [x for x in own if x not in covering and _may_meet(x.stretch, limit.stretch)]
        kind = UNDECIDED if partly else "element"
    except Undecided:
        kind = UNDECIDED
    where, allowed = describe_limit(replace(_without_reasons(limit), path=path))
    before = listed(describe_limit(_without_reasons(each))[1] for each in covering) or "free"
    subject = "each element" if where == path else f"each element of {where}"
    sizes.findings.add(kind, path, sizes.findings.changed(subject, before, allowed))


def _covers(outer: Stretch | None, inner: Stretch | None) -> bool:
    if outer is None or outer == inner:
        return True
    spans = _spans(outer, inner)
    return bool(spans) and spans[0][0] <= spans[1][0] and spans[1][1] <= spans[0][1]


def _may_meet(first: Stretch | None, second: Stretch | None) -> bool:
    spans = _spans(first, second)
    return not spans or (spans[0][0] < spans[1][1] and spans[1][0] < spans[0][1])


def _spans(*stretches: Stretch | None) -> list[tuple[int, float]]:
    """The start and stop of each, or nothing unless all count from the start of the same axis."""
    parts = [x for x in stretches if x is not None and min(x.start, x.stop or 0) >= 0]
    if len(parts) < len(stretches) or len({part.axis for part in parts}) > 1:
        return []
    return [(part.start, math.inf if part.stop is None else part.stop) for part in parts]


def _allows(limit: ElementLimit) -> Expr:
    ends = ((">=", limit.min), ("<=", limit.max))
    inside = join("and", (apply(sign, _ELEMENT, end) for sign, end in ends if end is not None))
    ignored = limit.ignore_index
    return inside if ignored is None else join("or", [inside, apply("==", _ELEMENT, ignored)])


def _without_overflow_bounds(limit: ElementLimit) -> ElementLimit:
    low, high = (None if is_overflow_bound(end) else end for end in (limit.min, limit.max))
    return replace(limit, min=low, max=high)


def _without_reasons(limit: ElementLimit) -> ElementLimit:
    return replace(limit, min_reason="", max_reason="")
