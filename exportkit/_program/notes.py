"""A program's notes: the facts that we keep in `graph_module.meta["custom"]`, which torch saves."""

from collections.abc import Collection
from typing import Any

from torch.export import ExportedProgram


def notes_of(program: ExportedProgram) -> dict[str, Any]:
    return dict(program.graph_module.meta.get("custom", {}))


def add_note_(program: ExportedProgram, key: str, value: Any) -> None:
    # Programs that torch made from one another share this dictionary, so it is replaced.
    program.graph_module.meta["custom"] = {**notes_of(program), key: value}


def drop_notes_(program: ExportedProgram, keys: Collection[str]) -> None:
    notes = notes_of(program)
    if not notes.keys().isdisjoint(keys):
        program.graph_module.meta["custom"] = {k: v for k, v in notes.items() if k not in keys}
