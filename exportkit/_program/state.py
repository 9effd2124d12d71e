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
from exportkit._graph.effects import Memory
from exportkit._graph.walk import placeholders
from exportkit._torch.storage import storage_key

Kind = Literal["parameter", "buffer", "constant", "object"]

KINDS: dict[InputKind, Kind] = {
    InputKind.PARAMETER: "parameter",
    InputKind.BUFFER: "buffer",
    InputKind.CONSTANT_TENSOR: "constant",
    InputKind.CUSTOM_OBJ: "object",
}
_STATE_MUTATIONS = (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION)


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

    Example:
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
    if node.graph is not program.graph:
        raise GraphError(f"node '{node.name}' is not in this program's graph")
    return next((state for state in named_state(program).values() if state.node is node), None)


def named_state(program: ExportedProgram) -> dict[str, State]:
    """Return all of a program's state by qualified name, in the order of the placeholders.

    Example:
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
    memory = memory_of(program)
    states = (
        _state(program, node, spec, memory.is_written(node))
        for node, spec in state_specs(program).items()
    )
    return {state.name: state for state in states}


def memory_of(program: ExportedProgram) -> Memory:
    """The `Memory` of a program's graph, which knows tied state and mutation outputs.

    User inputs are taken to share memory with nothing else that the program is given.
    """
    specs = state_specs(program)
    ties = defaultdict(list)
    for node, spec in specs.items():
        ties[storage_key(value_of(program, spec))].append(node)
    results = program.graph_signature.output_specs
    states = {spec.target for spec in results if spec.kind in _STATE_MUTATIONS}
    inputs = {spec.target for spec in results if spec.kind is OutputKind.USER_INPUT_MUTATION}
    written = [node for node, spec in specs.items() if spec.target in states]
    written += [node for node in placeholders(program.graph) if node.name in inputs]
    return Memory(program.graph, shared=ties.values(), written=written)


def state_specs(program: ExportedProgram) -> dict[Node, InputSpec]:
    """The spec of each state placeholder, in order. It reads no other node."""
    return {node: spec for node, spec in input_specs(program).items() if spec.kind in KINDS}


def input_specs(program: ExportedProgram) -> dict[Node, InputSpec]:
    """The spec of each placeholder, in order."""
    nodes, specs = placeholders(program.graph), program.graph_signature.input_specs
    if len(nodes) != len(specs) or not all(map(_describes, specs, nodes)):
        raise GraphError(
            "the program's signature does not match its placeholders. Call sync_signature_ first."
        )
    return dict(zip(nodes, specs, strict=True))


def value_of(program: ExportedProgram, spec: InputSpec) -> Any:
    """The tensor or object that a state spec names."""
    for values in (program.state_dict, program.constants):
        if spec.target in values:
            return values[spec.target]
    raise GraphError(f"the program has no value for its {KINDS[spec.kind]} '{spec.target}'")


def describe(value: object) -> str:
    """A tensor's dtype and shape, or the type of anything else."""
    if isinstance(value, torch.Tensor):
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
    return type(value).__name__


def _describes(spec: InputSpec, node: Node) -> bool:
    return spec.arg.name in (node.name, node.target, "")


def _state(program: ExportedProgram, node: Node, spec: InputSpec, mutated: bool) -> State:
    name = str(spec.target)
    value = value_of(program, spec)
    return State(KINDS[spec.kind], name, node, value, mutated, name in program.state_dict)
