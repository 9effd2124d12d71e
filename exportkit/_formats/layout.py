"""The pytree context of a registered class, and its saved form. Nothing here needs torch.

A *field* is an attribute or, in a class that is a mapping, an item. An attribute goes by its name,
and an item by its key in a tuple of one, so that `x.ids` and `x["ids"]` are told apart.
"""

from __future__ import annotations

import json
import keyword
import reprlib
from collections.abc import Hashable
from typing import Any, NamedTuple, TypeAlias

from exportkit._errors import FormatError
from exportkit._formats.constants import decode, describe, encode
from exportkit._stored import stored

VERSION = 2

FieldName: TypeAlias = str | tuple[Hashable]


def label(field: Hashable) -> Hashable:
    """The name of an attribute, or the key of an item."""
    return field[0] if isinstance(field, tuple) else field


def step_to(field: Hashable) -> str:
    """What follows an instance in the path of this field: `.ids` or `['ids']`."""
    return f"[{describe(encode(field[0]))}]" if isinstance(field, tuple) else f".{field}"


def is_field_name(field: object) -> bool:
    if isinstance(field, tuple):
        return len(field) == 1
    return isinstance(field, str) and field.isidentifier() and not keyword.iskeyword(field)


# Dynamo takes a context for a constant only if it is made of builtin containers.
@stored
class Layout(NamedTuple):
    """Which fields of one instance are children, and the values of the others.

    Two layouts are equal when they have the same children in the same order,
    and static values of the same types and values.

    Attributes:
        fields: All fields that are set, except the ignored ones.
        values: The value of each field that is part of the structure.
        needs_init: torch's registration saved this layout, and left out `init=False` fields that
            only `__init__` can supply. It is saved in torch's form again.
        is_own: The class declares no fields, so `fields` is this instance's own list and order.
        ignored_items: The items that the instance had, but that are no part of a program.
    """

    fields: tuple[FieldName, ...]
    values: dict[FieldName, Any]
    needs_init: bool = False
    is_own: bool = False
    ignored_items: tuple[FieldName, ...] = ()

    @property
    def children(self) -> tuple[FieldName, ...]:
        """The fields that hold the children, in order."""
        return tuple([name for name in self.fields if name not in self.values])

    @property
    def static(self) -> dict[FieldName, Any]:
        """`values`, each encoded by `constants.encode`."""
        return {name: encode(value) for name, value in self.values.items()}

    def saved(self) -> object:
        """The JSON data that a saved program holds, in the oldest format that can hold it."""
        if self.needs_init:
            return json.dumps([self.children, list(self.values)])
        if not self.is_own:
            return {"exportkit": 1, "children": list(self.children), "static": self.static}
        static = {name: {"static": data} for name, data in self.static.items()}
        entries = [_entry(name) | static.get(name, {}) for name in self.fields]
        entries += [_entry(name) | {"ignored": True} for name in self.ignored_items]
        return {"exportkit": 2, "fields": entries}

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Layout):
            return False
        return self is other or (
            self.children == other.children
            and self.values.keys() == other.values.keys()
            and all(_same(value, other.values[name]) for name, value in self.values.items())
        )

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self.children)

    def __repr__(self) -> str:
        static = [f"{label(name)}={describe(data)}" for name, data in self.static.items()]
        return f"({', '.join([*(str(label(name)) for name in self.children), *static])})"


def _entry(field: FieldName) -> dict[str, Any]:
    return {"key": encode(field[0])} if isinstance(field, tuple) else {"name": field}


def _same(first: object, second: object) -> bool:
    return first is second or json.dumps(encode(first)) == json.dumps(encode(second))


def read_saved(context: object) -> Layout | None:
    """The layout in the `context` of a saved pytree node, with its `values` still encoded.

    Reads our forms and that of `torch.export.register_dataclass`, and gives None for the context
    of any other kind of node. Raises `FormatError` if ours is damaged or too new.
    """
    if isinstance(context, str):
        return _read_torch_form(context)
    if not isinstance(context, dict) or "exportkit" not in context:
        return None
    layout = None
    match context:
        case {"exportkit": int(version)} if version > VERSION:
            raise FormatError(
                f"a class was saved in format {version}, but this exportkit reads up to "
                f"{VERSION}; upgrade exportkit"
            )
        case {"exportkit": 1, "children": list(children), "static": dict(static)}:
            layout = Layout((*children, *static), static)
        case {"exportkit": 2, "fields": list(entries)}:
            layout = _read_entries(entries)
    if layout is None or not _are_fields([*layout.fields, *layout.ignored_items]):
        raise FormatError(f"the saved fields of a class are damaged: {reprlib.repr(context)}")
    for data in layout.values.values():
        describe(data)  # Raises if the value is malformed.
    return layout


def _read_entries(entries: list[Any]) -> Layout | None:
    fields: list[FieldName] = []
    ignored: list[FieldName] = []
    static = {}
    for entry in entries:
        name: FieldName
        match entry:
            case {"name": str(name)}:
                pass
            case {"key": key}:
                name = (decode(key),)
            case _:
                return None
        if not _are_fields([name]):
            return None
        (ignored if entry.get("ignored") else fields).append(name)
        if "static" in entry:
            static[name] = entry["static"]
    return Layout(tuple(fields), static, is_own=True, ignored_items=tuple(ignored))


def _read_torch_form(context: str) -> Layout | None:
    try:
        data = json.loads(context)
    except ValueError:
        return None
    match data:
        case [list(children), list(nones)] if _are_fields([*children, *nones]):
            return Layout((*children, *nones), dict.fromkeys(nones))
    return None


def _are_fields(names: list[object]) -> bool:
    try:
        return len(set(filter(is_field_name, names))) == len(names)
    except TypeError:  # A key is a list or a dict.
        return False
