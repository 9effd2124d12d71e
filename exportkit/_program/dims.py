"""The names of a program's `Dim`s, which torch drops when it saves a program."""

from collections.abc import Iterator

import torch
from torch.export import ExportedProgram

from exportkit._formats.notes import DIM_NAMES
from exportkit._torch.shapes.symbols import traced_dim_names


def dim_names(program: ExportedProgram) -> dict[str, str]:
    """Symbol name -> `Dim` name, from the trace or from what `record_dim_names_` stored."""
    size = next(_dynamic_sizes(program), None)
    traced = {} if size is None else traced_dim_names(size)
    return {**traced, **program.graph_module.meta.get("custom", {}).get(DIM_NAMES, {})}


def record_dim_names_(program: ExportedProgram) -> None:
    """Store the `Dim` names where stock save and load keep them."""
    if names := dim_names(program):
        meta = program.graph_module.meta
        # Programs made from one another share the inner dictionary, so it is replaced.
        meta["custom"] = {**meta.get("custom", {}), DIM_NAMES: names}


def _dynamic_sizes(program: ExportedProgram) -> Iterator[torch.SymInt]:
    for node in program.graph.find_nodes(op="placeholder"):
        value = node.meta.get("val")
        sizes = value.shape if isinstance(value, torch.Tensor) else (value,)
        yield from (size for size in sizes if isinstance(size, torch.SymInt))
