"""The pytree context of a registered dataclass, and its saved form. Nothing here needs torch."""

from __future__ import annotations

import json
import reprlib
from collections.abc import Iterable, Mapping
from typing import Any

from exportkit._errors import FormatError
from exportkit._pytree.constants import describe

VERSION = 1


class Layout:
    """Which fields of one instance are children, and the values of the others.

    Layouts are immutable, and equal when their static values have the same types and values.

    Attributes:
        children: The names of the fields that hold the children, in order.
        static: The encoded value (see `constants`) of each field that is part of the structure.
    """

    def __init__(self, children: Iterable[str], static: Mapping[str, Any]) -> None:
        self.children = tuple(children)
        self.static: Mapping[str, Any] = dict(static)
        self._identity = json.dumps([self.children, self.static], sort_keys=True)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Layout) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    def __repr__(self) -> str:
        static = [f"{name}={describe(data)}" for name, data in self.static.items()]
        return f"({', '.join([*self.children, *static])})"

    def saved(self) -> dict[str, Any]:
        """The JSON data that a saved program holds for this layout."""
        return {"exportkit": VERSION, "children": list(self.children), "static": dict(self.static)}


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
