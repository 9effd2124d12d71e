"""The state accessors.

Unlike `find_state`, they go by a node's name alone. Exporters call them with the nodes of copies
and partitions, and halfway through an edit of the signature.
"""

from __future__ import annotations

from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec
from torch.fx import Node

# Where each name was last seen among a program's input specs. Every use checks it first.
_POSITIONS: WeakKeyDictionary[ExportedProgram, dict[str, int]] = WeakKeyDictionary()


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
    if node.op != "placeholder":
        return None
    specs, name = program.graph_signature.input_specs, node.name
    position = _POSITIONS.get(program, {}).get(name, len(specs))
    if position >= len(specs) or specs[position].arg.name != name:
        positions = _POSITIONS[program] = {spec.arg.name: i for i, spec in enumerate(specs)}
        if name not in positions:
            return None
        position = positions[name]
    return specs[position] if specs[position].kind is kind else None
