"""Pairing the arguments and results of two programs, whose dicts may be in different orders."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

from torch.export import ExportedProgram

from exportkit._program.arguments import input_paths
from exportkit._torch.trees.nodes import leaf_paths
from exportkit._torch.trees.pytree import pytree

T = TypeVar("T")


def argument_names(program: ExportedProgram) -> list[str]:
    return [name + pytree.keystr(path) for name, path in input_paths(program)]


def result_names(program: ExportedProgram) -> list[str]:
    return [f"output{pytree.keystr(path)}" for path in leaf_paths(program.call_spec.out_spec)]


def in_order(leaves: Sequence[T], names: Sequence[str], wanted: Sequence[str]) -> list[T]:
    """The leaves in the order of `wanted`. If they have other names, they pair up by position."""
    if sorted(names) != sorted(set(wanted)):
        return list(leaves)
    by_name = dict(zip(names, leaves, strict=True))
    return [by_name[name] for name in wanted]
