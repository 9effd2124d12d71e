"""A pytree node that has no children and stands for a constant in a program's result.

Importing this module registers it, so that `torch.export.load` can read such a program.
"""

from __future__ import annotations

import itertools
import json
from collections.abc import Mapping
from typing import Any

import torch

from exportkit._formats.constants import decode, encode
from exportkit._formats.type_names import CONSTANT
from exportkit._torch.trees.pytree import pytree


class ConstantText(str):
    """What the node gives during a trace, so that the traced program gets the node too.

    Its context is the JSON text of the encoded value.
    """

    __slots__ = ("context",)
    context: str


def _unflatten(children: Any, context: str) -> Any:
    value = decode(json.loads(context))
    if not torch.compiler.is_exporting():
        return value
    text = ConstantText(getattr(value, "value", value))
    text.context = context
    return text


def with_constants(structure: pytree.TreeSpec, strings: Mapping[int, str]) -> pytree.TreeSpec:
    """The structure with a constant node in place of the leaves with these indices."""
    indices = itertools.count()

    def visit(node: pytree.TreeSpec) -> pytree.TreeSpec:
        if not node.is_leaf():
            return pytree.TreeSpec(node.type, node.context, list(map(visit, node.children())))
        if (index := next(indices)) not in strings:
            return node
        return pytree.TreeSpec(ConstantText, json.dumps(encode(strings[index])), [])

    return visit(structure)


def register() -> None:
    pytree._private_register_pytree_node(
        ConstantText,
        lambda text: ([], text.context),
        _unflatten,
        serialized_type_name=CONSTANT,
        to_dumpable_context=json.loads,
        from_dumpable_context=json.dumps,
        flatten_with_keys_fn=lambda text: ([], text.context),
    )


register()
