"""Tracing, saving and decomposing a program with an enum member as an input.

torch (2.10 to 2.16) cannot save such a program, nor trace it with dynamic shapes.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument

from exportkit._formats.notes import ENUM_INPUTS
from exportkit._torch import private_names


@functools.cache
def save_enums_as_constants() -> None:
    """From now on, save each enum input that we have noted as its int, or else as None.

    Decomposing also sees an `IntEnum` as its int. The program itself keeps the member, with which
    torch's own checks compare a call.
    """
    with private_names():
        from torch._export.serde.serialize import ExportedProgramSerializer

    serialize, decompose = ExportedProgramSerializer.serialize, ExportedProgram.run_decompositions

    @functools.wraps(serialize)
    def serialized(self: Any, program: ExportedProgram, *args: Any, **kwargs: Any) -> Any:
        with _as_constants(program, enum.Enum):
            return serialize(self, program, *args, **kwargs)

    @functools.wraps(decompose)
    def decomposed(program: ExportedProgram, *args: Any, **kwargs: Any) -> Any:
        with _as_constants(program, int):
            return decompose(program, *args, **kwargs)

    ExportedProgramSerializer.serialize = serialized  # type: ignore[method-assign,assignment]
    ExportedProgram.run_decompositions = decomposed  # type: ignore[method-assign]


@contextmanager
def enums_beside_dynamic_shapes() -> Iterator[None]:
    """Hide enum inputs while torch gathers the ranges of sizes, where it would raise for them."""
    with private_names():
        from torch.export import _trace

        gather = vars(_trace)["make_constraints"]

    def gathered(mode: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            for node in module.graph.find_nodes(op="placeholder"):
                if isinstance(member := node.meta.get("val"), enum.Enum):
                    stack.callback(node.meta.update, val=member)
                    node.meta["val"] = None
            return gather(mode, module, *args, **kwargs)

    with mock.patch.object(_trace, "make_constraints", gathered):
        yield


@contextmanager
def _as_constants(program: ExportedProgram, kind: type) -> Iterator[None]:
    """Replace each noted enum input that is also a `kind`, until the block ends."""
    with ExitStack() as stack:
        if ENUM_INPUTS in program.graph_module.meta.get("custom", {}):
            nodes = program.graph.find_nodes(op="placeholder")
            for node, spec in zip(nodes, program.graph_signature.input_specs, strict=True):
                member = node.meta.get("val")
                if isinstance(member, enum.Enum) and isinstance(member, kind):
                    stack.callback(node.meta.update, val=member)
                    stack.callback(setattr, spec, "arg", spec.arg)
                    node.meta["val"] = int(member) if isinstance(member, int) else None
                    spec.arg = ConstantArgument(node.name, node.meta["val"])
        yield
