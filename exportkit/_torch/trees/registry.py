"""Adding a class to torch's Python pytree and to optree, which torch's C++ pytree is built on."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import optree

from exportkit._formats.layout import FieldName, step_to
from exportkit._torch import private_names
from exportkit._torch.trees.pytree import pytree

LOCK = pytree._NODE_REGISTRY_LOCK
_NAMESPACE = "torch"


def _key(name: FieldName) -> Any:
    return pytree.MappingKey(name[0]) if isinstance(name, tuple) else pytree.GetAttrKey(name)


class _FieldEntry(optree.PyTreeEntry):
    """A step of an optree path, in a class that may have both items and attributes."""

    def __call__(self, obj: Any) -> Any:
        return obj[self.entry[0]] if isinstance(self.entry, tuple) else getattr(obj, self.entry)

    def codify(self, node: str = "") -> str:
        return node + step_to(self.entry)


@dataclass(frozen=True)
class NodeFunctions:
    """How to take apart, rebuild and save a node whose children have names.

    Attributes:
        flatten: Gives the children and the context of an instance.
        unflatten: The inverse of `flatten`.
        child_names: Gives the `FieldName` of each child from the context. If it gives another
            number of names than there are children, the children are numbered instead.
        save: Turns the context into JSON data. It is None if the context is JSON data already.
        load: The inverse of `save`.
        key: Turns the name of a child into a step of a key path.
    """

    flatten: Callable[[Any], tuple[list[Any], Any]]
    unflatten: Callable[[Iterable[Any], Any], Any]
    child_names: Callable[[Any], Sequence[FieldName]]
    save: Callable[[Any], Any] | None
    load: Callable[[Any], Any] | None
    key: Callable[[Any], Any] = _key


def is_registered(cls: type) -> bool:
    """Whether torch's Python pytree or its C++ pytree has a registration for this class."""
    return cls in pytree.SUPPORTED_NODES or _is_optree_node(cls)


def _is_optree_node(cls: type) -> bool:
    entry = optree.register_pytree_node.get(cls, namespace=_NAMESPACE)
    return entry is not None and entry.namespace == _NAMESPACE


def class_saved_as(name: str) -> type | None:
    """The class that a node saved under this name loads as."""
    return pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE.get(name)


def add_node(cls: type, functions: NodeFunctions, name: str, aliases: Iterable[str]) -> None:
    """Register a class under these names, even if another class has one of them.

    torch warns if the class is a node already, and drops the earlier registration.
    """

    def flatten_with_entries(instance: Any) -> tuple[list[Any], Any, Sequence[FieldName]]:
        children, context = functions.flatten(instance)
        names = functions.child_names(context)
        if len(names) != len(children):
            names = [str(index) for index in range(len(children))]
        return children, context, names

    def flatten_with_keys(instance: Any) -> tuple[list[tuple[Any, Any]], Any]:
        children, context, names = flatten_with_entries(instance)
        return list(zip(map(functions.key, names), children, strict=True)), context

    pytree._private_register_pytree_node(
        cls,
        functions.flatten,
        functions.unflatten,
        serialized_type_name=name,
        to_dumpable_context=functions.save,
        from_dumpable_context=functions.load,
        flatten_with_keys_fn=flatten_with_keys,
    )
    if _is_optree_node(cls):
        optree.unregister_pytree_node(cls, namespace=_NAMESPACE)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* is a subclass of `collections.namedtuple`")
        optree.register_pytree_node(
            cls,
            flatten_with_entries,
            lambda context, children: functions.unflatten(children, context),
            path_entry_type=_FieldEntry if issubclass(cls, Mapping) else optree.GetAttrEntry,
            namespace=_NAMESPACE,
        )
    pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE.update(dict.fromkeys(aliases, cls))
    # The cached structures hold the classes that had these names before.
    pytree.treespec_loads.cache_clear()


def remove_node(cls: type) -> None:
    """Undo `add_node`, or torch's own registration. Raises `KeyError` if there is none."""
    with private_names():
        from torch.fx._pytree import SUPPORTED_NODES, _deregister_pytree_flatten_spec

    pytree._deregister_pytree_node(cls)
    if cls in SUPPORTED_NODES:
        _deregister_pytree_flatten_spec(cls)
    if _is_optree_node(cls):
        optree.unregister_pytree_node(cls, namespace=_NAMESPACE)
    pytree.treespec_loads.cache_clear()
