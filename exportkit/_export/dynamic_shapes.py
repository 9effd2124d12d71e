"""Converting the user's `dynamic_shapes` to the one form that every version of torch takes.

A spec is that argument or any part of it. The user's may leave things out, and may address the
fields of a dataclass by name. The result is a dict that mirrors the whole of every argument.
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
from exportkit._pytree.signatures import names_of_kind
from exportkit._torch.trees.nodes import is_builtin_node, label_of
from exportkit._torch.trees.pytree import pytree

_DimHint = type(Dim.AUTO)
_AXIS_CHOICES = "a Dim, Dim.AUTO, Dim.DYNAMIC, Dim.STATIC, an int or None"


def shapes_by_parameter(
    spec: Any, signature: Signature, arguments: dict[str, Any]
) -> dict[str, Any]:
    """A full spec for each of the bound `arguments`. Whatever `spec` leaves out is static.

    Raises:
        InputError: `spec` does not fit. The message has the path and the choices.
    """
    if isinstance(spec, Mapping):
        spec = _nest_keywords(dict(spec), signature, arguments)
    specs = _child_specs(spec, list(arguments), "the arguments")
    return {
        name: _fit(item, value, name)
        for (name, value), item in zip(arguments.items(), specs, strict=True)
    }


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
        nested = {} if nested is None else nested
        if not isinstance(nested, Mapping):
            _refuse(rest, f"got {nested!r}; give a dict with keys from {_listed(members)}")
        flat = {key: spec.pop(key) for key in members if key in spec and key not in arguments}
        if twice := [key for key in flat if key in nested]:
            _refuse(twice[0], f"it is given both on its own and under {rest!r}; keep one")
        spec[rest] = {**nested, **flat}
    return spec


def _is_keyed_by(spec: Any, members: dict[str, Any]) -> bool:
    return isinstance(spec, Mapping) and bool(spec) and spec.keys() <= members.keys()


def _fit(spec: Any, value: Any, path: str) -> Any:
    """Check the spec for one example value, and return it in full. `path` is for messages."""
    if isinstance(value, torch.Tensor):
        return _fit_tensor(spec, value, path)
    if pytree.tree_is_leaf(value):
        return _fit_scalar(spec, value, path)
    entries, node = pytree.tree_flatten_with_path(value, is_leaf=lambda item: item is not value)
    keys = [key for (key,), _ in entries]
    labels = [label_of(key, index) for index, key in enumerate(keys)]
    if dataclasses.is_dataclass(value):
        spec = _by_field(spec, value, labels, path)
    elif isinstance(value, dict) and is_builtin_node(node.type) and _is_sequence(spec):
        _refuse(path, f"got {spec!r}; give a dict with keys from {_listed(labels)}")
    fitted = [
        _fit(item, child, f"{path}{key}")
        for item, key, (_, child) in zip(
            _child_specs(spec, labels, path), keys, entries, strict=True
        )
    ]
    # For a builtin container torch takes a spec of the same type, and for other classes a list.
    return node.unflatten(fitted) if is_builtin_node(node.type) else fitted


def _by_field(spec: Any, value: Any, children: list[Any], path: str) -> Any:
    """Check a spec for a dataclass, and drop its static fields, which are not among `children`."""
    names = [field.name for field in dataclasses.fields(value)]
    if type(spec) is type(value):
        # An instance cannot leave fields out, so it holds ordinary values for the static ones.
        given = {name: getattr(spec, name, None) for name in names}
        spec = {name: item for name, item in given.items() if _has_dims(item)}
    if not isinstance(spec, Mapping):
        return spec
    _refuse_unknown(spec, list(dict.fromkeys([*names, *children])), path)
    for name, item in spec.items():
        if name not in children and _has_dims(item):
            actual = getattr(value, name, None)
            _refuse(f"{path}.{name}", f"the example, {actual!r}, is static; leave it out")
    return {name: item for name, item in spec.items() if name in children}


def _has_dims(spec: Any) -> bool:
    return any(isinstance(leaf, Dim | _DimHint) for leaf in pytree.tree_leaves(spec))


def _child_specs(spec: Any, labels: list[Any], path: str) -> list[Any]:
    """The part of `spec` for each child of a container."""
    if spec is None:
        return [None] * len(labels)
    if isinstance(spec, Mapping):
        _refuse_unknown(spec, labels, path)
        return [spec.get(label) for label in labels]
    if not _is_sequence(spec):
        _refuse(path, f"got {spec!r}; give a dict or a sequence for {_listed(labels)}")
    if len(spec) != len(labels):
        _refuse(path, f"got {len(spec)} entries; give one for each of {_listed(labels)}")
    return list(spec)


def _fit_tensor(spec: Any, tensor: torch.Tensor, path: str) -> Any:
    rank = tensor.dim()
    if spec is None:
        return None
    if isinstance(spec, Mapping):
        for axis in spec:
            if not isinstance(axis, int) or not -rank <= axis < rank:
                _refuse(path, f"it has no axis {axis!r}; the choices are {_listed(range(rank))}")
        sizes = {axis % rank: size for axis, size in spec.items()}
        if len(sizes) < len(spec):
            _refuse(path, f"{_listed(spec)} name one axis twice; keep one")
    elif _is_sequence(spec) and len(spec) == rank:
        sizes = dict(enumerate(spec))
    else:
        _refuse(path, f"got {spec!r}; give {{axis: Dim}}, or one entry for each of {rank} axes")
    for axis, size in sizes.items():
        if size is not None and not isinstance(size, int | Dim | _DimHint):
            _refuse(path, f"axis {axis} got {size!r}; give {_AXIS_CHOICES}")
    return sizes if isinstance(spec, Mapping) else spec


def _fit_scalar(spec: Any, value: Any, path: str) -> Any:
    is_constant = value is None or isinstance(value, bool | float | str)
    if is_constant and spec is not None:
        _refuse(path, f"the example, {value!r}, is static; give None or leave it out")
    if spec is not None and not isinstance(spec, _DimHint):
        _refuse(path, f"got {spec!r}; an int takes Dim.AUTO, Dim.DYNAMIC, Dim.STATIC or None")
    return spec


def _is_sequence(spec: Any) -> bool:
    return isinstance(spec, tuple | list | deque)


def _refuse_unknown(spec: Mapping[Any, Any], labels: list[Any], path: str) -> None:
    if unknown := [key for key in spec if key not in labels]:
        _refuse(path, f"there is no {unknown[0]!r}; the choices are {_listed(labels)}")


def _listed(labels: Iterable[Any]) -> str:
    return ", ".join(map(repr, labels)) or "none"


def _refuse(path: str, problem: str) -> NoReturn:
    raise InputError(f"dynamic_shapes does not fit {path}: {problem}")
