"""Comparing the values of a call with a spec. The generated check and the explainer share these."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

import torch

from exportkit._contract.spec import Alias, ConstantLeaf, ContainerNode, Unsaved
from exportkit._errors import ExportKitError, FormatError, UnsupportedError
from exportkit._formats import constants
from exportkit._formats.type_names import plain_name
from exportkit._torch.trees import nodes

# The symbolic types let a checked module be traced again.
NUMBER_TYPES: dict[str, tuple[type, ...]] = {
    "int": (int, torch.SymInt),
    "float": (float, torch.SymFloat),
    "bool": (bool, torch.SymBool),
}


def torch_value(kind: str, name: str) -> Any:
    """The dtype, layout or device of this name, as a real tensor would report it."""
    if kind == "device" and name.startswith(("cpu:", "meta:")):
        name = name.partition(":")[0]  # A fake tensor keeps the index that a real one drops.
    try:
        return constants.decode({kind: name})
    except FormatError as error:
        raise UnsupportedError(f"the contract cannot be checked here: {error}") from None


def constant_value(constant: ConstantLeaf) -> object:
    """The constant itself, or its description if it is of an enum that is not imported."""
    try:
        return constants.decode(json.loads(constant.text))
    except FormatError:
        return str(constant)


def is_constant(value: object, constant: ConstantLeaf) -> bool:
    try:
        text = ConstantLeaf.of(value).text
        if text == constant.text:
            return True
        # An enum that has moved is saved under its old name, which decoding still finds.
        return text == ConstantLeaf.of(constants.decode(json.loads(constant.text))).text
    except (ExportKitError, RecursionError):
        return False


def has_type_of(value: object, node: ContainerNode) -> bool:
    if node.kind in ("sequence", "mapping"):
        return plain_name(nodes.type_name(type(value))) == node.type
    return nodes.has_type(value, node.type) and (node.kind == "record" or nodes.is_node(value))


def open_custom(value: object, node: ContainerNode) -> list[Any] | None:
    """The children of a custom node, or None if its structure is not the recorded one."""
    if not has_type_of(value, node):
        return None
    children, context = nodes.open_node(value)
    if len(children) != len(node.children):
        return None
    if isinstance(node.context, Unsaved):
        return children if context == node.context.value else None
    try:
        saved = json.dumps(nodes.saved_context(type(value), context))
    except (TypeError, ValueError):
        return None
    return children if saved == node.context else None


def has_strides(tensor: torch.Tensor, strides: Sequence[int | None]) -> bool:
    """Strides of axes of size 1, and of empty tensors, mean nothing and may be anything."""
    return tensor.numel() == 0 or all(
        wanted is None or size == 1 or actual == wanted
        for size, actual, wanted in zip(tensor.shape, tensor.stride(), strides, strict=True)
    )


def can_stand_for(first: torch.Tensor, second: torch.Tensor, alias: Alias) -> bool:
    """Whether a graph that reads only one of two tensors is right for both."""
    if first is second:
        return True
    if (first.shape, first.dtype, first.device) != (second.shape, second.dtype, second.device):
        return False
    if first.is_meta:
        return True
    if alias.mutated:
        return first.is_set_to(second)
    first, second = first.detach().to_dense(), second.detach().to_dense()
    return bool(((first == second) | ((first != first) & (second != second))).all())
