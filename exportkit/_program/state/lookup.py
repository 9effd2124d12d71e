"""Looking up a program's state, and whether running the program changes it.

Each value is in `state_dict` or `constants` under its qualified name, and a spec in the signature
links that name to a placeholder. Two names are tied when their values share memory.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, Literal
from weakref import WeakKeyDictionary

from torch.export import ExportedProgram
from torch.export.graph_signature import ExportGraphSignature, InputKind, InputSpec, OutputKind
from torch.fx import Graph, Node

from exportkit._errors import GraphError, require_type
from exportkit._graph.effects.memory import Memory, is_written_via_views
from exportkit._graph.walk import is_erased, placeholders
from exportkit._text import type_of
from exportkit._torch.storage import is_tied, storage_key

Kind = Literal["parameter", "buffer", "constant", "object"]

KINDS: dict[InputKind, Kind] = {
    InputKind.PARAMETER: "parameter",
    InputKind.BUFFER: "buffer",
    InputKind.CONSTANT_TENSOR: "constant",
    InputKind.CUSTOM_OBJ: "object",
}
STATE_MUTATIONS = (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION)
MUTATIONS = (*STATE_MUTATIONS, OutputKind.USER_INPUT_MUTATION)

# The position at which `spec_named` last saw each name among a program's input specs. It checks
# the position before it trusts it, so an edit of the program cannot make its answer wrong.
_POSITIONS: WeakKeyDictionary[ExportedProgram, dict[str, int]] = WeakKeyDictionary()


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
        return ", ".join([f"{self.kind} {self.name}: {type_of(self.value)}", *notes])


def find_state(program: ExportedProgram, node: Node) -> State | None:
    """Return the state that a node stands for, or None if it is not a state placeholder.

    Examples:
        >>> program = torch.export.export(torch.nn.Linear(2, 3), (torch.ones(2),))
        >>> for node in program.graph.find_nodes(op="placeholder"):
        ...     print(ek.find_state(program, node))
        parameter weight: f32[3, 2]
        parameter bias: f32[3]
        None

    Args:
        program: The program.
        node: A node of its top-level graph.

    Returns:
        The state, or None.

    Raises:
        GraphError: The node belongs to another graph, or the signature does not know it.
    """
    require_type("program", program, ExportedProgram)
    require_type("node", node, Node, advice="to look up a name, use named_state")
    require_own_node(program.graph, node)
    if node.op != "placeholder":
        return None
    spec = spec_named(program, node.name) or input_specs(program)[node]
    if spec.kind not in KINDS:
        return None
    return _state(program, node, spec, _is_mutated(program, node, spec))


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
    specs, memory = state_specs(program), memory_of(program)
    states = (
        _state(program, node, spec, memory.is_written(node) and _is_mutated(program, node, spec))
        for node, spec in specs.items()
    )
    return {state.name: state for state in states}


def require_own_node(graph: Graph, node: Node) -> None:
    """Raise `GraphError` unless the node is in `graph`, which is a program's top-level graph."""
    if node.graph is not graph or is_erased(node):
        raise GraphError(
            f"node '{node.name}' is not in this program's top-level graph: it was erased, or "
            "belongs to a subgraph, a copy or another program."
        )


def user_inputs(graph: Graph, signature: ExportGraphSignature) -> dict[Node, InputSpec]:
    """The placeholder and the spec of each user input, in order."""
    pairs = zip(placeholders(graph), signature.input_specs, strict=True)
    return {node: spec for node, spec in pairs if spec.kind is InputKind.USER_INPUT}


def memory_of(program: ExportedProgram, *, inputs_may_alias: bool = False) -> Memory:
    """The alias analysis of a program's graph, with its tied state and its mutation outputs.

    It assumes that a user input shares memory with no state, and by default with no other input.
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
    given = [n for n in placeholders(program.graph) if inputs_may_alias and n not in specs]
    return Memory(program.graph, shared=[*ties.values(), given], written=written)


def input_specs(program: ExportedProgram) -> dict[Node, InputSpec]:
    """The spec of each placeholder, in order. Raises `GraphError` if the two do not match."""
    require_type("program", program, ExportedProgram)
    nodes, specs = placeholders(program.graph), program.graph_signature.input_specs
    if len(nodes) != len(specs) or any(
        spec.arg.name not in (node.name, node.target, "")
        for spec, node in zip(specs, nodes, strict=True)
    ):
        raise GraphError(
            "the program's signature does not match its placeholders. Call sync_signature_ first."
        )
    return dict(zip(nodes, specs, strict=True))


def value_of(program: ExportedProgram, spec: InputSpec) -> Any:
    """The tensor or object that a state spec names."""
    for values in (program.state_dict, program.constants):
        if spec.target in values:
            return values[spec.target]
    raise GraphError(f"the program has no value for '{spec.target}' in state_dict or constants")


def values_of(program: ExportedProgram) -> dict[str, Any]:
    """All state by name. After a strict export, some of these names have no placeholder."""
    return {**program.constants, **program.state_dict}


def has_ties(program: ExportedProgram, value: object) -> bool:
    """Whether one of the program's values shares its memory with another of them."""
    return is_tied(value, program.state_dict.values(), program.constants.values())


def spec_named(program: ExportedProgram, name: str) -> InputSpec | None:
    """The spec of the placeholder with this name, in constant time if it has not moved."""
    specs: list[InputSpec] = program.graph_signature.input_specs
    position = _POSITIONS.get(program, {}).get(name, len(specs))
    if position >= len(specs) or specs[position].arg.name != name:
        positions = _POSITIONS[program] = {spec.arg.name: i for i, spec in enumerate(specs)}
        return specs[positions[name]] if name in positions else None
    return specs[position]


def state_specs(program: ExportedProgram) -> dict[Node, InputSpec]:
    """The spec of each state placeholder, in order. It is quick, as it reads no call."""
    return {node: spec for node, spec in input_specs(program).items() if spec.kind in KINDS}


def _is_mutated(program: ExportedProgram, node: Node, spec: InputSpec) -> bool:
    """Whether a run may change this state, under its own name or one that is tied to it."""
    if _is_written_by_name(program, node, spec):
        return True
    value = value_of(program, spec)
    if not has_ties(program, value):
        return False
    return any(
        _is_written_by_name(program, other, its_spec)
        for other, its_spec in state_specs(program).items()
        if storage_key(value_of(program, its_spec)) == storage_key(value)
    )


def _is_written_by_name(program: ExportedProgram, node: Node, spec: InputSpec) -> bool:
    results = program.graph_signature.output_specs
    updates = (result for result in results if result.kind in STATE_MUTATIONS)
    return any(update.target == spec.target for update in updates) or is_written_via_views(node)


def _state(program: ExportedProgram, node: Node, spec: InputSpec, mutated: bool) -> State:
    name, value = str(spec.target), value_of(program, spec)
    return State(KINDS[spec.kind], name, node, value, mutated, name in program.state_dict)
