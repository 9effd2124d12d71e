"""Comparing the sizes that two contracts accept.

The dims of the source are the unknowns. Each dim of the target is read from the source's sizes as
the check would read it from a call, so what the target asks becomes a test on the source's dims.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from exportkit._contract.diff.findings import Findings
from exportkit._contract.diff.result import UNDECIDED
from exportkit._contract.diff.structure import Pairs
from exportkit._contract.plan import Plan
from exportkit._contract.spec import ConstantLeaf, Leaf, TensorLeaf, sizes_of
from exportkit._contract.steps import DimSource, Site
from exportkit._symbolic.decide import SizeRegion
from exportkit._symbolic.expressions import (
    UNDEFINED,
    Condition,
    Expr,
    Op,
    apply,
    holds,
    render,
    substitute,
    symbols,
)
from exportkit._symbolic.inequalities import join, within
from exportkit._symbolic.intervals import ANY, Interval, bounds, describe_range
from exportkit._symbolic.linear import Undecided, Work
from exportkit._symbolic.search import Sizes
from exportkit._symbolic.simplify import simplified
from exportkit._symbolic.solve import SIZE, Polynomial
from exportkit._text import because


class SizeComparison:
    """Finds the sizes that the source accepts and the target does not.

    Attributes:
        region: The sizes that the source accepts.
        meanings: Each dim of the target that can be read, in terms of the source's dims.
    """

    def __init__(
        self, source: Plan, target: Plan, pairs: Pairs, findings: Findings, work: Work
    ) -> None:
        self.source, self.target, self.pairs, self.findings = source, target, pairs, findings
        conditions = (*_conditions(source), *source.sizes_exist)
        self.region = SizeRegion(_ranges(source), (each.expr for each in conditions), work)
        self.meanings: dict[str, Expr] = {}
        self._witnesses: dict[Expr, Sizes | None] = {}
        self._sites: dict[str, Site] = {}
        for dim, sources in target.sources.items():
            for each in sources:
                if dim not in self.meanings and (meaning := self._read(dim, each)) is not None:
                    self.meanings[dim], self._sites[dim] = meaning, each.site

    def compare(self, beyond: SizeComparison | None = None) -> None:
        """With `beyond`, pass over the sizes for which that comparison has found a change."""
        if beyond is not None:
            self.region = self.region.given(*beyond.broken)
        for site in self.target.sites:
            self._site(site)
        for dim, limits in _ranges(self.target).items():
            if dim in self.meanings:
                self._range(dim, limits)
        conditions = _conditions(self.target)
        if not all(self._is_met(each.expr) for each in conditions):
            conditions = simplified(conditions, _ranges(self.target))
        for condition in (*conditions, *self.target.sizes_exist):
            self._condition(condition)
        for path, (own_path, given) in self.pairs.items():
            self._constant(own_path, given, wanted := self.target.leaves[path])
            if isinstance(given, TensorLeaf) and isinstance(wanted, TensorLeaf):
                self._strides(own_path, given, wanted)

    @property
    def broken(self) -> list[Expr]:
        """What the target asks, and some of the source's sizes fail."""
        return [test for test, witness in self._witnesses.items() if witness is not None]

    def translated(self, expr: Expr, keep: str = "") -> Expr | None:
        """An expression of the target in the source's dims, or None if a dim was not read."""
        if not all(dim in self.meanings or dim == keep for dim in symbols(expr)):
            return None
        try:
            return substitute(expr, self.meanings)
        except UNDEFINED:  # Folding has divided by 0, perhaps in an operand that is never reached.
            return _unfolded(expr, self.meanings)

    def counterexample(self, test: Expr, region: SizeRegion | None = None) -> Sizes | None:
        """Sizes that fail a test, at which `sample` can make a call if there are any such."""
        region = region or self.region
        found = region.counterexample(test)
        fillable = [condition.expr for condition in self.source.values_exist]
        if found is not None and not all(holds(each, found) for each in fillable):
            with suppress(Undecided):
                return region.given(*fillable).counterexample(test) or found
        return found

    def require(
        self, test: Expr, kind: str, path: str, message: str, region: SizeRegion | None = None
    ) -> None:
        """Report a change unless the test is proved for all of the source's sizes."""
        if not self.findings.counts(kind):
            return
        try:
            if region is None and test not in self._witnesses:
                self._witnesses[test] = self.counterexample(test)
            found = self._witnesses[test] if region is None else self.counterexample(test, region)
        except Undecided:
            advice = "whether that breaks a call is too hard to tell; bound the dims with restrict"
            self.findings.add(UNDECIDED, path, f"{message}; {advice}")
            return
        if found is not None:
            self.findings.add(kind, path, message, {dim: found[dim] for dim in self.source.ranges})

    def _size_at(self, site: Site) -> Expr | None:
        """The size that the source's calls have at a site of the target."""
        if site.path not in self.pairs:
            return None
        return _sizes_of(self.pairs[site.path][1]).get(site.axis)

    def _read(self, dim: str, source: DimSource) -> Expr | None:
        size, solution = self._size_at(source.site), source.solution
        others = [name for name in symbols(source.site.size) if name != dim]
        if size is None or not all(name in self.meanings for name in others):
            return None
        for own in symbols(size):  # Both contracts usually have the same formula, in other names.
            is_natural = self.region.ranges[own][0] >= 0
            with suppress(*UNDEFINED):
                if is_natural and substitute(source.site.size, {**self.meanings, dim: own}) == size:
                    return own
        if isinstance(solution, Polynomial):
            return self._root(dim, source.site.size, size)
        try:
            return substitute(solution, {**self.meanings, SIZE: size})
        except UNDEFINED:
            return 0  # The target divides by a size of 0, which `sizes_exist` reports.

    def _root(self, dim: str, formula: Expr, size: Expr) -> str:
        """A new unknown for the least value of a dim at which its formula reaches a size."""
        root = f"<{dim}>"
        here, below = (substitute(formula, {dim: x}) for x in (root, apply("+", root, -1)))
        is_least = join("or", [apply("==", root, 0), apply("<", below, size)])
        most = bounds(
            apply("+", size, apply("*", -1, substitute(formula, {dim: 0}))), self.region.ranges
        )
        self.region = self.region.with_dim(root, (0, max(most[1], 0)))
        self.region = self.region.given(apply(">=", here, size), is_least)
        return root

    def _site(self, site: Site) -> None:
        given, wanted = self._size_at(site), self.translated(site.size)
        if given is None or wanted is None or given == wanted:
            return
        sources = (self._sites[dim] for dim in symbols(site.size))
        origin = next((f" (from {each})" for each in sources if each != site), "")
        message = self.findings.changed(_subject(site), render(given), render(site.size) + origin)
        self.require(apply("==", given, wanted), "size", self.pairs[site.path][0], message)

    def _range(self, dim: str, limits: Interval) -> None:
        site = self._sites[dim]
        given = self._size_at(site)
        before = render(given or 0)
        if isinstance(given, str):
            before = describe_range(_ranges(self.source)[given])
        after = describe_range(limits)
        if site.size != dim:
            before, after = render(given or 0), f"{render(site.size)} with {dim} {after}"
        message = self.findings.changed(_subject(site), before, after)
        test = self.translated(within(dim, limits))
        self.require(True if test is None else test, "range", self.pairs[site.path][0], message)

    def _is_met(self, test: Expr) -> bool:
        translated = self.translated(test)
        return translated is None or translated is True or translated in self.region.tests

    def _condition(self, condition: Condition) -> None:
        if (test := self.translated(condition.expr)) is not None:
            paths = (self.pairs[self._sites[dim].path][0] for dim in symbols(condition.expr))
            message = self.findings.needs(render(condition.expr) + because(condition.reason))
            self.require(test, condition.code, [*paths, ""][0], message)

    def _constant(self, path: str, given: Leaf, wanted: Leaf) -> None:
        if isinstance(wanted, ConstantLeaf):
            size = _sizes_of(given)[None]
            before = describe_range(bounds(size, self.region.ranges))
            message = self.findings.changed("", before, wanted)
            self.require(apply("==", size, int(wanted.text)), "value", path, message)

    def _strides(self, path: str, given: TensorLeaf, wanted: TensorLeaf) -> None:
        if not self.target.spec.strict or "layout" in self.target.spec.ignore:
            return
        known = given.strides if self.source.spec.strict else ()
        is_empty = join("or", (apply("==", size, 0) for size in given.shape))
        for axis, stride in enumerate(wanted.strides):
            if stride is not None and (needed := self.translated(stride)) is not None:
                own = known[axis] if known else None
                is_same = own is not None and apply("==", own, needed)
                test = join("or", [is_same, apply("==", given.shape[axis], 1), is_empty])
                before = "free" if own is None else render(own)
                message = self.findings.changed(
                    f"the stride of axis {axis}", before, render(stride)
                )
                self.require(test, "layout", path, message, self.region)

    def renamed_dims(self) -> Iterator[tuple[str, str]]:
        """Each dim of the source that is one dim of the target, under another name."""
        meanings = list(self.meanings.values())
        for dim, meaning in self.meanings.items():
            is_single = meaning in self.source.ranges and meanings.count(meaning) == 1
            if is_single and meaning != dim:
                yield str(meaning), dim


def _unfolded(expr: Expr, values: dict[str, Expr]) -> Expr:
    if isinstance(expr, Op):
        return Op(expr.name, tuple(_unfolded(arg, values) for arg in expr.args))
    return values.get(expr, expr) if isinstance(expr, str) else expr


def _subject(site: Site) -> str:
    return "" if site.axis is None else f"axis {site.axis}"


def _sizes_of(leaf: Leaf) -> dict[int | None, Expr]:
    """By axis. A constant that was paired is an int."""
    return {None: int(leaf.text)} if isinstance(leaf, ConstantLeaf) else dict(sizes_of(leaf))


def _ranges(plan: Plan) -> dict[str, Interval]:
    if "range" not in plan.spec.ignore:
        return plan.ranges
    axes = {site.size for site in plan.sites if site.axis is not None}
    return {dim: (0, math.inf) if dim in axes else ANY for dim in plan.ranges}


def _conditions(plan: Plan) -> list[Condition]:
    conditions = [each for each in plan.held.conditions if each.code not in plan.spec.ignore]
    if "range" in plan.spec.ignore:  # `sizes_exist` has left out what the ranges imply.
        conditions += Plan(replace(plan.held, dims=(), conditions=())).sizes_exist
    return conditions
