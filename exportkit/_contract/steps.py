"""The steps of a check, as plain data. `plan.py` puts them in order.

A step reads only values and dims that earlier steps have found. Every form of the check, and the
explainer, goes through the same list, with one case for each class here.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeAlias

from exportkit._contract.spec import Alias, ContainerNode, ElementLimit, Leaf, NamedArgument
from exportkit._symbolic.expressions import Condition, Expr
from exportkit._symbolic.intervals import Interval
from exportkit._symbolic.solve import Solution


@dataclass(frozen=True)
class Site:
    """A place where a call has a size: an axis of a tensor, or a dynamic int, with no axis."""

    path: str
    axis: int | None
    size: Expr

    def __str__(self) -> str:
        return self.path if self.axis is None else f"axis {self.axis} of {self.path}"


@dataclass(frozen=True)
class DimSource:
    """A site whose size gives the value of a dim, and how to work that value out."""

    site: Site
    solution: Solution


@dataclass(frozen=True)
class Bind:
    """The call has these arguments and no others. It gives the value at the path of each."""

    arguments: tuple[NamedArgument, ...]


@dataclass(frozen=True)
class Open:
    """The value is such a container. It gives the value at the path of each child."""

    path: str
    container: ContainerNode
    keys_in_order: bool


@dataclass(frozen=True)
class HasKind:
    """The value is a tensor, a number or object of the leaf's type, or the leaf's constant."""

    path: str
    leaf: Leaf


@dataclass(frozen=True)
class HasAttribute:
    """The tensor has this dtype, device or layout. The name is also the violation code."""

    path: str
    name: str
    value: str


@dataclass(frozen=True)
class HasRank:
    path: str
    rank: int


@dataclass(frozen=True)
class ReadDim:
    """The dim lies in these limits. The first source gives its value.

    The other sources let a report go on when the first is missing or wrong.
    """

    dim: str
    sources: list[DimSource]
    limits: Interval


@dataclass(frozen=True)
class HasSizes:
    """The tensor or dynamic int has the size of each of these sites, which are all at its path."""

    path: str
    sites: tuple[Site, ...]


@dataclass(frozen=True)
class HasStrides:
    """The tensor has these strides. None stands for any.

    With `alignment`, compiled code can read it as it lies: it has an address, which is a multiple
    of that, the strides of axes of size 1 count too, and it is not lazily negated or conjugated.
    """

    path: str
    strides: tuple[Expr | None, ...]
    alignment: int | None = None


@dataclass(frozen=True)
class HasElements:
    """The tensors meet these limits. It is one step, so that they cost one synchronization."""

    limits: tuple[ElementLimit, ...]


CheckStep: TypeAlias = (
    Bind | Open | HasKind | HasAttribute | HasRank | ReadDim | HasSizes | HasStrides
) | (HasElements | Condition | Alias)
"""A `Condition` or an `Alias` of the spec is a step as it is."""
