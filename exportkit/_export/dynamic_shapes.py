"""Converting the user's `dynamic_shapes` to the one form that every version of torch takes.

A spec is that argument or any part of it. The user's may leave things out, address the
fields of a class by name, and write shapes as strings. The result is a dict that mirrors the whole
of every argument. It has a `SizeFormula` for each size from a string, which `declared` replaces.
"""

from __future__ import annotations

import dataclasses
from collections import deque
from collections.abc import Iterable, Mapping
from inspect import Parameter, Signature
from typing import Any, NoReturn

import torch
from torch.export import Dim

from exportkit._errors import InputError
from exportkit._export.examples import foreign_objects
from exportkit._export.shape_strings import SizeFormula, read_shape, read_size
from exportkit._formats.layout import label
from exportkit._pytree.fields import REGISTERED
from exportkit._pytree.signatures import names_of_kind
from exportkit._text import clipped, type_of
from exportkit._torch.trees.nodes import is_builtin_node, label_of
from exportkit._torch.trees.pytree import pytree

_DimHint = type(Dim.AUTO)
_AXIS_CHOICES = "a Dim, a name, Dim.AUTO, Dim.DYNAMIC, Dim.STATIC, an int or None"


@dataclasses.dataclass(frozen=True)
class FittedLeaf:
    """A leaf of the example, with the spec of some of its axes. The axis of an int is None."""

    path: str
    value: Any
    specs: Mapping[int | None, Any]


class _ForEachTensor(str):
    """A string that was given for a container, and so is not meant for its other leaves."""


def shapes_by_parameter(
    spec: Any, signature: Signature, arguments: dict[str, Any]
) -> tuple[dict[str, Any], list[FittedLeaf]]:
    """A full spec for each of the bound `arguments`, and their leaves in order.

    Whatever `spec` leaves out is static.

    Raises:
        InputError: `spec` does not fit. The message has the path and the choices.
    """
    if isinstance(spec, Mapping):
        spec = _nest_keywords(dict(spec), signature, arguments)
    specs = _child_specs(spec, list(arguments), "the arguments")
    leaves: list[FittedLeaf] = []
    pairs = zip(arguments.items(), specs, strict=True)
    return {name: _fit(item, value, name, leaves) for (name, value), item in pairs}, leaves


def _nest_keywords(
    spec: dict[Any, Any], signature: Signature, arguments: dict[str, Any]
) -> dict[Any, Any]:
    """Move the entries for the members of `**kwargs` under the name of that parameter."""
    for rest in arguments.keys() & names_of_kind(signature, Parameter.VAR_KEYWORD):
        members = arguments[rest]
        _refuse_unknown(spec, list({**arguments, **members}), "the arguments")
        nested = spec.pop(rest, None)
        # A keyword may have the name of the parameter itself, as in `forward(kwargs=x)`.
        if rest in members and not _is_keyed_by(nested, members):
            nested = {rest: nested}
        if isinstance(nested, str):
            nested = {key: _ForEachTensor(nested) for key in members if key not in spec}
        nested = {} if nested is None else nested
        if not isinstance(nested, Mapping):
            refuse(rest, f"got {nested!r}; give a dict with keys from {_listed(members)}")
        flat = {key: spec.pop(key) for key in members if key in spec and key not in arguments}
        if twice := [key for key in flat if key in nested]:
            refuse(twice[0], f"it is given both on its own and under {rest!r}; keep one")
        spec[rest] = {**nested, **flat}
    return spec


def _is_keyed_by(spec: Any, members: dict[str, Any]) -> bool:
    return isinstance(spec, Mapping) and bool(spec) and spec.keys() <= members.keys()


def _fit(spec: Any, value: Any, path: str, leaves: list[FittedLeaf]) -> Any:
    """Check the spec for one example value, and return it in full. Its leaves join `leaves`."""
    if isinstance(value, torch.Tensor):
        sizes = _fit_tensor(spec, value, path)
        leaves.append(FittedLeaf(path, value, dict(sizes.items())))
        if _is_sequence(spec) and not any(isinstance(size, str) for size in spec):
            return spec
        return None if spec is None else sizes
    if pytree.tree_is_leaf(value):
        size = None if isinstance(spec, _ForEachTensor) else _fit_scalar(spec, value, path)
        leaves.append(FittedLeaf(path, value, {None: size}))
        return size
    if type(spec) is str and not pytree.tree_any_only(torch.Tensor, lambda _: True, value):
        refuse(path, f"got {spec!r}, but the example holds no tensor; give one that does")
    entries, node = pytree.tree_flatten_with_path(value, is_leaf=lambda item: item is not value)
    keys = [key for (key,), _ in entries]
    labels = [label_of(key, index) for index, key in enumerate(keys)]
    if dataclasses.is_dataclass(value) or type(value) in REGISTERED:
        spec = _by_field(spec, value, labels, path)
    elif isinstance(value, dict) and is_builtin_node(node.type) and _is_sequence(spec):
        refuse(path, f"got {spec!r}; give a dict with keys from {_listed(labels)}")
    fitted = [
        _fit(item, child, f"{path}{key}", leaves)
        for item, key, (_, child) in zip(
            _child_specs(spec, labels, path), keys, entries, strict=True
        )
    ]
    # For a builtin container torch takes a spec of the same type, and for other classes a list.
    return node.unflatten(fitted) if is_builtin_node(node.type) else fitted


