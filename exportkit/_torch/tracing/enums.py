"""Saving a program that has an enum member as an input, which torch 2.13 cannot do."""

from __future__ import annotations

import enum
import functools
from contextlib import ExitStack
from typing import Any

from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument

from exportkit._formats.notes import ENUM_INPUTS
from exportkit._torch import private_names


@functools.cache
def save_enums_as_constants() -> None:
    """From now on, save each enum input that we have noted as its int, or else as None.

    The program itself keeps the member, with which torch's own checks compare a call.
    """
    with private_names():
        from torch._export.serde.serialize import ExportedProgramSerializer

    serialize = ExportedProgramSerializer.serialize

    @functools.wraps(serialize)
    def with_constants(self: Any, program: ExportedProgram, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            if ENUM_INPUTS in program.graph_module.meta.get("custom", {}):
                nodes = program.graph.find_nodes(op="placeholder")
                for node, spec in zip(nodes, program.graph_signature.input_specs, strict=True):
                    if isinstance(member := node.meta.get("val"), enum.Enum):
                        stack.callback(node.meta.update, val=member)
                        stack.callback(setattr, spec, "arg", spec.arg)
                        node.meta["val"] = int(member) if isinstance(member, int) else None
                        spec.arg = ConstantArgument(node.name, node.meta["val"])
            return serialize(self, program, *args, **kwargs)

    ExportedProgramSerializer.serialize = with_constants  # type: ignore[method-assign,assignment]
