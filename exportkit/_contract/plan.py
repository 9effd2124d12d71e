"""The plan of a check: the steps that a call must pass, in the order in which they can run."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import combinations

from exportkit._contract.elements import can_both_hold
from exportkit._contract.limits.ops import INTEGERS
from exportkit._contract.narrow import enforced, ranges_of
from exportkit._contract.spec import (
    Alias,
    ConstantLeaf,
    ContainerNode,
    ElementLimit,
    Spec,
    TensorLeaf,
    is_graph_input,
    leaves,
    nodes,
    sizes_of,
)
from exportkit._contract.steps import (
    Bind,
    CheckStep,
    DimSource,
    HasAttribute,
    HasElements,
    HasKind,
    HasRank,
    HasSizes,
    HasStrides,
    Open,
    ReadDim,
    Site,
)
from exportkit._errors import UnsupportedError
from exportkit._symbolic.expressions import Condition, Op, apply, render, symbols
from exportkit._symbolic.inequalities import Prover, join
from exportkit._symbolic.intervals import ANY, bounds
from exportkit._symbolic.search import SizeSearch
from exportkit._symbolic.solve import SIZE, solve

# The fields of a `TensorLeaf` that a tensor must have as attributes of the same names.
_ATTRIBUTES = ("dtype", "device", "layout")
_MAX_CHAIN = 64


class Plan:
    """All that is worked out once for a spec.

    Making one raises `UnsupportedError` if the sizes of the inputs do not determine every dim.

    Attributes:
        leaves: Each leaf by its path.
        inputs: The paths of the leaves that the graph takes, in its order.
        sites: Every place where a call has a size. `sites_at` has those of each path.
        sources: Where each dim can be read. A dim comes after those that it is solved with.
        held: The spec with only the conditions and limits that calls are held to.
        ranges: The values that each dim may take.
        elements: The limits on the elements of each input that has any, enforced or not.
    """

    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        self.leaves = dict(leaves(spec.arguments))
        self.inputs = [path for path, leaf in self.leaves.items() if is_graph_input(leaf)]
        self.sites_at = {
            path: tuple(Site(path, axis, size) for axis, size in sizes_of(leaf))
            for path, leaf in self.leaves.items()
        }
        self.sites = [site for sites in self.sites_at.values() for site in sites]
        self.sources = _find_sources(self.sites)
        self.held = enforced(spec)
        self.ranges = ranges_of(self.held)
        self.elements: dict[str, list[ElementLimit]] = {}
        for limit in spec.elements:
            self.elements.setdefault(limit.path, []).append(limit)

    @cached_property
    def steps(self) -> tuple[CheckStep, ...]:
        """Every step, whatever codes the spec ignores."""
        elements = [HasElements(self.held.elements)] if self.held.elements else []
        return (*self._structure_steps(), *self._size_steps(), *self.spec.aliases, *elements)

    def enforced_steps(self) -> list[CheckStep]:
        """The steps for a check that only says yes or no, without what the spec ignores.

        Later steps depend on the structure, the types, the ranks and the sizes from which dims are
        solved. Those steps stay even if ignored, and the explainer judges a call that fails one.
        """
        if not self.spec.ignore:
            return list(self.steps)
        return [kept for kept in map(self._enforced, self.steps) if kept is not None]

    @cached_property
    def search(self) -> SizeSearch:
        """Finds sizes that pass every step, and at which the limits leave every element a value."""
        conditions = [*self.held.conditions, *self.values_exist, *self.sizes_exist]
        return SizeSearch(self.ranges, conditions)

    @cached_property
    def sites_of(self) -> dict[str, list[Site]]:
        """The sites whose sizes have each dim in them."""
        found: dict[str, list[Site]] = {}
        for site in self.sites:
            for dim in symbols(site.size):
                found.setdefault(dim, []).append(site)
        return found

    @cached_property
    def sizes_exist(self) -> list[Condition]:
        """What the dims must meet for a call to have their sizes, and to give them back."""
        conditions = []
        for size in dict.fromkeys(site.size for site in self.sites if site.axis is not None):
            if bounds(size, self.ranges)[0] < 0:
                conditions.append(Condition(apply(">=", size, 0), "size"))
        for source, *_ in self.sources.values():
            match source.solution:
                case Op("//", (_, slope)) if symbols(slope):  # Reading `d` from `n*d` divides.
                    conditions.append(Condition(apply("!=", slope, 0), "size"))
        return conditions

    @cached_property
    def safe(self) -> Plan:
        """The plan that holds calls to the safe conditions too."""
        is_safe = self.spec.values or not self.spec.safe_conditions
        return self if is_safe else Plan(replace(self.spec, values=True))

    @cached_property
    def values_exist(self) -> list[Condition]:
        """What the dims must meet for each limit to leave a value that the input's dtype holds.

        An index into an empty table has no valid value, so there must be no such index. Nor has
        an element under two limits that exclude each other.
        """
        prover, conditions = Prover(self.ranges), []
        for limit in self.spec.elements:
            dtype = getattr(self.leaves[limit.path], "dtype", "")
            # No tensor is large enough for its sizes to push a limit out of int64.
            least, most = (None, None) if dtype == "int64" else INTEGERS.get(dtype, (None, None))
            pairs = ((limit.min, limit.max), (least, limit.max), (limit.min, most))
            has_room = (prover.condition(a, b) for a, b in pairs if a is not None and b is not None)
            is_empty = (prover.condition(site.size, 0) for site in self.sites_at[limit.path])
            if (test := join("or", [join("and", has_room), *is_empty])) is not True:
                conditions.append(Condition(test, "element"))
        for path, limits in self.elements.items():
            shape = [site.size for site in self.sites_at[path]]
            tests = (can_both_hold(*pair, shape, prover) for pair in combinations(limits, 2))
            conditions += [Condition(test, "element") for test in tests if test is not True]
        return conditions

    def _structure_steps(self) -> Iterator[CheckStep]:
        yield Bind(self.spec.arguments)
        for path, node in nodes(self.spec.arguments):
            if isinstance(node, ContainerNode):
                yield Open(path, node, keys_in_order=self.spec.strict)
                continue
            yield HasKind(path, node)
            if isinstance(node, TensorLeaf):
                yield from (HasAttribute(path, name, getattr(node, name)) for name in _ATTRIBUTES)
                yield HasRank(path, len(node.shape))

    def _size_steps(self) -> Iterator[CheckStep]:
        for dim, sources in self.sources.items():
            yield ReadDim(dim, sources, self.ranges[dim])
        for path, sites in self.sites_at.items():
            if sites or isinstance(self.leaves[path], TensorLeaf):
                yield HasSizes(path, sites)
        yield from self.held.conditions
        for path, leaf in self.leaves.items() if self.spec.strict else ():
            if isinstance(leaf, TensorLeaf) and leaf.strides:
                yield HasStrides(path, leaf.strides)

    def _enforced(self, step: CheckStep) -> CheckStep | None:
        ignore = self.spec.ignore
        match step:
            case ReadDim() if "range" in ignore:
                return replace(step, limits=ANY)
            case HasSizes() if "size" in ignore:
                solved = (self.sources[dim][0].site for s in step.sites for dim in symbols(s.size))
                return replace(step, sites=tuple(filter(set(solved).__contains__, step.sites)))
        return None if _code(step) in ignore else step


def _code(step: CheckStep) -> str | None:
    """The violation code of a step that can be left out, as no later step depends on it."""
    match step:
        case HasAttribute(name=code) | Condition(code=code):
            return code
        case HasKind(leaf=ConstantLeaf()):
            return "value"
        case HasStrides():
            return "layout"
        case HasElements():
            return "element"
        case Alias():
            return "aliased"
    return None


def _find_sources(sites: list[Site]) -> dict[str, list[DimSource]]:
    sources: dict[str, list[DimSource]] = {}

    def unknown(site: Site) -> list[str]:
        return [name for name in symbols(site.size) if name not in sources]

    for site in sites:
        if isinstance(site.size, str):
            sources.setdefault(site.size, []).append(DimSource(site, SIZE))
    pending, rounds = sites, 0
    while pending := list(filter(unknown, pending)):
        if (rounds := rounds + 1) > _MAX_CHAIN:
            raise UnsupportedError(
                f"more than {_MAX_CHAIN} dims can each be found only from the one before; give "
                "some of them an axis of their own"
            )
        found: dict[str, list[DimSource]] = {}
        for site in pending:
            dim, *others = unknown(site)
            if not others and (solution := solve(site.size, dim)) is not None:
                found.setdefault(dim, []).append(DimSource(site, solution))
        if not found:
            site = pending[0]
            raise UnsupportedError(
                f"{site} has the size {render(site.size)}, from which "
                f"{' and '.join(unknown(site))} cannot be found; export with a Dim of its own for "
                "that size"
            )
        for dim, choices in found.items():
            # A slope that is itself a dim can be 0, so `2*d` is a better source than `n*d`.
            sources[dim] = sorted(choices, key=lambda source: len(symbols(source.site.size)))
    return sources