def _by_field(spec: Any, value: Any, children: list[Any], path: str) -> Any:
    """Check a spec for a class, and drop its static fields, which are not among `children`."""
    fields = _fields_of(value)
    names = list(fields)
    if type(spec) is type(value):
        # An instance cannot leave fields out, so it holds ordinary values for the static ones.
        given = _fields_of(spec).items()
        spec = {name: x for name, x in given if _has_dims(x) or _has_shapes(x, fields.get(name))}
    if not isinstance(spec, Mapping):
        return spec
    _refuse_unknown(spec, list(dict.fromkeys([*names, *children])), path)
    for name, item in spec.items():
        if name not in children and _has_dims(item):
            actual = fields[name]
            refuse(f"{path}.{name}", f"the example, {actual!r}, is static; leave it out")
    return {name: item for name, item in spec.items() if name in children}


def _fields_of(value: Any) -> dict[Any, Any]:
    found: dict[Any, Any] = {}
    if dataclasses.is_dataclass(value):
        found = {
            field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)
        }
    if fields := REGISTERED.get(type(value)):
        found |= {label(name): item for name, item in fields.storage.read(value).items()}
    return found


def _has_shapes(spec: Any, example: Any) -> bool:
    kinds = ((spec, str), (example, torch.Tensor))
    return all(any(isinstance(x, kind) for x in pytree.tree_leaves(tree)) for tree, kind in kinds)


def _has_dims(spec: Any) -> bool:
    return any(isinstance(leaf, Dim | _DimHint) for leaf in pytree.tree_leaves(spec))


def _child_specs(spec: Any, labels: list[Any], path: str) -> list[Any]:
    """The part of `spec` for each child of a container."""
    if spec is None:
        return [None] * len(labels)
    if isinstance(spec, str):
        return [_ForEachTensor(spec)] * len(labels)
    if isinstance(spec, Mapping):
        _refuse_unknown(spec, labels, path)
        return [spec.get(label) for label in labels]
    if not _is_sequence(spec):
        refuse(path, f"got {spec!r}; give a dict or a sequence for {_listed(labels)}")
    if len(spec) != len(labels):
        refuse(path, f"got {len(spec)} entries; give one for each of {_listed(labels)}")
    return list(spec)


def _fit_tensor(spec: Any, tensor: torch.Tensor, path: str) -> dict[int, Any]:
    rank = tensor.dim()
    if spec is None:
        return {}
    if isinstance(spec, str):
        try:
            return {axis: size for axis, size in enumerate(read_shape(spec, rank)) if size}
        except ValueError as error:
            refuse(path, f"got {clipped(spec)!r} for {type_of(tensor)}, but {error}")
    if isinstance(spec, Mapping):
        for axis in spec:
            if not isinstance(axis, int) or not -rank <= axis < rank:
                refuse(path, f"it has no axis {axis!r}; the choices are {_listed(range(rank))}")
        sizes = {axis % rank: size for axis, size in spec.items()}
        if len(sizes) < len(spec):
            refuse(path, f"{_listed(spec)} name one axis twice; keep one")
    elif _is_sequence(spec) and len(spec) == rank:
        sizes = dict(enumerate(spec))
    else:
        refuse(path, f"got {spec!r}; give {{axis: Dim}}, or one entry for each of {rank} axes")
    for axis, size in sizes.items():
        if isinstance(size, str):
            sizes[axis] = _formula(size, path, f"at axis {axis}, ")
        elif size is not None and not isinstance(size, int | Dim | _DimHint):
            refuse(path, f"axis {axis} got {size!r}; give {_AXIS_CHOICES}")
    return sizes


def _formula(text: str, path: str, where: str = "") -> SizeFormula | None:
    try:
        return read_size(text)
    except ValueError as error:
        refuse(path, f"{where}{error}")


def _fit_scalar(spec: Any, value: Any, path: str) -> Any:
    is_constant = value is None or isinstance(value, bool | float | str)
    if is_constant and spec is not None:
        refuse(path, f"the example, {value!r}, is static; give None or leave it out")
    if isinstance(spec, str) and type(value) is int:
        return _formula(spec, path)
    if isinstance(spec, str):
        for _, problem in foreign_objects({path: value}):
            raise InputError(problem)
    if spec is not None and not isinstance(spec, _DimHint):
        refuse(path, f"got {spec!r}; an int takes Dim.AUTO, Dim.DYNAMIC, Dim.STATIC or a string")
    return spec


def _is_sequence(spec: Any) -> bool:
    return isinstance(spec, tuple | list | deque)


def _refuse_unknown(spec: Mapping[Any, Any], labels: list[Any], path: str) -> None:
    if unknown := [key for key in spec if key not in labels]:
        refuse(path, f"there is no {unknown[0]!r}; the choices are {_listed(labels)}")


def _listed(labels: Iterable[Any]) -> str:
    return ", ".join(map(repr, labels)) or "none"


def refuse(path: str, problem: str) -> NoReturn:
    raise InputError(f"dynamic_shapes does not fit {path}: {problem}")
