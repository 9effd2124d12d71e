"""The names of a program's `Dim`s. torch drops them on saving, so we store them as a note."""

from collections.abc import Iterator

import torch
from torch.export import ExportedProgram

from exportkit._formats.notes import DIM_NAMES
from exportkit._program.notes import add_note_, notes_of
from exportkit._torch.shapes.symbols import traced_dim_names


def dim_names(program: ExportedProgram) -> dict[str, str]:
    """The `Dim` name of each symbol, from the trace or from what `record_dim_names_` stored."""
    size = next(_dynamic_sizes(program), None)
    traced = {} if size is None else traced_dim_names(size)
    return {**traced, **notes_of(program).get(DIM_NAMES, {})}


def record_dim_names_(program: ExportedProgram) -> None:
    """Store the `Dim` names in a note, which `torch.export.save` and `load` keep."""
    if names := dim_names(program):
        add_note_(program, DIM_NAMES, names)


def _dynamic_sizes(program: ExportedProgram) -> Iterator[torch.SymInt]:
    for node in program.graph.find_nodes(op="placeholder"):
        value = node.meta.get("val")
        sizes = value.shape if isinstance(value, torch.Tensor) else (value,)
        yield from (size for size in sizes if isinstance(size, torch.SymInt))
