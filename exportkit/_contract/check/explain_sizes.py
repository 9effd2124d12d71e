"""Explaining sizes: which axis fixed each dim, and which sizes, conditions and limits fail."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterator, Mapping
from typing import Any

from exportkit._contract.check.library import ArrayLibrary
from exportkit._contract.elements import range_at
from exportkit._contract.plan import Plan
from exportkit._contract.spec import sizes_of
from exportkit._contract.steps import DimSource, HasElements, HasSizes, HasStrides, ReadDim, Site
from exportkit._errors import Violation
from exportkit._symbolic.expressions import (
    UNDEFINED,
    Condition,
    Expr,
    evaluate,
    holds,
    render,
    symbols,
)
from exportkit._symbolic.intervals import describe_range, dim_range
from exportkit._symbolic.solve import candidate, solve
from exportkit._text import because, listed, torch_name


def explain_sizes(
    plan: Plan, library: ArrayLibrary, inputs: Mapping[str, Any]
) -> tuple[list[Violation], bool]:
    """The violations, and whether one that counts is of a limit that indexing puts on the inputs.

    `inputs` has the tensors of the right rank and the dynamic ints, by path.
    """
    sizes = _SizeExplainer(plan, inputs)
    found: list[Violation] = []
    for step in plan.steps:
        match step:
            case ReadDim():
                sizes.read(step)
            case HasSizes(path, sites) if path in inputs:
                found += [violation for site in sites for violation in sizes.at_site(site)]
            case Condition():
                found += sizes.condition(step)
            case HasStrides(path) if path in inputs:
                found += sizes.strides(step, library)
            case HasElements():
                found += sizes.elements(step, library)
    return found, not sizes.index_codes <= plan.spec.ignore


def read_dims(plan: Plan, inputs: Mapping[str, Any]) -> dict[str, int]:
    """The value of each dim that these tensors and dynamic ints give."""
    sizes = _SizeExplainer(plan, inputs)
    for dim, sources in plan.sources.items():
        sizes.read(ReadDim(dim, sources, plan.ranges[dim]))
    return {dim: sizes.dims[dim] for dim in plan.ranges if dim in sizes.dims}


class _SizeExplainer:
    def __init__(self, plan: Plan, inputs: Mapping[str, Any]) -> None:
        self._out_of_range: set[str] = set()
        self.index_codes: set[str] = set()
        self._plan = plan
        self._inputs = inputs
        self.dims: dict[str, int] = {}
        self._fixed_by: dict[str, Site] = {}
        self._unsolvable: dict[Site, str] = {}

    def read(self, step: ReadDim) -> None:
        """A dim that is out of range is reported by `at_site`, with the axis that gave it."""
        for source in step.sources:
            if self._fix(step.dim, source):
                break
        # Where sizes may disagree, the first one stands for the dim, as in the generated check.
        if step.dim in self.dims and "size" not in self._plan.spec.ignore:
            self._follow_majority(step.dim)

    def _follow_majority(self, dim: str) -> None:
        """Give a dim the value that most of its sites have, so that the odd one out is blamed."""
        sites = [site for site in self._plan.sites_of[dim] if site.path in self._inputs]
        if all(self._value(site.size) in (None, self._size_at(site)) for site in sites):
            return
        voters: dict[int, list[Site]] = {self.dims[dim]: []}
        for site in sites:
            solution = solve(site.size, dim)
            value = None if solution is None else self._solved(dim, DimSource(site, solution))
            if value is not None:
                voters.setdefault(value, []).append(site)
        winner = max(voters, key=lambda value: len(voters[value]))
        if winner != self.dims[dim]:
            self.dims[dim], self._fixed_by[dim] = winner, voters[winner][0]

    def _size_at(self, site: Site) -> int:
        value = self._inputs[site.path]
        size: int = value if site.axis is None else value.shape[site.axis]
        return size

    def _value(self, expr: Expr | None) -> Any:
        """None if the value is undefined, or rests on a dim that was not found."""
        try:
            return None if expr is None else evaluate(expr, self.dims)
        except (KeyError, *UNDEFINED):
            return None

    def _fix(self, dim: str, source: DimSource) -> bool:
        site = source.site
        needed = (name for name in symbols(site.size) if name != dim)
        if site.path not in self._inputs or not all(name in self.dims for name in needed):
            return False
        if (value := self._solved(dim, source)) is None:
            self._unsolvable[site] = dim
        else:
            self.dims[dim], self._fixed_by[dim] = value, site
        return value is not None

    def _solved(self, dim: str, source: DimSource) -> int | None:
        """The value of the dim that gives the source its size, if there is one."""
        size = self._size_at(source.site)
        try:
            value = candidate(source.solution, size, self.dims)
            sizes = ChainMap({dim: value}, self.dims)
            return value if evaluate(source.site.size, sizes) == size else None
        except (KeyError, *UNDEFINED):
            return None

    def _origins(self, expr: Expr) -> str:
        return listed(
            [f"{dim} is {self.dims[dim]} (from {self._fixed_by[dim]})" for dim in symbols(expr)]
        )

    def at_site(self, site: Site) -> Iterator[Violation]:
        size = self._size_at(site)
        fact = f"is {size}" if site.axis is None else f"axis {site.axis} is {size}"
        if mismatch := self._mismatch(site, size):
            expected, reason = mismatch
            yield Violation("size", site.path, site.axis, expected, size, f"{fact}, but {reason}")
        for dim in symbols(site.size):
            low, high = limits = self._plan.ranges[dim]
            if self._fixed_by.get(dim) == site and not low <= self.dims[dim] <= high:
                if site.size != dim:
                    fact += f", which is {render(site.size)} with {dim} = {self.dims[dim]}"
                own = next(each for each in self._plan.held.dims if each.name == dim)
                reason = own.min_reason if self.dims[dim] < low else own.max_reason
                message = f"{fact}, but {dim} must be {describe_range(limits)}{because(reason)}"
                self.index_codes |= {"range"} if reason else set()
                if "range" not in self._plan.spec.ignore:
                    self._out_of_range.add(dim)
                allowed = dim_range(dim, limits)
                yield Violation("range", site.path, site.axis, allowed, self.dims[dim], message)

    def _mismatch(self, site: Site, size: int) -> tuple[object, str] | None:
        formula = render(site.size)
        if site in self._unsolvable:
            return formula, f"it must be {formula} for a whole number {self._unsolvable[site]}"
        if not all(dim in self.dims for dim in symbols(site.size)):
            return None
        expected = self._value(site.size)
        if expected == size:
            return None
        if isinstance(site.size, int):
            return expected, f"the program was exported with {expected}"
        if isinstance(site.size, str):
            return expected, self._origins(site.size)
        outcome = "undefined" if expected is None else expected
        return expected, f"{formula} is {outcome}, as {self._origins(site.size)}"

    def condition(self, condition: Condition) -> Iterator[Violation]:
        dims = symbols(condition.expr)
        if not all(dim in self.dims for dim in dims) or holds(condition.expr, self.dims):
            return
        if self._value(condition.expr) is None and self._out_of_range.intersection(dims):
            return  # It divides by a dim of 0, which has been reported.
        test = render(condition.expr)
        actual = {dim: self.dims[dim] for dim in dims}
        sites = [self._fixed_by[dim] for dim in dims]
        last = max(sites, key=self._plan.sites.index, default=Site("", None, 0))
        reason = self._origins(condition.expr) or "that never holds"
        message = f"the program needs {test}{because(condition.reason)}, but {reason}"
        self.index_codes |= {condition.code} if condition.reason else set()
        yield Violation(condition.code, last.path, last.axis, test, actual, message)

    def strides(self, step: HasStrides, library: ArrayLibrary) -> Iterator[Violation]:
        path, tensor = step.path, self._inputs[step.path]
        shape = tuple(self._value(size) for _, size in sizes_of(self._plan.leaves[path]))
        # The strides of a tensor with the wrong sizes follow from that mistake.
        if (
            not library.has_strides
            or torch_name(tensor.layout) != "strided"
            or tensor.shape != shape
        ):
            return
        expected = tuple(map(self._value, step.strides))
        if not library.has_strides(tensor, expected):
            shown = ", ".join("any" if stride is None else str(stride) for stride in expected)
            message = f"strides are {tensor.stride()}, but the program was exported with ({shown})"
            yield Violation("layout", path, None, expected, tensor.stride(), message)

    def elements(self, step: HasElements, library: ArrayLibrary) -> list[Violation]:
        """The first bad element of each input whose limits the sizes of the call determine."""
        found: dict[str, Violation] = {}
        for limit in step.limits:
            if limit.path in self._inputs and limit.path not in found:
                try:
                    low, high = range_at(limit, self.dims)
                except (KeyError, *UNDEFINED):
                    continue
                if fault := library.violation(self._inputs[limit.path], low, high, limit):
                    found[limit.path] = fault
                    self.index_codes.add("element")
        return list(found.values())
