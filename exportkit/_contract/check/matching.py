"""Comparing constants and containers with a spec, for the generated check and the explainer."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from operator import attrgetter
from typing import Any

from exportkit._contract.check import classes
from exportkit._contract.spec import ConstantLeaf, ContainerNode, Unsaved
from exportkit._errors import ExportKitError, FormatError
from exportkit._formats import constants
from exportkit._formats.type_names import plain_name


def constant_value(constant: ConstantLeaf) -> object:
    """The constant itself, or its description if it is of an enum that is not imported."""
    try:
        return constants.decode(json.loads(constant.text))
    except FormatError:
        return str(constant)


def is_constant(value: object, constant: ConstantLeaf) -> bool:
    try:
        text = ConstantLeaf.of(value).text
        if text == constant.text:
            return True
        # An enum that has moved is saved under its old name, which decoding still finds.
        return text == ConstantLeaf.of(constants.decode(json.loads(constant.text))).text
    except (ExportKitError, RecursionError):
        return False


def equality_is_exact(constant: object) -> bool:
    """Whether `==` tells this constant from others of its type. It does not for 0.0 or NaN."""
    kind = type(constant)
    is_device = (kind.__module__, kind.__name__) == ("torch", "device")
    return is_device or kind in (int, str) or (isinstance(constant, float) and abs(constant) > 0)


def has_type_of(value: object, node: ContainerNode) -> bool:
    if node.kind in ("sequence", "mapping"):
        return plain_name(classes.type_name(type(value))) == node.type
    return classes.has_type(value, node.type) and (node.kind == "record" or classes.is_node(value))


def open_custom(value: object, node: ContainerNode) -> list[Any] | None:
    """The children of a custom node, or None if its structure is not the recorded one."""
    if not has_type_of(value, node):
        return None
    children, context = classes.registry().open_node(value)
    if len(children) != len(node.children):
        return None
    if isinstance(node.context, Unsaved):
        return list(children) if context == node.context.value else None
    try:
        saved = json.dumps(classes.registry().saved_context(type(value), context))
    except (TypeError, ValueError):
        return None
    return list(children) if saved == node.context else None


def fields_of(value: object, node: ContainerNode) -> dict[Any, Any]:
    """The fields that a record has. Of a class that we did not register, only those of `node`."""
    if fields := classes.registered_fields(type(value)):
        return fields.read(value)
    items = value.items() if isinstance(value, Mapping) else ()
    found: dict[Any, Any] = {(key,): item for key, item in items}
    found |= {k: getattr(value, k) for k in node.keys if isinstance(k, str) and hasattr(value, k)}
    return {key: found[key] for key in node.keys if key in found}


def has_own_order(value: object) -> bool:
    """Whether torch flattens this record in the order in which its fields were set."""
    fields = classes.registered_fields(type(value))
    return fields is not None and fields.names is None


def record_opener(node: ContainerNode) -> Callable[[object], Iterable[Any]]:
    """A function that gives the children of a record, and raises if it is not such a record."""
    readers: dict[type, Callable[[object], Iterable[Any]]] = {}
    keys, key_set = node.keys, frozenset(node.keys)

    def in_own_order(read: Callable[[object], dict[Any, Any]], value: object) -> Iterable[Any]:
        found = read(value)
        if tuple(found) != keys:
            raise LookupError
        return found.values()

    def in_any_order(value: object) -> Iterable[Any]:
        found = fields_of(value, node)
        if found.keys() != key_set:
            raise LookupError
        return map(found.__getitem__, keys)

    def open_record(value: object) -> Iterable[Any]:
        cls = type(value)
        if cls not in readers:
            if not has_type_of(value, node):
                raise LookupError
            fields = classes.registered_fields(cls)
            declared = fields.names if fields else tuple(x for x in keys if isinstance(x, str))
            if fields and declared is None:
                readers[cls] = partial(in_own_order, fields.read)
            elif fields and fields.can_override:
                readers[cls] = in_any_order
            elif len(keys) > 1 and key_set == set(declared or ()):
                readers[cls] = attrgetter(*map(str, keys))
            else:
                readers[cls] = in_any_order
        return readers[cls](value)

    return open_record
