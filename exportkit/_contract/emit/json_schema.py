"""The requests that `convert` takes, as JSON Schema 2020-12."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from typing import Any

from exportkit._contract.check.matching import constant_value
from exportkit._contract.convert.spelling import is_optional, json_form, json_key
from exportkit._contract.emit import omissions
from exportkit._contract.limits.ops import INTEGERS
from exportkit._contract.plan import Plan
from exportkit._contract.spec import (
    ConstantLeaf,
    ContainerNode,
    ElementLimit,
    NumberLeaf,
    SpecNode,
    TensorLeaf,
    argument_path,
)
from exportkit._contract.text import describe
from exportkit._errors import UnsupportedError
from exportkit._symbolic.expressions import Expr
from exportkit._symbolic.intervals import ANY, Interval, bounds

Schema = dict[str, Any]
_NUMBERS = {"int": "integer", "float": "number", "bool": "boolean"}


def json_schema(plan: Plan) -> Schema:
    plan = plan.safe
    arguments = {x.name: (x.value, argument_path(x.name)) for x in plan.spec.arguments}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **_object(plan, arguments)}


def emit_json_schema(plan: Plan) -> omissions.Emitted:
    plan = plan.safe
    inexact = (x for x in plan.spec.elements if x.stretch or x.offsets or not _has_fixed_ends(x))
    omitted = [*omissions.ties(plan), *map(omissions.element, inexact), *omissions.aliases(plan)]
    return omissions.Emitted(json.dumps(json_schema(plan), indent=2) + "\n", omitted)


def _has_fixed_ends(limit: ElementLimit) -> bool:
    return isinstance(limit.min, int | None) and isinstance(limit.max, int | None)


def _object(plan: Plan, children: Mapping[str, tuple[SpecNode, str]]) -> Schema:
    return {
        "type": "object",
        "properties": {key: _schema(plan, *child) for key, child in children.items()},
        "required": [key for key, (node, _) in children.items() if not is_optional(node)],
        "additionalProperties": False,
    }


def _schema(plan: Plan, node: SpecNode, path: str) -> Schema:
    match node:
        case ContainerNode():
            return _container(plan, node, path)
        case TensorLeaf():
            schema = _element(plan, node, path)
            for size in reversed(node.shape):
                low, high = _range(plan, size)
                lengths = _ends(("minItems", "maxItems"), (max(low, 0), high))
                schema = {"type": "array", **lengths, "items": schema}
            return {"description": describe(node), **schema}
        case NumberLeaf(kind, formula):
            ends = ANY if formula is None else _range(plan, formula)
            return {"type": _NUMBERS[kind], **_ends(("minimum", "maximum"), ends)}
        case ConstantLeaf():
            return _constant(node)
    raise UnsupportedError(f"{path} is {describe(node)}, which JSON cannot hold")


def _constant(leaf: ConstantLeaf) -> Schema:
    stored = json.loads(leaf.text)  # An enum need not be imported here.
    member = stored.get("member") if isinstance(stored, dict) else None
    value = member or json_form(constant_value(leaf))
    try:
        json.dumps(value, allow_nan=False)
    except ValueError:  # JSON cannot spell NaN or an infinity, so it can only be left out.
        return {"not": {}}
    return {"const": value}


def _container(plan: Plan, node: ContainerNode, path: str) -> Schema:
    pairs = list(zip(node.keys, node.children, strict=True))
    children = {json_key(node.label(key)): (child, node.path_to(path, key)) for key, child in pairs}
    if node.kind == "mapping":
        return _object(plan, children)
    items = [_schema(plan, x, node.path_to(path, key)) for key, x in pairs]
    array = {"type": "array", "minItems": len(items), "maxItems": len(items)}
    array |= {"prefixItems": items} if items else {}
    return array if node.kind == "sequence" else {"anyOf": [_object(plan, children), array]}


def _element(plan: Plan, leaf: TensorLeaf, path: str) -> Schema:
    if leaf.dtype not in INTEGERS:
        return {"type": "boolean" if leaf.dtype == "bool" else "number"}
    low, high = INTEGERS[leaf.dtype]
    ends: Interval = (-math.inf, math.inf) if leaf.dtype == "int64" else (low, high)
    options: list[Schema] = []
    for limit in () if "element" in plan.spec.ignore else plan.elements.get(path, ()):
        least = ends[0] if limit.min is None else _range(plan, limit.min)[0]
        most = ends[1] if limit.max is None else _range(plan, limit.max)[1]
        if limit.stretch is None and limit.ignore_index is None:
            ends = max(ends[0], least), min(ends[1], most)
        elif limit.stretch is None:
            inside = _ends(("minimum", "maximum"), (least, most))
            options.append({"anyOf": [inside, {"const": limit.ignore_index}]})
    schema = {"type": "integer", **_ends(("minimum", "maximum"), ends)}
    return {**schema, "allOf": options} if options else schema


def _range(plan: Plan, size: Expr) -> Interval:
    is_free = not plan.spec.ignore.isdisjoint({"size", "range"})
    return ANY if is_free else bounds(size, plan.ranges)


def _ends(names: tuple[str, str], limits: Interval) -> Schema:
    return {name: int(end) for name, end in zip(names, limits, strict=True) if abs(end) < math.inf}
