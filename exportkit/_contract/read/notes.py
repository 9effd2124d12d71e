"""Adding what `export` noted about the arguments to those that either reader has found."""

from __future__ import annotations

import itertools
import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from exportkit._contract.spec import (
    ConstantLeaf,
    Leaf,
    NamedArgument,
    NumberLeaf,
    Shorthand,
    TensorLeaf,
    is_graph_input,
    leaves,
    map_leaves,
)
from exportkit._formats.constants import describe
from exportkit._formats.notes import ENUM_INPUTS, LEFT_OUT, SHORTHANDS


def with_notes(
    arguments: tuple[NamedArgument, ...], notes: Mapping[str, Any]
) -> tuple[NamedArgument, ...]:
    members, indices = notes.get(ENUM_INPUTS, {}), itertools.count()

    def restore(leaf: Leaf) -> Leaf:
        member = members.get(str(next(indices))) if is_graph_input(leaf) else None
        if member is None or not isinstance(leaf, ConstantLeaf):
            return leaf
        describe(member)  # Raises if the value is malformed.
        return ConstantLeaf(json.dumps(member))

    arguments = map_leaves(arguments, restore) if members else arguments
    noted = notes.get(SHORTHANDS, {})
    return tuple(replace(x, shorthands=_shorthands(x, noted.get(x.name))) for x in arguments)


def _shorthands(argument: NamedArgument, entries: Any) -> tuple[Shorthand, ...]:
    if not entries:
        return ()
    if entries == [LEFT_OUT]:  # This is the usual case, and needs no slow check of the schema.
        kinds = {type(leaf) for _, leaf in leaves((argument,))}
        # The default of a dynamic int is not recorded, so that argument must be given.
        return () if NumberLeaf in kinds and TensorLeaf not in kinds else (Shorthand(None),)
    from exportkit._contract.json.read import read_shorthands

    return read_shorthands(entries)
