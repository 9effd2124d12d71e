"""Writing a spec as a contract file. The format is described in docs/contract-files.md."""

from __future__ import annotations

import json
from dataclasses import asdict, fields
from typing import Any

from exportkit._contract.spec import (
    LEAF_KINDS,
    SIZE_FIELDS,
    ContainerNode,
    ElementLimit,
    NamedArgument,
    Shorthand,
    Spec,
    SpecNode,
    Unsaved,
)
from exportkit._errors import UnsupportedError
from exportkit._formats import constants
from exportkit._symbolic.expressions import Condition, Expr, render

FORMAT = "exportkit.contract"
VERSION = 2
MAX_BYTES = 32 * 2**20
_KIND_NAMES = {cls: name for name, cls in LEAF_KINDS.items()}


def write_contract(spec: Spec) -> str:
    document = {
        "format": FORMAT,
        "version": VERSION,
        "arguments": list(map(_argument, spec.arguments)),
        "positional_names": spec.positional_names,
        "dims": [_filled(asdict(dim)) for dim in spec.dims],
        "conditions": list(map(_condition, spec.conditions)),
        "aliases": [asdict(alias) for alias in spec.aliases],
        "strict": spec.strict,
        "ignore": sorted(spec.ignore),
        "values": spec.values,
        "elements": list(map(_limit, spec.elements)),
        "safe_conditions": list(map(_condition, spec.safe_conditions)),
        "unproven": spec.unproven,
        "outputs": None if spec.outputs is None else _node(spec.outputs),
        "assumptions": list(map(_condition, spec.assumptions)),
        "compiler_assumptions": list(map(_condition, spec.compiler_assumptions)),
        "mutated_inputs": spec.mutated_inputs,
        "mutated_state": spec.mutated_state,
    }
    text = json.dumps(document, indent=2) + "\n"
    if len(text) > MAX_BYTES:
        raise UnsupportedError(
            f"the contract takes more than {MAX_BYTES >> 20} MiB, the limit for a contract file"
        )
    return text


def _argument(argument: NamedArgument) -> dict[str, Any]:
    data = {"name": argument.name, "keyword": argument.keyword, "value": _node(argument.value)}
    shorthands = list(map(write_shorthand, argument.shorthands))
    return data | {"shorthands": shorthands} if shorthands else data


def write_shorthand(shorthand: Shorthand) -> dict[str, Any]:
    return {"given": shorthand.given and _node(shorthand.given), "fill": shorthand.fill}


def _filled(data: dict[str, Any]) -> dict[str, Any]:
    """The data without the reasons that are empty."""
    return {key: value for key, value in data.items() if value != ""}


def _condition(condition: Condition) -> dict[str, Any]:
    test = render(condition.expr)
    return _filled({"test": test, "code": condition.code, "reason": condition.reason})


def _limit(limit: ElementLimit) -> dict[str, Any]:
    data = {field.name: getattr(limit, field.name) for field in fields(limit)}
    stretch = limit.stretch and limit.stretch._asdict()
    return _filled(data | {"min": _size(limit.min), "max": _size(limit.max), "stretch": stretch})


def _node(node: SpecNode) -> dict[str, Any]:
    if isinstance(node, ContainerNode):
        return _container(node)
    data: dict[str, Any] = {"kind": _KIND_NAMES[type(node)]}
    for field in fields(node):
        name, value = field.name, getattr(node, field.name)
        if name == "text":
            data["value"] = json.loads(value)
        elif name in SIZE_FIELDS and isinstance(value, tuple):
            data[name] = [_size(size) for size in value]
        elif value is not None:
            data[name] = render(value) if name in SIZE_FIELDS else value
    return data


def _container(node: ContainerNode) -> dict[str, Any]:
    data: dict[str, Any] = {"kind": node.kind, "type": node.type}
    if isinstance(node.context, Unsaved):
        raise UnsupportedError(
            f"the contract cannot be stored, as torch cannot save the context of {node.type}; "
            "register that class with to_dumpable_context and from_dumpable_context"
        )
    if node.context is not None:
        data |= {"context": json.loads(node.context), "attributes": node.attributes}
    if node.kind != "sequence":
        data["keys"] = [constants.encode(key) for key in node.keys]
    return {**data, "children": [_node(child) for child in node.children]}


def _size(size: Expr | None) -> int | str | None:
    return size if size is None or isinstance(size, int) else render(size)
