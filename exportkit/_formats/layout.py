"""The pytree context of a registered dataclass, and its saved form. Nothing here needs torch."""

from __future__ import annotations

import json
import reprlib
from typing import Any, NamedTuple

from exportkit._errors import FormatError
from exportkit._formats.constants import describe, encode
from exportkit._stored import stored

VERSION = 1


# Dynamo takes a context for a constant only if it is made of builtin containers.
@stored
class Layout(NamedTuple):
    """Which fields of one instance are children, and the values of the others.

    Two layouts are equal when they have the same children in the same order,
    and static values of the same types and values.

    Attributes:
        fields: The names of all fields that are set.
        values: The value of each field that is part of the structure.
        needs_init: torch's registration saved this layout, and left out `init=False` fields that
            only `__init__` can supply. It is saved in torch's form again.
    """

    fields: tuple[str, ...]
    values: dict[str, Any]
    needs_init: bool = False

    @property
    def children(self) -> tuple[str, ...]:
        """The names of the fields that hold the children, in order."""
        return tuple([name for name in self.fields if name not in self.values])

    @property
    def static(self) -> dict[str, Any]:
        """`values`, each encoded by `constants.encode`."""
        return {name: encode(value) for name, value in self.values.items()}

    def saved(self) -> object:
        """The JSON data that a saved program holds for this layout."""
        if self.needs_init:
            return json.dumps([self.children, list(self.values)])
        return {"exportkit": VERSION, "children": list(self.children), "static": self.static}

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
        static = [f"{name}={describe(data)}" for name, data in self.static.items()]
        return f"({', '.join([*self.children, *static])})"


def _same(first: object, second: object) -> bool:
    return first is second or json.dumps(encode(first)) == json.dumps(encode(second))


def read_saved(context: object) -> tuple[tuple[str, ...], dict[str, Any]] | None:
    """The child names and encoded static values in the `context` of a saved pytree node.

    Reads our form and that of `torch.export.register_dataclass`, and gives None for the context
    of any other kind of node. Raises `FormatError` if ours is damaged or too new.
    """
    if isinstance(context, str):
        return _read_torch_form(context)
    if not isinstance(context, dict) or "exportkit" not in context:
        return None
    match context:
        case {"exportkit": int(version)} if version > VERSION:
            raise FormatError(
                f"a dataclass was saved in format {version}, but this exportkit reads up to "
                f"{VERSION}; upgrade exportkit"
            )
        case {"exportkit": 1, "children": list(children), "static": dict(static)} if (
            _are_field_names([*children, *static])
        ):
            for data in static.values():
                describe(data)  # Raises if the value is malformed.
            return tuple(children), static
    raise FormatError(f"the saved fields of a dataclass are damaged: {reprlib.repr(context)}")


def _read_torch_form(context: str) -> tuple[tuple[str, ...], dict[str, Any]] | None:
    try:
        data = json.loads(context)
    except ValueError:
        return None
    match data:
        case [list(children), list(nones)] if _are_field_names([*children, *nones]):
            return tuple(children), dict.fromkeys(nones)
    return None


def _are_field_names(names: list[object]) -> bool:
    identifiers = {name for name in names if isinstance(name, str) and name.isidentifier()}
    return len(identifiers) == len(names)
