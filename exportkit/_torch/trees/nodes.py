"""Reading and building pytree nodes of any registered class, and the names that torch saves.

A *node* is a container that torch can flatten. Its *context* is the data, such as a dict's keys,
that torch needs besides the children to build it again.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Hashable
from typing import Any

import torch

from exportkit._formats.layout import FieldName, Layout
from exportkit._text import full_name
from exportkit._torch import private_names
from exportkit._torch.trees.pytree import pytree

with private_names():
    from torch._library.fake_class_registry import FakeScriptObject


def type_name(cls: type) -> str:
    """The name under which torch saves a class, or else its `module.qualname`."""
    entry = pytree.SUPPORTED_SERIALIZED_TYPES.get(cls)
    if entry is None or entry.serialized_type_name == pytree.NO_SERIALIZED_TYPE_NAME_FOUND:
        return full_name(cls)
    return entry.serialized_type_name


def has_type(value: object, name: str) -> bool:
    """Whether the class of `value` goes by this name, or did before it was renamed."""
    cls = type(value)
    return (
        pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE.get(name) is cls
        or name in (full_name(cls), type_name(cls))
        or (isinstance(value, torch.ScriptObject) and name == script_type_name(value))
    )


def is_object_stand_in(value: object) -> bool:
    """Whether this is the value of a placeholder for a custom object."""
    return isinstance(value, FakeScriptObject | torch.ScriptObject)


def script_type_name(value: Any) -> str:
    """The qualified name of a TorchBind object's class."""
    return str(value._type().qualified_name())


def is_node(value: object) -> bool:
    """Whether the class of `value` is registered as a pytree node."""
    return type(value) in pytree.SUPPORTED_NODES


def open_node(value: object) -> tuple[list[Any], Any]:
    """The children and the context of one node."""
    children, context = pytree.SUPPORTED_NODES[type(value)].flatten_fn(value)
    return list(children), context


def layout_fields(value: object) -> dict[FieldName, Any] | None:
    """The children and static fields of an instance, or None unless we registered its class."""
    children, layout = open_node(value) if is_node(value) else ([], None)
    if not isinstance(layout, Layout):
        return None
    found = dict(zip(layout.children, children, strict=True)) | layout.values
    return {name: found[name] for name in layout.fields}


def close_node(cls: type, children: list[Any], context: Any) -> Any:
    """The inverse of `open_node`."""
    return pytree.SUPPORTED_NODES[cls].unflatten_fn(children, context)


def child_keys(value: object) -> tuple[tuple[Hashable, ...], bool] | None:
    """The keys of a node's children and whether they are attribute names, or None without keys."""
    flatten = pytree.SUPPORTED_NODES[type(value)].flatten_with_keys_fn
    if flatten is None:
        return None
    entries = [entry for entry, _ in flatten(value)[0]]
    keys = tuple(label_of(entry, index) for index, entry in enumerate(entries))
    return keys, all(isinstance(entry, pytree.GetAttrKey) for entry in entries)


def keyed_children(value: object) -> list[tuple[Any, Any]]:
    """Each child of a container with its step of a key path, which is its position at least."""
    kind = pytree.SUPPORTED_NODES[pytree._get_node_type(value)]
    if kind.flatten_with_keys_fn is not None:
        return list(kind.flatten_with_keys_fn(value)[0])
    return [(pytree.SequenceKey(i), child) for i, child in enumerate(kind.flatten_fn(value)[0])]


def label_of(entry: Any, default: Any) -> Any:
    """The key, index or field name in one step of a key path, or `default` for a custom step."""
    return next((getattr(entry, a) for a in ("key", "idx", "name") if hasattr(entry, a)), default)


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


def leaf_paths(spec: pytree.TreeSpec) -> list[tuple[Any, ...]]:
    """The key path of each leaf of a structure."""
    if spec.is_leaf():
        return [()]
    keyed = zip(_keys(spec), spec.children(), strict=True)
    return [(key, *path) for key, child in keyed for path in leaf_paths(child)]


def _keys(spec: pytree.TreeSpec) -> list[Any]:
    """The key of each child, or its position for a class that does not name its children."""
    kind = pytree.SUPPORTED_NODES.get(spec.type)
    indices = list(range(spec.num_children))
    positions: list[Any] = list(map(pytree.SequenceKey, indices))
    if kind is None and issubclass(spec.type, torch.nn.Module):
        # torch registers a module that is an input only while it traces, with its weights' names.
        return list(map(pytree.MappingKey, spec.context[0]))
    if kind is None or kind.flatten_with_keys_fn is None:
        return positions
    try:
        keyed, _ = kind.flatten_with_keys_fn(kind.unflatten_fn(indices, spec.context))
    except Exception:  # The class's constructor wants real children.
        return positions
    return [key for key, _ in keyed] if len(keyed) == len(positions) else positions


def is_builtin_node(cls: type) -> bool:
    """Whether this is one of the containers that `dynamic_shapes` must mirror."""
    return cls in pytree.BUILTIN_TYPES


def with_keywords(call: pytree.TreeSpec, keywords: list[str]) -> pytree.TreeSpec:
    """The structure of `(args, kwargs)`, with new names for the keyword arguments."""
    args, kwargs = call.children()
    return pytree.TreeSpec(tuple, None, [args, pytree.TreeSpec(dict, keywords, kwargs.children())])
