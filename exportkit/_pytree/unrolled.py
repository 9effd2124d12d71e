"""`Fields.flatten` and `Fields.unflatten` as straight-line code, generated once for each class.

torch flattens and unflattens on every call of a program, and a loop over the fields is slow. The
generated functions handle an instance that has all of its declared fields set, and call `Fields`
for any other. They also call `Fields` under Dynamo, which cannot trace every shortcut of theirs.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable
from typing import Any

import torch

from exportkit._formats.layout import Layout, label
from exportkit._pytree.fields import COMMON, Fields, is_structural
from exportkit._pytree.storage import FieldStorage, TupleFields
from exportkit._torch.patches import compile_functions

_SOURCE = """\
def flatten(instance):
    if is_dynamo_compiling() or traced:
        return fields.flatten(instance)
    {refuse_overrides}
    try:
        [{variables}] = [{attributes}]
    except AttributeError:
        return fields.flatten(instance)
    if {all_tensors}:
        return [{variables}], all_children
    children, values = [], {{}}
    {sort}
    if not values:
        return children, all_children
    return children, new_tuple(Layout, (names, values, False, False, ()))

def unflatten(children, layout):
    if is_dynamo_compiling():
        return fields.unflatten(children, layout)
    if layout is all_children:
        [{variables}] = children
    elif layout.fields is names:
        children, values = iter(children), layout.values
        {merge}
    else:
        return fields.unflatten(children, layout)
    {store}
    return instance
"""
# `flatten` sorts each field into the children or the static values. `unflatten` merges the two.
_SORT = """\
if {variable} is None or (type({variable}) not in common and is_structural({variable})):
        values[{name!r}] = {variable}
    else:
        children.append({variable})"""
_SORT_STATIC = "values[{name!r}] = fields.constant({name!r}, {variable})"
_MERGE = "{variable} = values[{name!r}] if {name!r} in values else next(children)"
_MERGE_STATIC = "{variable} = fields.constant({name!r}, values[{name!r}])"

_MAX_LAYOUTS = 64

Flatten = Callable[[Any], tuple[list[Any], Layout]]
Unflatten = Callable[[Iterable[Any], Layout], Any]


def unroll(fields: Fields) -> tuple[Flatten, Unflatten]:
    """Faster functions that give the same results as `fields.flatten` and `fields.unflatten`."""
    if fields.names is None or type(fields.storage) not in (FieldStorage, TupleFields):
        return _for_own_fields(fields)
    namespace: dict[str, Any] = {
        "all_children": Layout(fields.names, {}),
        "cls": fields.cls,
        "common": COMMON,
        "fields": fields,
        "is_dynamo_compiling": torch.compiler.is_dynamo_compiling,
        "Layout": Layout,
        "names": fields.names,
        "new": object.__new__,
        "new_tuple": tuple.__new__,
        "is_structural": is_structural,
        "Tensor": torch.Tensor,
        "traced": fields.traced,
    }
    source = _source(fields, namespace)
    title = f"fields of {fields.cls.__qualname__}"
    flatten, unflatten = compile_functions(title, source, namespace, "flatten", "unflatten")
    return flatten, unflatten


def _for_own_fields(fields: Fields) -> tuple[Flatten, Unflatten]:
    """The functions for a class that declares no fields. They reuse the layouts that they meet."""
    layouts: dict[tuple[Any, ...], Layout] = {}
    read, build = fields.storage.read, fields.storage.build
    is_dynamo_compiling = torch.compiler.is_dynamo_compiling

    def flatten(instance: Any) -> tuple[list[Any], Layout]:
        if is_dynamo_compiling() or fields.can_override:
            return fields.flatten(instance)
        found = read(instance)
        layout = layouts.get(names := tuple(found))
        if layout is not None and COMMON.issuperset(map(type, found.values())):
            return list(found.values()), layout
        children, layout = fields.flatten(instance)
        # Only string keys are safe to look up, since 1 and True are equal but are saved apart.
        is_named = all(type(label(name)) is str for name in names)
        if not layout.values and is_named and len(layouts) < _MAX_LAYOUTS and not fields.ignored:
            layouts[names] = layout
        return children, layout

    def unflatten(children: Iterable[Any], layout: Layout) -> Any:
        if layout.values or layout.needs_init or fields.ignored:
            return fields.unflatten(children, layout)
        return build(dict(zip(layout.fields, children, strict=True)))

    return flatten, unflatten


def _source(fields: Fields, namespace: dict[str, Any]) -> str:
    variables = {name: f"value_{index}" for index, name in enumerate(fields.names or ())}
    stored = variables | {name: f"fields.filler({name!r})" for name in fields.ignored}

    def for_each_field(usual: str, static: str) -> list[str]:
        return [
            (static if name in fields.static else usual).format(name=name, variable=variable)
            for name, variable in variables.items()
        ]

    is_tensor = for_each_field("type({variable}) is Tensor", "False")
    return _SOURCE.format(
        refuse_overrides="fields.refuse_overrides(instance)" if fields.can_override else "",
        variables=", ".join(variables.values()),
        attributes=", ".join(f"instance.{name}" for name in variables),
        all_tensors=" and ".join(is_tensor) or "True",
        sort="\n    ".join(for_each_field(_SORT, _SORT_STATIC)),
        merge="\n        ".join(for_each_field(_MERGE, _MERGE_STATIC)),
        store="\n    ".join(_stores(fields.cls, stored, namespace)),
    )


def _stores(cls: type, variables: dict[str, str], namespace: dict[str, Any]) -> list[str]:
    """Statements that make the instance without the class's `__setattr__`, which may refuse."""
    if issubclass(cls, tuple):
        items = "".join(f"{variables[name]}, " for name in cls._fields)  # type: ignore[attr-defined]
        return [f"instance = new_tuple(cls, ({items}))"]
    return ["instance = new(cls)", *_assignments(cls, variables, namespace)]


def _assignments(cls: type, variables: dict[str, str], namespace: dict[str, Any]) -> list[str]:
    if inspect.getattr_static(cls, "__setattr__") is object.__setattr__:
        return [f"instance.{name} = {variable}" for name, variable in variables.items()]
    direct, stored = [], []
    for index, (name, variable) in enumerate(variables.items()):
        descriptor: Any = inspect.getattr_static(cls, name, None)
        if hasattr(descriptor, "__set__"):
            namespace[f"set_{index}"] = descriptor.__set__
            direct.append(f"set_{index}(instance, {variable})")
        else:
            stored.append(f"state[{name!r}] = {variable}")
    return ["state = instance.__dict__", *stored, *direct] if stored else direct
