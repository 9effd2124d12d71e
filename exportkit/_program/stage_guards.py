"""Restating a program's guards in terms of a later stage's inputs."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from exportkit._program.rebuild import interface_of
from exportkit._torch.pytree import pytree

# A size, such as `L['x'].size()[0]`, or else a whole input, which may be a dynamic int.
_REFERENCE = re.compile(r"\bL(?:\[[^\]]*\]|\.\w+(?:\(\))?)+")


def guards_for(
    program: ExportedProgram, before: Sequence[Node], after: Sequence[Node]
) -> list[str]:
    """The guards on the inputs `before` that speak only of sizes which the inputs `after` have.

    The first stage keeps every guard, so one that is left out here has been checked already.
    """
    spellings = {size: text for node in after for text, size in _sizes(f"L[{node.name!r}]", node)}
    renamed = {
        text: spellings[size]
        for path, node in _paths(program, before)
        for text, size in _sizes(path, node)
        if size in spellings
    }
    return [
        _REFERENCE.sub(lambda match: renamed[match[0]], guard)
        for guard in interface_of(program).guards
        if renamed.keys() >= set(_REFERENCE.findall(guard))
    ]


def _paths(program: ExportedProgram, inputs: Sequence[Node]) -> Iterator[tuple[str, Node]]:
    """The ways in which torch's guards name each input."""
    yield from ((f"L['flat_args'][{index}]", node) for index, node in enumerate(inputs))
    interface = interface_of(program)
    if interface.example_inputs is None or interface.argument_names is None:
        return
    args, kwargs = interface.example_inputs
    names = interface.argument_names
    arguments = {
        **dict(zip(names, args, strict=False)),
        **{k: kwargs[k] for k in names[len(args) :]},
    }
    for (path, _), node in zip(pytree.tree_leaves_with_path(arguments), inputs, strict=True):
        yield f"L{pytree.keystr(path)}", node


def _sizes(path: str, node: Node) -> Iterator[tuple[str, Any]]:
    value = node.meta.get("val")
    if isinstance(value, torch.SymInt):
        yield path, value.node.expr
    for axis, size in enumerate(value.shape if isinstance(value, torch.Tensor) else ()):
        if isinstance(size, torch.SymInt):
            yield f"{path}.size()[{axis}]", size.node.expr
