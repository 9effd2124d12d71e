"""Putting a program together from parts."""

from __future__ import annotations

import copy
from typing import Any

from torch.export import ExportedProgram

from exportkit._torch import private_names

with private_names():
    from torch._export.verifier import SpecViolationError

__all__ = ["SpecViolationError", "with_parts"]


def with_parts(program: ExportedProgram, **parts: Any) -> ExportedProgram:
    """A program that shares all but these parts, which are named like its properties.

    torch's constructor would rewrite the graph, and work the guards out again from a shape
    environment that a loaded program does not have.
    """
    result = copy.copy(program)
    vars(result).update({f"_{name}": part for name, part in parts.items()})
    return result
