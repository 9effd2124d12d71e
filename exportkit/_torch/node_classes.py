"""Making pytree nodes from the names and contexts that torch saves. No module is imported."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any

from exportkit._torch.nodes import type_name
from exportkit._torch.pytree import pytree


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
