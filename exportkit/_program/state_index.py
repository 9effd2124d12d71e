"""Finding a placeholder's spec and ties in constant time, in a program that others may edit.

The index holds only hints. Each lookup checks the hints that it relies on against the program, and
builds the index again if one is wrong.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec, OutputKind
from torch.fx import Node

from exportkit._errors import GraphError
from exportkit._graph.mutation import MutationFinder
from exportkit._graph.walk import is_erased, placeholders
from exportkit._torch.storage import storage_key

STATE_MUTATIONS = (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION)
_STATELESS = (InputKind.USER_INPUT, InputKind.TOKEN)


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
    raise GraphError(f"the program has no value for '{spec.target}' in state_dict or constants")


def look_up(program: ExportedProgram, node: Node) -> tuple[InputSpec, bool]:
    """A placeholder's spec, and whether it is state that the program may mutate."""
    index = _INDEXES.get(program)
    if index is None or not index.is_current(program, node):
        index = _INDEXES[program] = _Index(program)
    position = index.entries[node].position
    return program.graph_signature.input_specs[position], index.is_mutated(program, node)


def look_up_all(program: ExportedProgram) -> list[tuple[Node, InputSpec, bool]]:
    """Every placeholder, with what `look_up` gives for it, in linear time."""
    index = _INDEXES[program] = _Index(program)
    pairs = zip(index.entries.values(), program.graph_signature.input_specs, strict=True)
    return [(entry.node, spec, entry.storage in index.mutated) for entry, spec in pairs]


@dataclass(frozen=True)
class _Entry:
    node: Node
    position: int
    target: str | None
    storage: int | None


class _Index:
    def __init__(self, program: ExportedProgram) -> None:
        self.entries = {
            node: _Entry(node, position, spec.target, _storage(program, spec))
            for position, (node, spec) in enumerate(input_specs(program).items())
        }
        self._ties: dict[int | None, list[_Entry]] = defaultdict(list)
        for entry in self.entries.values():
            if entry.storage is not None:
                self._ties[entry.storage].append(entry)
        self._finder = MutationFinder()
        updated = _updated(program)
        self.mutated = {key for key, ties in self._ties.items() if self._any_mutated(ties, updated)}
        # Tying mutated state to a weight changes the answer for that weight, though nothing of
        # its own has changed. So every lookup checks that the mutated values are the same ones.
        self._watched = [str(entry.target) for key in self.mutated for entry in self._ties[key]]
        self._identities = self._watched_identities(program)

    def is_current(self, program: ExportedProgram, node: Node) -> bool:
        entry = self.entries.get(node)
        return (
            entry is not None
            and len(program.graph_signature.input_specs) == len(self.entries)
            and all(_holds(program, tied) for tied in self._ties[entry.storage] or [entry])
            and self._watched_identities(program) == self._identities
        )

    def is_mutated(self, program: ExportedProgram, node: Node) -> bool:
        return self._any_mutated(self._ties[self.entries[node].storage], _updated(program))

    def _any_mutated(self, ties: list[_Entry], updated: set[str | None]) -> bool:
        return any(tied.target in updated or self._finder.is_mutated(tied.node) for tied in ties)

    def _watched_identities(self, program: ExportedProgram) -> list[int]:
        saved, constants = program.state_dict, program.constants
        return list(map(id, map(saved.get, self._watched, map(constants.get, self._watched))))


_INDEXES: WeakKeyDictionary[ExportedProgram, _Index] = WeakKeyDictionary()


def _holds(program: ExportedProgram, entry: _Entry) -> bool:
    spec = program.graph_signature.input_specs[entry.position]
    return (
        _describes(spec, entry.node)
        and not is_erased(entry.node)
        and (spec.target, _storage(program, spec)) == (entry.target, entry.storage)
    )


def _describes(spec: InputSpec, node: Node) -> bool:
    return spec.arg.name in (node.name, node.target, "")


def _storage(program: ExportedProgram, spec: InputSpec) -> int | None:
    return None if spec.kind in _STATELESS else storage_key(value_of(program, spec))


def _updated(program: ExportedProgram) -> set[str | None]:
    specs = program.graph_signature.output_specs
    return {spec.target for spec in specs if spec.kind in STATE_MUTATIONS}
