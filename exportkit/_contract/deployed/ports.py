"""Matching a contract with what a runtime says of its own inputs and outputs, its *ports*."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from exportkit._contract.plan import Plan
from exportkit._contract.spec import (
    FROM_DATA,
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
from exportkit._symbolic.inequalities import within
from exportkit._symbolic.intervals import Interval, describe_range
from exportkit._text import MAX_SHOWN, counted, listed, tensor_type


@dataclass(frozen=True)
class Port:
    """A tensor that a runtime takes or returns.

    Attributes:
        shape: For each axis, a fixed size, a name that axes of one size share, a range, or None if
            nothing is known. It is None itself if the rank is not known.
        strides: The strides that are built into compiled code, by axis.
    """

    name: str
    dtype: str
    shape: tuple[int | str | Interval | None, ...] | None
    strides: tuple[tuple[int, int], ...] = ()

    def __str__(self) -> str:
        sizes = ["..."] if self.shape is None else map(_shown, self.shape)
        return tensor_type(self.dtype, sizes)


def _shown(size: int | str | Interval | None) -> str:
    return "?" if size is None else describe_range(size) if isinstance(size, tuple) else str(size)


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

    def _allows(self, allowed: int | str | Interval | None, size: Expr) -> bool:
        if allowed is None or isinstance(allowed, str) or size == FROM_DATA:
            return True
        ends = (allowed, allowed) if isinstance(allowed, int) else allowed
        return self._region.implies(within(size, ends))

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


def match_onnx(
    plan: Plan, inputs: Sequence[Port], outputs: Sequence[Port]
) -> tuple[dict[str, str], list[str]]:
    """The path for each input of an ONNX model by its name, and the path of each of its outputs.

    Raises:
        GraphError: The contract does not fit the model.
    """
    runtime, spec, comparison = "ONNX model", plan.spec, PortComparison(plan)
    require_interface(spec, runtime)
    if written := [*(spec.mutated_inputs or ()), *spec.mutated_state]:
        raise UnsupportedError(
            f"the model writes to {listed(written)}, which an ONNX model cannot do; have it take "
            "the old values as inputs and return the new ones, and export it again"
        )
    varying = {
        x: leaf for x, leaf in plan.leaves.items() if isinstance(leaf, TensorLeaf | NumberLeaf)
    }
    paths = _paths_of(inputs, varying, comparison)
    differences = [line for port in inputs for line in comparison.of_input(paths[port.name], port)]
    results = {x: y for x, y in graph_outputs(spec).items() if not isinstance(y, ConstantLeaf)}
    if len(results) != len(outputs):
        differences.append(
            f"it has {counted(len(results), 'output')}, and the model {len(outputs)}"
        )
    else:
        for (path, leaf), port in zip(results.items(), outputs, strict=True):
            differences += comparison.of_output(path, leaf, port)
    if differences:
        raise misfit(runtime, differences)
    return paths, list(results)


def _paths_of(
    ports: Sequence[Port], leaves: Mapping[str, Leaf], comparison: PortComparison
) -> dict[str, str]:
    """torch names an input after its path, unless it is given `input_names`. It keeps their order.

    An input that the graph does not read may have been removed.
    """
    by_key: dict[str, list[str]] = {}
    for path in leaves:
        by_key.setdefault(_key(path), []).append(path)
    paths: dict[str, str] = {}
    for port in ports:
        # An input that is also an output has `_orig` after its name.
        named = by_key.get(_key(port.name)) or by_key.get(_key(port.name.removesuffix("_orig")), [])
        if len(named) == 1 and named[0] not in paths.values():
            paths[port.name] = named[0]
    unnamed = [port for port in ports if port.name not in paths]
    free = [path for path in leaves if path not in paths.values()]
    if unnamed and len(unnamed) != len(free):
        first = _first_fits(unnamed, free, leaves, comparison)
        last = _first_fits(unnamed[::-1], free[::-1], leaves, comparison)[::-1]
        if len(first) < len(unnamed) or first != last:
            shown = listed(f"{port.name} ({port})" for port in unnamed)
            rest = f"one of {listed(free)}" if free else "any input of the contract"
            raise misfit("ONNX model", [f"neither name nor type tells which of {shown} is {rest}"])
        free = first
    return paths | {port.name: path for port, path in zip(unnamed, free, strict=False)}


def _first_fits(
    ports: Sequence[Port], paths: list[str], leaves: Mapping[str, Leaf], comparison: PortComparison
) -> list[str]:
    """For each port, the first path after that of the last one whose leaf fits it."""
    rest = iter(paths)
    found = (next((x for x in rest if comparison.fits(leaves[x], port)), None) for port in ports)
    return list(filter(None, found))


def _key(name: str) -> str:
    return "_".join(re.findall(r"[^\W_]+", name.lower()))
