"""How constants and keys are written in JSON, and how a client's values read in a message."""

from __future__ import annotations

import enum
from typing import Any

from exportkit._contract.spec import ConstantLeaf, ContainerNode, SpecNode
from exportkit._text import clipped, counted, torch_name


def json_form(value: Any) -> Any:
    """A constant as JSON has it. An enum member, a dtype and the like go by their names."""
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, type):
        return value.__name__
    if isinstance(value, tuple | list):
        return list(map(json_form, value))
    if isinstance(value, dict):
        return {json_key(key): json_form(item) for key, item in value.items()}
    return value if isinstance(value, int | float | str | None) else torch_name(value)


def json_key(key: Any) -> str:
    form = json_form(key)
    return (
        {True: "true", False: "false", None: "null"}[form]
        if isinstance(form, bool | None)
        else str(form)
    )


def is_same_json(given: Any, wanted: Any) -> bool:
    """JSON has one type for 2 and 2.0, and another for true."""
    if isinstance(wanted, list):
        fits = isinstance(given, list | tuple) and len(given) == len(wanted)
        return fits and all(map(is_same_json, given, wanted))
    if isinstance(wanted, dict):
        fits = isinstance(given, dict) and given.keys() == wanted.keys()
        return fits and all(is_same_json(given[key], wanted[key]) for key in wanted)
    is_plain = isinstance(given, int | float | str | None)
    return (
        is_plain and isinstance(given, bool) == isinstance(wanted, bool) and bool(given == wanted)
    )


def is_optional(node: SpecNode) -> bool:
    """Whether a request may leave it out, since it holds nothing but constants."""
    if isinstance(node, ContainerNode):
        return all(map(is_optional, node.children))
    return isinstance(node, ConstantLeaf)


def shown(value: object) -> str:
    """It is short and quick to make, whatever was sent."""
    if isinstance(value, int) and value.bit_length() > 256:
        return "a huge number"
    if isinstance(value, str):
        return clipped(ascii(value[:80]) if not value[:80].isprintable() else repr(value[:80]))
    if isinstance(value, list | tuple | dict):
        return f"a {type(value).__name__} of {counted(len(value), 'item')}"
    if value is None:
        return "null"
    return repr(value) if isinstance(value, int | float | complex) else f"a {type(value).__name__}"
