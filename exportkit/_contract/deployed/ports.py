"""Matching a contract with what a runtime says of its own inputs and outputs, its *ports*."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from exportkit._contract.plan import Plan
from exportkit._contract.spec import (
    ConstantLeaf,
    Leaf,
    NumberLeaf,
    Spec,
    TensorLeaf,
    is_graph_input,
    output_leaves,
)
from exportkit._contract.text import describe
from exportkit._errors import GraphError, UnsupportedError
from exportkit._symbolic.decide import SizeRegion
from exportkit._symbolic.expressions import Expr, apply, render
from exportkit._symbolic.intervals import describe_range
from exportkit._text import MAX_SHOWN, listed, tensor_type


@dataclass(frozen=True)
class Port:
    """A tensor that a runtime takes or returns.

    Attributes:
        shape: For each axis, a fixed size, a name that axes of one size share, or None if nothing
            is known. It is None itself if the rank is not known.
        strides: The strides that are built into compiled code, by axis.
    """

    name: str
    dtype: str
    shape: tuple[int | str | None, ...] | None
    strides: tuple[tuple[int, int], ...] = ()

    def __str__(self) -> str:
        sizes = ["..."] if self.shape is None else ("?" if x is None else x for x in self.shape)
        return tensor_type(self.dtype, sizes)


class PortNames(NamedTuple):
    """A runtime's name for each path. An input that the runtime has dropped has none."""

    inputs: dict[str, str]
    outputs: dict[str, str]


def misfit(runtime: str, differences: Sequence[str]) -> GraphError:
    lines = "".join(f"\n  {line}" for line in differences[:MAX_SHOWN])
    more = f"\n  ... and {len(differences) - MAX_SHOWN:,} more" * (len(differences) > MAX_SHOWN)
    return GraphError(
        f"the contract does not fit the {runtime}:{lines}{more}\n"
        f"Make it from the program that the {runtime} was made from."
    )


def require_interface(spec: Spec, runtime: str) -> None:
    if spec.outputs is None or spec.mutated_inputs is None:
        raise UnsupportedError(
            f"the contract does not know the model's outputs, so it cannot guard the {runtime}; "
            "if it is a file of version 1, make it again from its program"
        )


def graph_outputs(spec: Spec) -> dict[str, Leaf]:
    """The leaves of the result that the graph returns, by path."""
    return {path: leaf for path, leaf in output_leaves(spec).items() if is_graph_input(leaf)}


class PortComparison:
    """Finds the ways in which calls that a plan accepts do not fit some ports."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan.safe
        tests = (each.expr for each in (*self._plan.held.conditions, *self._plan.sizes_exist))
        self._region = SizeRegion(self._plan.ranges, tests)
        self._named: dict[str, tuple[str, Expr]] = {}

    def of_input(self, path: str, port: Port) -> Iterator[str]:
        leaf = self._plan.leaves[path]
        if not self.fits(leaf, port):
            yield f"{path} is {self._described(leaf)}, but its input {port.name} is {port}"
        elif isinstance(leaf, TensorLeaf):
            yield from self._shared_sizes(path, leaf, port)
            for axis, step in port.strides if leaf.strides else ():
                if (own := leaf.strides[axis]) != step and leaf.shape[axis] != 1:
                    yield (
                        f"{path} has the stride {render(own or 0)} on axis {axis}, but its input "
                        f"{port.name} has {step}"
                    )

    def of_output(self, path: str, leaf: Leaf, port: Port) -> Iterator[str]:
        """Only fixed sizes count, since a runtime may not know that a size is fixed."""
        sizes = leaf.shape if isinstance(leaf, TensorLeaf) else ()
        pairs = zip(sizes, port.shape or (), strict=False)
        differs = any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in pairs)
        if differs or not _has_type(leaf, port):
            yield f"{path} is {describe(leaf)}, but its output {port.name} is {port}"

    def fits(self, leaf: Leaf, port: Port) -> bool:
        sizes = leaf.shape if isinstance(leaf, TensorLeaf) else ()
        return _has_type(leaf, port) and all(map(self._allows, port.shape or (), sizes))

    def _allows(self, allowed: int | str | None, size: Expr) -> bool:
        return not isinstance(allowed, int) or self._region.implies(apply("==", size, allowed))

    def _shared_sizes(self, path: str, leaf: TensorLeaf, port: Port) -> Iterator[str]:
        for axis, (name, size) in enumerate(zip(port.shape or (), leaf.shape, strict=False)):
            if isinstance(name, str):
                place = f"axis {axis} of {path}"
                first, other = self._named.setdefault(name, (place, size))
                if not self._region.implies(apply("==", size, other)):
                    yield f"{place} may differ from {first}, but it has one size, {name}, for both"

    def _described(self, leaf: Leaf) -> str:
        sizes = leaf.shape if isinstance(leaf, TensorLeaf) else ()
        ranges = {size: self._plan.ranges[size] for size in sizes if isinstance(size, str)}
        bounded = [f"{dim} {describe_range(ends)}" for dim, ends in ranges.items()]
        return describe(leaf) + f" with {listed(bounded)}" * bool(bounded)


def _has_type(leaf: Leaf, port: Port) -> bool:
    if isinstance(leaf, TensorLeaf):
        return leaf.dtype == port.dtype and (
            port.shape is None or len(port.shape) == len(leaf.shape)
        )
    if isinstance(leaf, NumberLeaf):
        return port.dtype.startswith(leaf.type) and port.shape in (None, (), (1,))
    return isinstance(leaf, ConstantLeaf)
