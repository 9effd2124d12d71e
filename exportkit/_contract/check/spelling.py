"""Calls that mean the same but are spelled differently: keyword for position, list for tuple."""

from __future__ import annotations

import collections
import copy
import operator
from collections.abc import Collection, Mapping
from typing import Any

from exportkit._contract.check import classes, matching
from exportkit._contract.spec import (
    MAX_VALUES,
    ContainerNode,
    Spec,
    SpecNode,
    argument_path,
    positional_order,
)
from exportkit._contract.text import describe
from exportkit._formats.type_names import DICT, LIST, TUPLE
from exportkit._pytree.binding import Binding
from exportkit._text import counted, listed

Call = tuple[tuple[Any, ...], dict[str, Any]]

BUILDERS: dict[str, Any] = {
    TUPLE: tuple,
    LIST: list,
    DICT: dict,
    "collections.deque": collections.deque,
    "collections.OrderedDict": collections.OrderedDict,
    "collections.defaultdict": lambda items: collections.defaultdict(None, items),
}


def bind_arguments(
    spec: Spec, args: tuple[Any, ...], kwargs: dict[str, Any], optional: Collection[str] = ()
) -> Binding:
    """Match a call's arguments to parameters, as Python does. The `optional` may be missing."""
    binding = Binding(argument_path)
    order = positional_order(spec)
    if len(args) > len(order):
        binding.add_problem("", len(order), len(args), _too_many(spec, len(order), len(args)))
    if len(kwargs) > MAX_VALUES:
        message = f"got {len(kwargs):,} keyword arguments, but the limit is {MAX_VALUES:,}"
        binding.add_problem("", MAX_VALUES, len(kwargs), message)
        return binding
    expected = {argument.name: argument.value for argument in spec.arguments}
    known = {name: None for name in (*order, *expected) if name in expected}
    given = [*zip(order, args, strict=False), *kwargs.items()]
    required = [name for name in expected if name not in optional]
    binding.match(given, known, required, lambda name: describe(expected[name]))
    return binding


def _too_many(spec: Spec, most: int, given: int) -> str:
    message = f"got {counted(given, 'positional argument')}, but the program takes {most}"
    order = positional_order(spec)
    keywords = [a.name for a in spec.arguments if a.keyword and a.name not in order]
    return f"{message}; pass {listed(keywords)} by keyword" if keywords else message


def respell(spec: Spec, given: dict[str, Any]) -> Call:
    """A call with these arguments, spelled as the program was exported. Nothing is changed."""
    spelled = [(a, _respell(a.value, given[a.name], spec.strict)) for a in spec.arguments]
    return (
        tuple(value for argument, value in spelled if not argument.keyword),
        {argument.name: value for argument, value in spelled if argument.keyword},
    )


def can_be_respelled(value: object, node: ContainerNode) -> bool:
    if node.kind == "sequence":
        return isinstance(value, tuple | list | collections.deque)
    return node.kind == "mapping" and isinstance(value, Mapping)


def _respell(node: SpecNode, value: Any, strict: bool) -> Any:
    """The value with its containers as exported, or as it is where it does not fit."""
    if not isinstance(node, ContainerNode):
        return value
    old = children_of(node, value)
    if old is None:
        return value
    new = [_respell(child, item, strict) for child, item in zip(node.children, old, strict=True)]
    reordered = node.kind == "mapping" and tuple(value) != node.keys
    if matching.has_own_order(value):
        reordered = tuple(matching.fields_of(value, node)) != node.keys
    if matching.has_type_of(value, node) and not reordered and all(map(operator.is_, old, new)):
        return value
    by_key = dict(zip(node.keys, new, strict=True))
    if node.kind == "mapping":
        # Under `strict` the caller's order stays, for the check to refuse.
        return BUILDERS[node.type]((key, by_key[key]) for key in (value if strict else node.keys))
    if node.kind == "sequence":
        return BUILDERS[node.type](new)
    if node.kind == "custom":
        nodes = classes.registry()
        return nodes.close_node(type(value), new, nodes.open_node(value)[1])
    return _replace_fields(value, by_key)


def children_of(node: ContainerNode, value: Any) -> list[Any] | None:
    """The children in the order of the spec, or None if the value is no such container."""
    if node.kind == "custom":
        return matching.open_custom(value, node)
    if node.kind == "record":
        if not matching.has_type_of(value, node):
            return None
        fields = matching.fields_of(value, node)
        return [fields[key] for key in node.keys] if fields.keys() == set(node.keys) else None
    if not can_be_respelled(value, node) or len(value) != len(node.keys):
        return None
    if node.kind == "sequence":
        return list(value)
    return [value[key] for key in node.keys] if all(key in value for key in node.keys) else None


def _replace_fields(record: Any, fields: dict[Any, Any]) -> Any:
    registered = classes.registered_fields(type(record))
    if registered and (registered.names is None or isinstance(record, tuple)):
        own = registered.storage.read(record)  # It has the ignored fields too.
        return registered.storage.build(fields | {k: v for k, v in own.items() if k not in fields})
    if isinstance(record, tuple):
        return tuple.__new__(type(record), fields.values())
    record = copy.copy(record)
    for name, value in fields.items():
        object.__setattr__(record, name, value)  # The dataclass may be frozen.
    return record
