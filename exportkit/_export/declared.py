"""The dynamic sizes that a call declares, and how they are put to torch.

torch has a `Dim` for a name, and for a multiple of one name plus a number. It has none for a sum
such as `past+seq`. That size is traced as `Dim.DYNAMIC`, and tied to the others by `torch._check`.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch.export import Dim

from exportkit._errors import InputError, InputTypeError, require_type
from exportkit._export.dynamic_shapes import FittedLeaf, refuse
from exportkit._export.shape_strings import SizeFormula
from exportkit._symbolic.expressions import UNDEFINED, Expr, apply, evaluate, render, symbols
from exportkit._symbolic.intervals import ASSUMED_MIN, describe_range
from exportkit._symbolic.polynomials import terms_of
from exportkit._text import did_you_mean, listed
from exportkit._torch.shapes.declared_dims import is_forced_dynamic, line_of, require_equal
from exportkit._torch.trees.pytree import pytree

Limits = tuple[int, int | None]


@dataclass(frozen=True, eq=False)
class DynamicSize:
    """An axis of a tensor, or an int with None for its axis, that was declared dynamic.

    Attributes:
        leaf: The index of its input among the leaves of `(args, kwargs)`.
        size: Its value in the example.
        spec: A `SizeFormula`, a `Dim` or `Dim.DYNAMIC`.
        expr: Its value in terms of named dims, or None for `Dim.DYNAMIC`.
    """

    leaf: int
    path: str
    axis: int | None
    size: int
    spec: Any
    expr: Expr | None

    def __str__(self) -> str:
        return self.path if self.axis is None else f"axis {self.axis} of {self.path}"

    @property
    def line(self) -> tuple[str, int, int] | None:
        """`(name, slope, offset)` if it is `slope*name + offset`, which a `Dim` can express."""
        terms = {} if self.expr is None or self.axis is None else dict(terms_of(self.expr))
        offset = terms.pop((), 0)
        match list(terms.items()):
            case [((str(name),), slope)] if slope > 0:
                return name, slope, offset
        return None

    def of(self, leaves: Sequence[Any]) -> Any:
        return leaves[self.leaf] if self.axis is None else leaves[self.leaf].shape[self.axis]


class DeclaredSizes:
    """The dynamic sizes of one call. Making it raises `InputError` if a string does not fit.

    Attributes:
        limits: The range of each named dim.
        values: The value of each named dim in the example.
        open_names: The names that only strings use, and that have no maximum. The user gave them no
            full range that the model must handle, so it may put conditions on them.
    """

    def __init__(self, leaves: Mapping[int, FittedLeaf], dims: Mapping[str, Any] | None) -> None:
        self.sizes = [size for index, leaf in leaves.items() for size in _sizes_of(index, leaf)]
        given = [line_of(size.spec)[0] for size in self.sizes if isinstance(size.spec, Dim)]
        self._dims = {dim.__name__: dim for dim in given}
        self._written = [size for size in self.sizes if isinstance(size.spec, SizeFormula)]
        self._sources: dict[str, DynamicSize] = {}
        for size in sorted(self.sizes, key=lambda size: not isinstance(size.expr, str)):
            if size.line:
                self._sources.setdefault(size.line[0], size)
        self.limits = {name: _limits_of(dim) for name, dim in self._dims.items()}
        self.limits |= self._written_limits({} if dims is None else dims)
        self.values = {name: self._value(name, size.size) for name, size in self._sources.items()}
        unbounded = (name for name, (_, high) in self.limits.items() if high is None)
        self.open_names = frozenset(unbounded).difference(self._dims)
        for size in self._written:
            self._check(size)

    def _value(self, name: str, size: Any) -> Any:
        _, slope, offset = self._sources[name].line or (name, 1, 0)
        return size if (slope, offset) == (1, 0) else (size - offset) // slope

    def _written_limits(self, dims: Mapping[str, Any]) -> dict[str, Limits]:
        require_type("dims", dims, Mapping, advice="map names to ranges", error=InputTypeError)
        used = (name for size in self._written for name in symbols(size.expr))
        names = [name for name in dict.fromkeys(used) if name not in self._dims]
        for name in dims:
            if name in self._dims:
                raise InputError(f"{name} is a Dim, which has a range; take it out of dims")
            if name not in names:
                known = f"they have {listed(names)}" if names else "write one with that name"
                hint = did_you_mean(str(name), names, known)
                raise InputError(f"dims has {name!r}, but no string in dynamic_shapes does; {hint}")
        limits = {name: _read_limits(name, dims.get(name, (0, None))) for name in names}
        for name, slope, offset in filter(None, (size.line for size in self._written)):
            if name in limits:  # No size is negative, so `n-1` needs `n >= 1`.
                limits[name] = max(limits[name][0], -(offset // slope)), limits[name][1]
        return limits

    def _check(self, size: DynamicSize) -> None:
        where, expr = "it" if size.axis is None else f"axis {size.axis}", size.spec.expr
        if loose := [name for name in symbols(expr) if name not in self._sources]:
            other = "write Dim.DYNAMIC" if size.axis is None else "give this size a name of its own"
            refuse(
                size.path,
                f"{where} is {render(expr)}, but no axis gives {loose[0]} alone; use it for one, "
                f"or {other}",
            )
        try:
            fits = evaluate(expr, self.values) == size.size
        except UNDEFINED:
            fits = False
        if not fits:
            known = [f"{x} is {self.values[x]} (from {self._sources[x]})" for x in symbols(expr)]
            is_own = any(self._sources[name] is size for name in symbols(expr))
            reason = "" if is_own or not known else f", where {listed(known)}"
            refuse(size.path, f"{where} is {size.size}, which is not {render(expr)}{reason}")
        for name in symbols(expr):
            if not self._allows(name, self.values[name]):
                low, high = self.limits[name]
                allowed = describe_range((low, math.inf if high is None else high))
                refuse(size.path, f"{where} makes {name} {self.values[name]}, but it is {allowed}")

    def _allows(self, name: str, value: int) -> bool:
        low, high = self.limits[name]
        return low <= value and (high is None or value <= high)

    def for_torch(self, shapes: Any, loose: frozenset[str]) -> Any:
        """`shapes` with torch's forms for the strings. The `loose` names become `Dim.DYNAMIC`."""
        if not self._written:
            return shapes
        dims, forms = dict(self._dims), {}
        for size in self._written:
            form: Any = Dim.DYNAMIC
            if self._is_fixed(size):
                form = Dim.STATIC
            elif size.line and size.line[0] not in loose:
                name, slope, offset = size.line
                low, high = self.limits[name]
                form = dims.setdefault(name, Dim(name, min=low, max=high))
                form = form if slope == 1 else slope * form
                form = form + offset if offset > 0 else form - -offset if offset else form
            elif isinstance(size.expr, str) and self.limits[size.expr][0] > ASSUMED_MIN:
                form = Dim.DYNAMIC(min=self.limits[size.expr][0])
            forms[id(size.spec)] = form
        return pytree.tree_map_only(SizeFormula, lambda each: forms[id(each)], shapes)

    def _is_fixed(self, size: DynamicSize) -> bool:
        ends = (self.limits[name] for name in symbols(size.expr))
        return size.expr is not None and all(low == high for low, high in ends)

    def ties(self, loose: frozenset[str]) -> list[DynamicSize]:
        """The sizes that `for_torch` does not tie to the others."""
        dynamic = (size for size in self._written if not self._is_fixed(size))
        return [size for size in dynamic if not size.line or size.line[0] in loose]

    def tie(self, sizes: Sequence[DynamicSize], leaves: Sequence[Any]) -> None:
        """Tell a running trace what these sizes of its inputs are."""
        dims = {name: self._value(name, size.of(leaves)) for name, size in self._sources.items()}
        for size in sizes:
            require_equal(size.of(leaves), evaluate(size.spec.expr, dims))

    def least(self, size: DynamicSize) -> int | None:
        """The least value that was asked of a size. A bare `Dim.DYNAMIC` asks for none."""
        if size.expr is None:
            asked = [size.spec.min, size.size if size.size < ASSUMED_MIN else None]
            return min((each for each in asked if each is not None), default=None)
        if size.line is None or self._is_fixed(size):
            return None
        name, slope, offset = size.line
        return slope * self.limits[name][0] + offset

    @property
    def asks_for_one(self) -> bool:
        """Whether some dim has the minimum 1, which is not the default, or a small example."""
        hints = (size.spec.min for size in self.sizes if size.expr is None)
        return 1 in (*hints, *(low for low, _ in self.limits.values())) or bool(self.enlarged())

    def enlarged(self) -> dict[DynamicSize, int]:
        """New values for the sizes of the example, such that none is 0 or 1.

        torch takes a size of 0 or 1 for a constant. Nothing is returned if there is no such size,
        or if the example is out of range, which torch reports.
        """
        values = dict(self.values)
        named = [size for size in self.sizes if size.expr is not None and not self._is_fixed(size)]
        for name, slope, offset in filter(None, (size.line for size in named)):
            values[name] = max(values[name], ASSUMED_MIN, -((offset - ASSUMED_MIN) // slope))
        both = (*values.items(), *self.values.items())
        if not all(self._allows(name, value) for name, value in both):
            return {}
        new = {size: evaluate(size.expr, values) for size in named if size.expr is not None}
        if any(evaluate(size.expr or 0, self.values) != size.size for size in named):
            return {}
        new |= {size: max(size.size, ASSUMED_MIN) for size in self.sizes if size.expr is None}
        return {size: value for size, value in new.items() if value != size.size}


def _sizes_of(index: int, leaf: FittedLeaf) -> Iterator[DynamicSize]:
    for axis, spec in leaf.specs.items():
        size = leaf.value if axis is None else leaf.value.shape[axis]
        expr: Expr | None = None
        if isinstance(spec, SizeFormula):
            expr = spec.expr
        elif isinstance(spec, Dim):
            root, slope, offset = line_of(spec)
            expr = apply("+", apply("*", slope, root.__name__), offset)
        if isinstance(size, int) and (expr is not None or is_forced_dynamic(spec)):
            yield DynamicSize(index, leaf.path, axis, size, spec, expr)


def _limits_of(dim: Any) -> Limits:
    return int(dim.min), int(dim.max) if isinstance(dim.max, int) else None


def _read_limits(name: str, given: Any) -> Limits:
    match (given, given) if type(given) is int else given:
        case (int() | None as low, int() | None as high):
            if 0 <= (low or 0) <= (math.inf if high is None else high):
                return low or 0, high
    raise InputError(
        f"dims gives {name} the range {given!r:.80}; write (min, max) with 0 <= min <= max, and "
        "None for an open end"
    )
