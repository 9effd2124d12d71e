"""Comparing what two calls returned, and what they left in their arguments and weights."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from enum import Enum
from typing import Any, TypeVar

import torch
from torch.export import ExportedProgram

from exportkit._compare.replay import CallOutcome
from exportkit._program.arguments import input_paths
from exportkit._program.state.lookup import values_of
from exportkit._tensors.compare import EXACT, Tolerance, compare, leaves_by_path
from exportkit._torch.storage import storage_key
from exportkit._torch.trees.nodes import leaf_paths
from exportkit._torch.trees.pytree import pytree

T = TypeVar("T")


def result_names(program: ExportedProgram) -> list[str]:
    return [f"output{pytree.keystr(path)}" for path in leaf_paths(program.call_spec.out_spec)]


def in_order(leaves: Sequence[T], names: Sequence[str], wanted: Sequence[str]) -> list[T]:
    """The leaves in the order of `wanted`. If they have other names, they pair up by position."""
    if sorted(names) != sorted(set(wanted)):
        return list(leaves)
    by_name = dict(zip(names, leaves, strict=True))
    return [by_name[name] for name in wanted]


def comparable(
    outcome: CallOutcome, program: ExportedProgram, *, like: ExportedProgram
) -> CallOutcome:
    """An outcome of `program`, ready to be compared with one of `like`.

    The two programs may have the keys of their dicts in different orders.
    """
    return replace(
        outcome,
        constants=_constants(program, outcome),
        results=in_order(outcome.results, result_names(program), result_names(like)),
        inputs=in_order(outcome.inputs, _argument_names(program), _argument_names(like)),
    )


def differences_between(
    program: ExportedProgram, actual: CallOutcome, expected: CallOutcome, tolerance: Tolerance
) -> Iterator[str]:
    """Each result, argument and weight that the two calls left different, in words."""
    triples = list(zip(result_names(program), actual.results, expected.results, strict=True))
    if actual.constants:
        constants = _constants(program, expected).items()
        triples += [(path, actual.constants.get(path, x), x) for path, x in constants]
    arguments = _argument_names(program)
    triples += [
        (f"after the call, {path}", got, wanted)
        for path, got, wanted in zip(arguments, actual.inputs, expected.inputs, strict=False)
        if torch.is_tensor(wanted)
    ]
    triples += [
        (f"after the call, self.{name}", actual.state[name], wanted)
        for name, wanted in expected.state.items()
        if name in actual.state and (name in actual.written or name in expected.written)
    ]
    for path, got, wanted in triples:
        yield from map(str, compare(got, wanted, tolerance, path=path))


def lost_writes(
    program: ExportedProgram, actual: CallOutcome, expected: CallOutcome, tolerance: Tolerance
) -> Iterator[str]:
    """Each weight that the call of `program` changed, and that the other program lacks.

    The other program may have it under a tied name. Or it may have it under a new name, which is
    told by the value that it writes.
    """
    before = values_of(program)
    compared = {storage_key(before[name]) for name in expected.state.keys() & actual.state.keys()}
    renamed = [x for name, x in actual.state.items() if name in actual.written - before.keys()]
    for name, wanted in expected.state.items():
        lacks = name in expected.written and storage_key(before[name]) not in compared
        changed = lacks and compare(before[name], wanted, EXACT)
        if changed and all(compare(each, wanted, tolerance) for each in renamed):
            yield f"the call changes self.{name}, which the other program does not have"


def _constants(program: ExportedProgram, outcome: CallOutcome) -> dict[str, Any]:
    """The strings and static fields of a result, by path. They are not among its leaves."""
    result = pytree.tree_unflatten(outcome.results, program.call_spec.out_spec)
    found, leaves = leaves_by_path(result, "output").items(), set(result_names(program))
    kinds = str | int | float | Enum
    return {path: x for path, x in found if isinstance(x, kinds) and path not in leaves}


def _argument_names(program: ExportedProgram) -> list[str]:
    return [name + pytree.keystr(path) for name, path in input_paths(program)]
