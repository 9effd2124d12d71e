"""Looking up a program's parameters, buffers, constants and custom objects."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec, OutputKind
from torch.fx import Node

from exportkit._errors import GraphError
from exportkit._graph.effects.memory import Memory
from exportkit._graph.walk import is_erased, placeholders
from exportkit._program.state.index import (
    STATE_MUTATIONS,
    input_specs,
    look_up,
    look_up_all,
    value_of,
)
from exportkit._torch.storage import storage_key

__all__ = [
    "KINDS",
    "Kind",
    "State",
    "describe",
    "find_state",
    "input_specs",
    "memory_of",
    "named_state",
    "state_specs",
    "value_of",
]

Kind = Literal["parameter", "buffer", "constant", "object"]

KINDS: dict[InputKind, Kind] = {
    InputKind.PARAMETER: "parameter",
    InputKind.BUFFER: "buffer",
    InputKind.CONSTANT_TENSOR: "constant",
    InputKind.CUSTOM_OBJ: "object",
}


@dataclass(frozen=True, eq=False)
class State:
    """A value that a program holds, as it was when it was looked up.

    Attributes:
        kind: `"parameter"`, `"buffer"`, `"constant"` or `"object"`.
        name: The qualified name, such as `"layers.0.weight"`.
        node: The placeholder that stands for it in the graph.
        value: The tensor or custom object itself, not a copy.
        mutated: Whether running the program may change it: in place, through a view or a tied
            name, or through a mutation output. An op whose effects are unknown counts.
        persistent: Whether it is in `state_dict`. The rest are in `constants`.
    """

    kind: Kind
    name: str
    node: Node
    value: Any = field(repr=False)
    mutated: bool
    persistent: bool

    def __str__(self) -> str:
        notes = ["mutated"] if self.mutated else []
        if self.kind == "buffer" and not self.persistent:
            notes.append("not persistent")
        return ", ".join([f"{self.kind} {self.name}: {describe(self.value)}", *notes])


def find_state(program: ExportedProgram, node: Node) -> State | None:
    """Return the state that a node stands for, or None if it is not a state placeholder.

    Examples:
        >>> program = torch.export.export(torch.nn.Linear(2, 3), (torch.ones(2),))
        >>> for node in program.graph.find_nodes(op="placeholder"):
        ...     print(ek.find_state(program, node))
        parameter weight: float32[3, 2]
        parameter bias: float32[3]
        None

    Args:
        program: The program.
        node: A node of its top-level graph.

    Returns:
        The state, or None.

    Raises:
        GraphError: The node belongs to another graph, or the signature does not know it.
    """
    if not isinstance(node, Node):
        raise TypeError(f"expected a node, got {node!r}. To look up a name, use named_state.")
    if node.graph is not program.graph or is_erased(node):
        raise GraphError(
            f"node '{node.name}' is not in this program's top-level graph: it was erased, or "
            "belongs to a subgraph, a copy or another program."
        )
    if node.op != "placeholder":
        return None
    return _state(program, node, *look_up(program, node))


def named_state(program: ExportedProgram) -> dict[str, State]:
    """Return all of a program's state by qualified name, in the order of the placeholders.

    Examples:
        >>> program = torch.export.export(torch.nn.BatchNorm1d(2), (torch.ones(4, 2),))
        >>> [name for name, state in ek.named_state(program).items() if state.mutated]
        ['running_mean', 'running_var', 'num_batches_tracked']

    Args:
        program: The program.

    Returns:
        A new dictionary. Tied weights have an entry for each name that has a placeholder.

    Raises:
        GraphError: The signature is out of step with the graph.
    """
    states = (_state(program, node, spec, mutated) for node, spec, mutated in look_up_all(program))
    return {state.name: state for state in states if state is not None}


def memory_of(program: ExportedProgram) -> Memory:
    """The `Memory` of a program's graph, which knows tied state and mutation outputs.

    User inputs are taken to share memory with nothing else that the program is given.
    """
    specs = state_specs(program)
    ties = defaultdict(list)
    for node, spec in specs.items():
        ties[storage_key(value_of(program, spec))].append(node)
    results = program.graph_signature.output_specs
    states = {spec.target for spec in results if spec.kind in STATE_MUTATIONS}
    inputs = {spec.target for spec in results if spec.kind is OutputKind.USER_INPUT_MUTATION}
    written = [node for node, spec in specs.items() if spec.target in states]
    written += [node for node in placeholders(program.graph) if node.name in inputs]
    return Memory(program.graph, shared=ties.values(), written=written)


def state_specs(program: ExportedProgram) -> dict[Node, InputSpec]:
    """The spec of each state placeholder, in order. It reads no other node."""
    return {node: spec for node, spec in input_specs(program).items() if spec.kind in KINDS}


def describe(value: object) -> str:
    """A tensor's dtype and shape, or the type of anything else."""
    if isinstance(value, torch.Tensor):
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
    return type(value).__name__


def _state(program: ExportedProgram, node: Node, spec: InputSpec, mutated: bool) -> State | None:
    if spec.kind not in KINDS:
        return None
    name, value = str(spec.target), value_of(program, spec)
    return State(KINDS[spec.kind], name, node, value, mutated, name in program.state_dict)
