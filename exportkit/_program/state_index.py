"""Finding a placeholder's spec and ties in constant time, in a program that others may edit.

The index holds only hints. Each lookup checks the hints that it relies on against the program, and
builds the index again if one is wrong. Whether state is mutated is read afresh from its uses.

A "no" cannot be checked from one entry, because any other name may have been tied to it and then
written. So it also takes a quick pass over the outputs and over the identities of the values, and
counts the tensors on the weight's storage, to which `other.data = weight.data` adds one.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec, OutputKind, OutputSpec
from torch.fx import Node

from exportkit._errors import GraphError
from exportkit._graph.mutation import MutationFinder
from exportkit._graph.walk import is_erased, placeholders
from exportkit._torch.storage import storage_key, storage_use_count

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
    mutated = None if index is None else index.is_mutated(program, node)
    if index is None or mutated is None:
        index = _INDEXES[program] = _Index(program)
        mutated = index.entries[node].storage in index.mutated
    return program.graph_signature.input_specs[index.entries[node].position], mutated


def forget_index_(program: ExportedProgram) -> None:
    """Drop the hints, after an edit that may have tied or untied names."""
    _INDEXES.pop(program, None)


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
        self._updates = {
            spec.target: position
            for position, spec in enumerate(program.graph_signature.output_specs)
            if spec.kind in STATE_MUTATIONS
        }
        self.mutated = {key for key, ties in self._ties.items() if self._is_written(program, ties)}
        self._identities = _identities(program)
        self._tensor_counts = {key: self._count_tensors(program, key) for key in self._ties}

    def is_mutated(self, program: ExportedProgram, node: Node) -> bool | None:
        """Whether a placeholder is mutated state, or None if a hint is out of date."""
        entry = self.entries.get(node)
        if entry is None or len(program.graph_signature.input_specs) != len(self.entries):
            return None
        ties = self._ties.get(entry.storage, [])
        if not all(_holds(program, tied) for tied in ties or [entry]):
            return None
        if self._is_written(program, ties):
            return True
        if ties and (self._is_newly_updated(program, ties) or self._may_be_retied(program, entry)):
            return None
        return False

    def _is_written(self, program: ExportedProgram, ties: list[_Entry]) -> bool:
        return any(self._is_updated(program, e) or self._finder.is_mutated(e.node) for e in ties)

    def _is_updated(self, program: ExportedProgram, entry: _Entry) -> bool:
        specs = program.graph_signature.output_specs
        position = self._updates.get(entry.target, len(specs))
        return any(_updates(spec, entry) for spec in specs[position : position + 1])

    def _is_newly_updated(self, program: ExportedProgram, ties: list[_Entry]) -> bool:
        specs = program.graph_signature.output_specs
        targets = [spec.target for spec in specs]
        named = [entry for entry in ties if entry.target in targets]
        return any(_updates(spec, entry) for entry in named for spec in specs)

    def _may_be_retied(self, program: ExportedProgram, entry: _Entry) -> bool:
        """Whether another name may have come to share this entry's memory."""
        if _identities(program) != self._identities:
            return True
        count = self._count_tensors(program, entry.storage)
        before, self._tensor_counts[entry.storage] = self._tensor_counts[entry.storage], count
        return count != before and not all(_holds(program, e) for e in self.entries.values())

    def _count_tensors(self, program: ExportedProgram, storage: int | None) -> int:
        spec = program.graph_signature.input_specs[self._ties[storage][0].position]
        return storage_use_count(value_of(program, spec))


_INDEXES: WeakKeyDictionary[ExportedProgram, _Index] = WeakKeyDictionary()


def _identities(program: ExportedProgram) -> list[int]:
    # The values themselves would be kept alive after the program has let go of them.
    return [*map(id, program.state_dict.values()), *map(id, program.constants.values())]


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


def _updates(spec: OutputSpec, entry: _Entry) -> bool:
    return spec.kind in STATE_MUTATIONS and spec.target == entry.target
