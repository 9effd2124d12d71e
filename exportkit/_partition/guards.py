"""Rewriting a program's guards in terms of the inputs of a later stage.

A guard is Python source, such as `L['x'].size()[0] != 5`. Each size in it is replaced by the source
for an axis of the stage's inputs that has the same symbolic size.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from exportkit._program.arguments import guards_by_argument, input_paths
from exportkit._torch.shapes.symbols import expression
from exportkit._torch.spellings import FLAT_INPUTS
from exportkit._torch.trees.pytree import pytree


def guards_for(
    program: ExportedProgram, program_inputs: Sequence[Node], stage_inputs: Sequence[Node]
) -> list[str]:
    """The program's guards that mention only sizes which the stage's inputs have.

    The first stage keeps every guard, so one that is left out here has been checked already.
    """
    sizes_by_text = defaultdict(set)
    paths = zip(input_paths(program), program_inputs, strict=True)
    for index, ((name, keys), node) in enumerate(paths):
        for path in (f"L[{name!r}]{pytree.keystr(keys)}", f"L[{FLAT_INPUTS!r}][{index}]"):
            for text, size in _sizes(path, node):
                sizes_by_text[text].add(size)
    text_by_size = {
        size: text for node in stage_inputs for text, size in _sizes(f"L[{node.name!r}]", node)
    }
    renamed = {
        text: text_by_size[size]
        for text, (size, *others) in sizes_by_text.items()
        if size in text_by_size and not others
    }
    # The last alternative matches any other use of an input, and a guard with one is left out.
    reference = re.compile("|".join([*(rf"{re.escape(text)}(?!\w)" for text in renamed), r"L\["]))
    return [
        reference.sub(lambda match: renamed[match[0]], guard)
        for guard in guards_by_argument(program)
        if renamed.keys() >= set(reference.findall(guard))
    ]


def _sizes(path: str, node: Node) -> Iterator[tuple[str, Any]]:
    """Each symbolic size of the input at `path`, as a guard writes it and as an expression."""
    value = node.meta.get("val")
    if isinstance(value, torch.SymInt):
        yield path, expression(value)
    for axis, size in enumerate(value.shape if isinstance(value, torch.Tensor) else ()):
        if isinstance(size, torch.SymInt):
            yield f"{path}.size()[{axis}]", expression(size)
