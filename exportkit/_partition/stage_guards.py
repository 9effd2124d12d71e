"""Restating a program's guards in terms of a later stage's inputs."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from exportkit._program.arguments import guards_in_terms_of, input_paths
from exportkit._torch.shapes.symbols import (
    expression,
)
from exportkit._torch.spellings import FLAT_INPUTS
from exportkit._torch.trees.pytree import pytree


def guards_for(
    program: ExportedProgram, before: Sequence[Node], after: Sequence[Node]
) -> list[str]:
    """The guards on the inputs `before` that speak only of sizes which the inputs `after` have.

    The first stage keeps every guard, so one that is left out here has been checked already.
    """
    meanings = defaultdict(set)
    for index, ((name, keys), node) in enumerate(zip(input_paths(program), before, strict=True)):
        for path in (f"L[{name!r}]{pytree.keystr(keys)}", f"L[{FLAT_INPUTS!r}][{index}]"):
            for text, size in _sizes(path, node):
                meanings[text].add(size)
    spellings = {size: text for node in after for text, size in _sizes(f"L[{node.name!r}]", node)}
    renamed = {
        text: spellings[size]
        for text, (size, *others) in meanings.items()
        if size in spellings and not others
    }
    # The last choice matches the start of any other input, which the stage does not have.
    reference = re.compile("|".join([*(rf"{re.escape(text)}(?!\w)" for text in renamed), r"L\["]))
    return [
        reference.sub(lambda match: renamed[match[0]], guard)
        for guard in guards_in_terms_of(program)
        if renamed.keys() >= set(reference.findall(guard))
    ]


def _sizes(path: str, node: Node) -> Iterator[tuple[str, Any]]:
    value = node.meta.get("val")
    if isinstance(value, torch.SymInt):
        yield path, expression(value)
    for axis, size in enumerate(value.shape if isinstance(value, torch.Tensor) else ()):
        if isinstance(size, torch.SymInt):
            yield f"{path}.size()[{axis}]", expression(size)
