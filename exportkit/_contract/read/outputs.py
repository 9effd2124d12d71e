"""Putting the outputs that either reader has found in terms of the contract's dims."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache

from exportkit._contract.spec import (
    FROM_DATA,
    ConstantLeaf,
    ContainerNode,
    NumberLeaf,
    Spec,
    SpecNode,
    TensorLeaf,
    Unsaved,
    map_sizes,
)
from exportkit._errors import FormatError, UnsupportedError
from exportkit._formats import constants
from exportkit._symbolic.expressions import UNDEFINED, Expr, substitute, symbols


def with_outputs(spec: Spec, read: Callable[[], SpecNode], dims: Mapping[str, Expr]) -> Spec:
    """The spec with the outputs that `read` gives in torch's symbols.

    Outputs that no contract can hold, such as a nested tensor, stay unknown, since the calls of
    such a program can be checked all the same.
    """

    @cache
    def size(expr: Expr) -> Expr:
        return substitute(expr, dims) if all(x in dims for x in symbols(expr)) else FROM_DATA

    def convert(node: SpecNode) -> SpecNode:
        match node:
            case ContainerNode():
                constants.encode(node.keys)  # Raises if a file could not hold them.
                context = "null" if isinstance(node.context, Unsaved) else node.context
                return replace(node, children=tuple(map(convert, node.children)), context=context)
            case TensorLeaf():
                return map_sizes(replace(node, strides=()), size)
            case NumberLeaf("int", formula) if formula is not None:
                value = size(formula)
                if isinstance(value, int):
                    return ConstantLeaf.of(value)
                return NumberLeaf("int", None if value == FROM_DATA else value)
        return node

    try:
        return replace(spec, outputs=convert(read()))
    except (FormatError, UnsupportedError, *UNDEFINED):
        return spec
