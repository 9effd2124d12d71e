"""Finding the parameter, buffer or constant that a placeholder stands for.

Unlike `find_state`, they go by a node's name alone. Exporters call them with the nodes of copies
and partitions, and halfway through an edit of the signature.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec
from torch.fx import Node

from exportkit._program.state.lookup import spec_named


def is_param(program: ExportedProgram, node: Node) -> bool:
    """Whether the node is the placeholder of a parameter."""
    return _spec(program, node, InputKind.PARAMETER) is not None


def is_buffer(program: ExportedProgram, node: Node) -> bool:
    """Whether the node is the placeholder of a buffer, persistent or not."""
    return _spec(program, node, InputKind.BUFFER) is not None


def is_lifted_tensor_constant(program: ExportedProgram, node: Node) -> bool:
    """Whether the node is the placeholder of a constant tensor."""
    return _spec(program, node, InputKind.CONSTANT_TENSOR) is not None


def get_param(program: ExportedProgram, node: Node) -> torch.nn.Parameter | None:
    """The parameter that the node stands for, or None."""
    value: torch.nn.Parameter | None = _value(program, node, InputKind.PARAMETER)
    return value


def get_buffer(program: ExportedProgram, node: Node) -> torch.Tensor | None:
    """The buffer that the node stands for, or None."""
    value: torch.Tensor | None = _value(program, node, InputKind.BUFFER)
    return value


def get_lifted_tensor_constant(program: ExportedProgram, node: Node) -> torch.Tensor | None:
    """The constant tensor that the node stands for, or None."""
    value: torch.Tensor | None = _value(program, node, InputKind.CONSTANT_TENSOR)
    return value


def _value(program: ExportedProgram, node: Node, kind: InputKind) -> Any:
    spec = _spec(program, node, kind)
    if spec is None:
        return None
    transient = kind is InputKind.BUFFER and spec.persistent is False
    in_constants = transient or kind is InputKind.CONSTANT_TENSOR
    return (program.constants if in_constants else program.state_dict)[str(spec.target)]


def _spec(program: ExportedProgram, node: Node, kind: InputKind) -> InputSpec | None:
    spec = spec_named(program, node.name) if node.op == "placeholder" else None
    return spec if spec is not None and spec.kind is kind else None
