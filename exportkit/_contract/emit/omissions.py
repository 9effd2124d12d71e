"""Saying what of a contract a format cannot express."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from exportkit._contract.elements import describe_limit
from exportkit._contract.plan import Plan
from exportkit._contract.spec import ConstantLeaf, ElementLimit, TensorLeaf
from exportkit._contract.text import describe
from exportkit._symbolic.expressions import render
from exportkit._symbolic.intervals import describe_range
from exportkit._symbolic.simplify import simplified
from exportkit._text import listed


class Emitted(NamedTuple):
    """The text of a file, and a phrase for each requirement that it leaves out."""

    text: str
    omitted: list[str]


def ranges(plan: Plan, but: str = "") -> Iterator[str]:
    for dim, limits in plan.ranges.items():
        if dim != but:
            yield f"{dim} is {describe_range(limits)}"


def ties(plan: Plan, but: str = "") -> Iterator[str]:
    """What the sizes must meet together."""
    for dim, sites in plan.sites_of.items():
        if dim != but and (len(sites) > 1 or sites[0].size != dim):
            yield listed(f"{site} is {render(site.size)}" for site in sites)
    yield from (render(each.expr) for each in simplified(plan.held.conditions, plan.ranges))


def element(limit: ElementLimit) -> str:
    return "each element of {} is {}".format(*describe_limit(limit))


def aliases(plan: Plan) -> Iterator[str]:
    for alias in plan.spec.aliases:
        yield f"{listed(alias.paths)} are {'one tensor' if alias.mutated else 'equal'}"


def other_inputs(plan: Plan) -> Iterator[str]:
    """Constants are built in, so a host has no need to pass them."""
    for path, leaf in plan.leaves.items():
        if not isinstance(leaf, TensorLeaf | ConstantLeaf):
            yield f"the input {path} is {describe(leaf)}"


def memory(plan: Plan) -> Iterator[str]:
    if plan.spec.strict:
        yield "each tensor has the strides of its example"
    yield from (f"a call writes to {path}" for path in plan.spec.mutated_inputs or ())
