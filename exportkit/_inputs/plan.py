"""The plan of a check: which axis fixes each dim, and what remains to be tested."""

from __future__ import annotations

import math
from dataclasses import dataclass

from exportkit._errors import UnsupportedError
from exportkit._inputs.expressions import Expr, render, symbols
from exportkit._inputs.intervals import Interval
from exportkit._inputs.solve import SIZE, Solution, solve
from exportkit._inputs.spec import Dim, Leaf, Spec, leaves, sizes_of


@dataclass(frozen=True)
class Site:
    """An axis of a tensor, or a dynamic int, whose axis is None."""

    path: str
    axis: int | None
    size: Expr

    def __str__(self) -> str:
        return self.path if self.axis is None else f"axis {self.axis} of {self.path}"


@dataclass(frozen=True)
class Source:
    """A site from which a dim can be read."""

    site: Site
    solution: Solution


@dataclass(frozen=True)
class Plan:
    spec: Spec
    leaves: dict[str, Leaf]
    sites: tuple[Site, ...]
    sources: dict[str, list[Source]]
    """The dims in an order in which they can be found. The first source of each fixes it; the
    others let a report go on when that one is missing or wrong."""
    ranges: dict[str, Interval]


def make_plan(spec: Spec) -> Plan:
    """Raises `UnsupportedError` if the sizes of the inputs do not determine every dim."""
    by_path = dict(leaves(spec.arguments))
    sites = tuple(
        Site(path, axis, size) for path, leaf in by_path.items() for axis, size in sizes_of(leaf)
    )
    return Plan(spec, by_path, sites, _find_sources(sites), ranges_of(spec))


def ranges_of(spec: Spec) -> dict[str, Interval]:
    """The values that each dim may take."""
    return {dim.name: _range(dim, spec.strict) for dim in spec.dims}


def _range(dim: Dim, strict: bool) -> Interval:
    low = 1 if dim.assumed and not strict else dim.min
    return -math.inf if low is None else low, math.inf if dim.max is None else dim.max


def _find_sources(sites: tuple[Site, ...]) -> dict[str, list[Source]]:
    sources: dict[str, list[Source]] = {}
    for site in sites:
        if isinstance(site.size, str):
            sources.setdefault(site.size, []).append(Source(site, SIZE))
    while pending := [site for site in sites if _unknown(site, sources)]:
        found: dict[str, list[Source]] = {}
        for site in pending:
            dim, *others = _unknown(site, sources)
            if not others and (solution := solve(site.size, dim)) is not None:
                found.setdefault(dim, []).append(Source(site, solution))
        if not found:
            site = pending[0]
            raise UnsupportedError(
                f"{site} has the size {render(site.size)}, from which "
                f"{' and '.join(_unknown(site, sources))} cannot be found; export with a Dim of "
                "its own for that size"
            )
        for dim, choices in found.items():
            # A slope that is itself a dim can be 0, so `2*d` is a better source than `n*d`.
            sources[dim] = sorted(choices, key=lambda source: len(symbols(source.site.size)))
    return sources


def _unknown(site: Site, sources: dict[str, list[Source]]) -> list[str]:
    return [name for name in symbols(site.size) if name not in sources]
