"""Names that are safe in a graph's generated code."""

from __future__ import annotations

import re
from collections.abc import Iterable

from exportkit._torch.node_names import is_reserved

# Locals and globals of generated code that fx does not reserve.
_GENERATED = {"self", "math", "operator"}


def is_usable(name: str) -> bool:
    """Whether generated code can have a variable of this name, and shadow nothing."""
    return name.isascii() and name.isidentifier() and not _is_shadowing(name)


def identifier(text: str) -> str:
    """`text` as an ASCII identifier, which may still be a keyword or in use."""
    name = re.sub(r"\W", "_", text, flags=re.ASCII)
    name = re.sub(r"^__+", "_", name)  # Python would mangle such a name inside a class.
    return name if name[:1].isidentifier() else f"_{name}"


class Namespace:
    """Hands out usable names, each once, in constant amortized time."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = set(taken)
        self._counts: dict[str, int] = {}

    def claim(self, wanted: str) -> str:
        """`wanted` as an identifier, with `_1`, `_2` and so on if it is reserved or taken."""
        name = base = identifier(wanted)
        while name in self._taken or _is_shadowing(name):
            self._counts[base] = self._counts.get(base, 0) + 1
            name = f"{base}_{self._counts[base]}"
        self._taken.add(name)
        return name


def _is_shadowing(name: str) -> bool:
    return name in _GENERATED or is_reserved(name)
