"""Comparing constants and containers with a spec, for the generated check and the explainer."""

from __future__ import annotations

import json
from typing import Any

from exportkit._contract.check import classes
from exportkit._contract.spec import ConstantLeaf, ContainerNode, Unsaved
from exportkit._errors import ExportKitError, FormatError
from exportkit._formats import constants
from exportkit._formats.type_names import plain_name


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
        return plain_name(classes.type_name(type(value))) == node.type
    return classes.has_type(value, node.type) and (node.kind == "record" or classes.is_node(value))


def open_custom(value: object, node: ContainerNode) -> list[Any] | None:
    """The children of a custom node, or None if its structure is not the recorded one."""
    if not has_type_of(value, node):
        return None
    children, context = classes.registry().open_node(value)
    if len(children) != len(node.children):
        return None
    if isinstance(node.context, Unsaved):
        return list(children) if context == node.context.value else None
    try:
        saved = json.dumps(classes.registry().saved_context(type(value), context))
    except (TypeError, ValueError):
        return None
    return list(children) if saved == node.context else None
