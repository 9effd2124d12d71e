"""Opening pytree nodes of any registered class, and the names under which torch saves them."""

from __future__ import annotations

import json
from collections.abc import Callable, Hashable
from typing import Any

import torch

from exportkit._torch import private_names
from exportkit._torch.trees.pytree import pytree

with private_names():
    from torch._library.fake_class_registry import FakeScriptObject


def type_name(cls: type) -> str:
    """The name under which torch saves a class, or else its `module.qualname`."""
    entry = pytree.SUPPORTED_SERIALIZED_TYPES.get(cls)
    if entry is None or entry.serialized_type_name == pytree.NO_SERIALIZED_TYPE_NAME_FOUND:
        return f"{cls.__module__}.{cls.__qualname__}"
    return entry.serialized_type_name


def has_type(value: object, name: str) -> bool:
    """Whether the class of `value` goes by this name, or did before it was renamed."""
    cls = type(value)
    return (
        pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE.get(name) is cls
        or name in (f"{cls.__module__}.{cls.__qualname__}", type_name(cls))
        or (isinstance(value, torch.ScriptObject) and name == script_type_name(value))
    )


def is_object_stand_in(value: object) -> bool:
    """Whether this is what a graph holds for an object that it takes as an input."""
    return isinstance(value, FakeScriptObject | torch.ScriptObject)


def script_type_name(value: Any) -> str:
    return str(value._type().qualified_name())


def is_node(value: object) -> bool:
    return type(value) in pytree.SUPPORTED_NODES


def open_node(value: object) -> tuple[list[Any], Any]:
    """The children and the context of one node."""
    children, context = pytree.SUPPORTED_NODES[type(value)].flatten_fn(value)
    return list(children), context


def close_node(cls: type, children: list[Any], context: Any) -> Any:
    return pytree.SUPPORTED_NODES[cls].unflatten_fn(children, context)


def child_keys(value: object) -> tuple[tuple[Hashable, ...], bool] | None:
    """How key paths name the children of a node, and whether those names are attributes."""
    flatten = pytree.SUPPORTED_NODES[type(value)].flatten_with_keys_fn
    if flatten is None:
        return None
    entries = [entry for entry, _ in flatten(value)[0]]
    keys = tuple(_key(entry, index) for index, entry in enumerate(entries))
    return keys, all(isinstance(entry, pytree.GetAttrKey) for entry in entries)


def _key(entry: object, index: int) -> Hashable:
    if isinstance(entry, pytree.GetAttrKey):
        return entry.name
    return entry.key if isinstance(entry, pytree.MappingKey) else index


def saved_context(cls: type, context: Any) -> Any:
    """The JSON data that torch saves for a node's context. Raises `TypeError` if it cannot."""
    entry = pytree.SUPPORTED_SERIALIZED_TYPES.get(cls)
    if entry is None or entry.to_dumpable_context is None:
        return json.dumps(context, cls=pytree.EnumEncoder)
    return entry.to_dumpable_context(context)


def node_class(name: str) -> type | None:
    """The registered class that goes by this name; the newest, if there are several."""
    saved = pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE.get(name)
    named = (cls for cls in reversed(pytree.SUPPORTED_NODES) if type_name(cls) == name)
    return saved or next(named, None)


def loaded_context(cls: type, saved: Any, find_member: Callable[[str, str], Any]) -> Any:
    """The inverse of `saved_context`. `find_member` takes an enum's `module:name` and a member."""
    entry = pytree.SUPPORTED_SERIALIZED_TYPES.get(cls)
    if entry is not None and entry.from_dumpable_context is not None:
        return entry.from_dumpable_context(saved)

    def read(data: dict[str, Any]) -> Any:
        return find_member(data["fqn"], data["name"]) if "__enum__" in data else data

    return json.loads(saved, object_hook=read)
