"""The `dynamic_shapes` that a model's code accepts, as a value and as source text."""

from __future__ import annotations

import keyword
import pprint
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch.export import Dim

from exportkit._draft.dims.solver import Form, Root
from exportkit._draft.kernels.formulas import linear
from exportkit._torch.shapes.declared_dims import DeclaredAxis
from exportkit._torch.trees.pytree import pytree


@dataclass(frozen=True)
class Correction:
    dynamic_shapes: Any
    source: str


def corrections(dynamic_shapes: Any, forms: Mapping[DeclaredAxis, Form]) -> Iterator[Correction]:
    """Three replacements for `dynamic_shapes`, to be tried in order.

    The first keeps the user's named dims, but torch may fail to prove that the code accepts them.
    The second has `Dim.AUTO` with their limits, and the third has `Dim.AUTO` without limits.
    """
    for loose in (False, True):
        yield _correction(dynamic_shapes, {a: _dim(a, form, loose) for a, form in forms.items()})
    yield _correction(dynamic_shapes, dict.fromkeys(forms, _WrittenDim(Dim.AUTO, "Dim.AUTO")))


@dataclass(frozen=True, repr=False)
class _WrittenDim:
    """A leaf of `dynamic_shapes`, its source text, and the line that defines the `Dim` in it."""

    value: Any
    text: str
    definition: str | None = None

    def __repr__(self) -> str:
        return self.text


def _dim(axis: DeclaredAxis, form: Form, loose: bool) -> _WrittenDim:
    if axis.may_be_static or (form.root and not axis.root):
        hint = "AUTO" if axis.may_be_static else "DYNAMIC"
        return _hint(hint, axis.low, axis.high)
    if form.root is None:
        return _WrittenDim(Dim.STATIC, "Dim.STATIC")
    if loose or form.root.loose:
        return _hint("AUTO", *form.bounds)
    return _named(form.root, form.slope, form.offset)


def _hint(kind: str, low: int, high: int | None) -> _WrittenDim:
    hint, limits = getattr(Dim, kind), _limits(low, high)
    if not limits:
        return _WrittenDim(hint, f"Dim.{kind}")
    return _WrittenDim(hint(**limits), f"Dim.{kind}({_keywords(limits)})")


def _named(root: Root, slope: int, offset: int) -> _WrittenDim:
    name, limits = str(root.name), _limits(root.low, root.high)
    variable = f"{name}_" if keyword.iskeyword(name) or name == "Dim" else name
    dim = Dim(name, **limits)
    dim = dim if slope == 1 else slope * dim
    definition = f'{variable} = Dim("{name}"{", " * bool(limits)}{_keywords(limits)})'
    return _WrittenDim(dim + offset if offset else dim, linear(slope, variable, offset), definition)


def _limits(low: int, high: int | None) -> dict[str, int]:
    return {key: value for key, value in (("min", low), ("max", high)) if value}


def _keywords(limits: Mapping[str, int]) -> str:
    return ", ".join(f"{key}={value}" for key, value in limits.items())


def _correction(dynamic_shapes: Any, dims: Mapping[DeclaredAxis, _WrittenDim]) -> Correction:
    leaves, structure = pytree.tree_flatten(dynamic_shapes)
    sources = [_WrittenDim(x, "Dim.STATIC" if x == Dim.STATIC else repr(x)) for x in leaves]
    for axis, dim in dims.items():
        sources[axis.position] = dim
    definitions = dict.fromkeys(dim.definition for dim in sources if dim.definition)
    start = "dynamic_shapes = "
    literal = pprint.pformat(structure.unflatten(sources), width=92 - len(start), sort_dicts=False)
    lines = ["from torch.export import Dim", *definitions]
    lines.append(start + literal.replace("\n", "\n" + " " * len(start)))
    return Correction(structure.unflatten(dim.value for dim in sources), "\n".join(lines))
