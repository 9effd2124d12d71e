"""Finding inputs that were one tensor at export. torch then wires the graph to one of them only."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence

import torch
from torch import fx
from torch.export import ExportedProgram

from exportkit._contract.spec import Alias, NamedArgument, input_paths
from exportkit._errors import UnsupportedError
from exportkit._graph.calls import is_read
from exportkit._program.state.lookup import memory_of, named_state
from exportkit._torch.trees.pytree import pytree


def find_aliases(
    program: ExportedProgram, arguments: tuple[NamedArgument, ...], inputs: Sequence[fx.Node]
) -> tuple[Alias, ...]:
    """`inputs` are the placeholders of the user's inputs."""
    paths = input_paths(arguments)
    groups: dict[Hashable, dict[str, fx.Node]] = defaultdict(dict)
    for path, node, identity in zip(paths, inputs, _identities(program, inputs), strict=True):
        if identity is not None:
            groups[identity][path] = node
    aliases = []
    for group in groups.values():
        read = [node for node in group.values() if is_read(node)]
        # If several are read, they were traced apart and the example was set afterwards.
        if len(group) > 1 and len(read) == 1:
            aliases.append(Alias(tuple(group), memory_of(program).is_written(read[0])))
    return tuple(aliases)


def refuse_weights_as_examples(
    program: ExportedProgram, arguments: tuple[NamedArgument, ...], examples: Sequence[object]
) -> None:
    """Where an example was one of the model's own tensors, the graph reads the input for both."""
    # torch also lists among the constants a custom object that is an argument.
    stored = (program.state_dict | program.constants).items()
    weights = {id(value): name for name, value in stored if isinstance(value, torch.Tensor)}
    paths = input_paths(arguments)
    for path, example in zip(paths, examples, strict=True):
        if id(example) not in weights:
            continue
        if not any(s.value is example and s.node.users for s in named_state(program).values()):
            raise UnsupportedError(
                f"the example for {path} was the model's own {weights[id(example)]}, so the "
                f"program reads {path} wherever the model reads that; export again with a clone, "
                "or with exportkit.export"
            )


def example_leaves(program: ExportedProgram, count: int) -> list[object] | None:
    """The example of each of the user's `count` inputs, if the program still has them."""
    examples: list[object] = pytree.tree_leaves(program.example_inputs)
    return examples if program.example_inputs is not None and len(examples) == count else None


def _identities(program: ExportedProgram, inputs: Sequence[fx.Node]) -> list[Hashable]:
    """For each input, a key that is equal for the same tensor, or None."""
    if (examples := example_leaves(program, len(inputs))) is not None:
        return [id(value) if isinstance(value, torch.Tensor) else None for value in examples]
    return [_view_of(node.meta.get("val")) for node in inputs]


def _view_of(value: object) -> Hashable:
    """Without examples, the fake values of a live program still show what shared memory."""
    if not isinstance(value, torch.Tensor) or value.layout is not torch.strided:
        return None
    return value.untyped_storage(), str((value.storage_offset(), value.shape, value.stride()))
