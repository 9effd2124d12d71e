"""Writing a spec as a contract file. The format is described in docs/contract-files.md."""

from __future__ import annotations

import json
from dataclasses import asdict
from typing import Any

from exportkit._errors import UnsupportedError
from exportkit._inputs.expressions import Expr, render
from exportkit._inputs.spec import Constant, Container, Node, Number, Object, Spec, Tensor, Unsaved
from exportkit._pytree import constants

FORMAT = "exportkit.contract"
VERSION = 1
MAX_BYTES = 32 * 2**20


def write_contract(spec: Spec) -> str:
    document = {
        "format": FORMAT,
        "version": VERSION,
        "arguments": [
            {"name": argument.name, "keyword": argument.keyword, "value": _node(argument.value)}
            for argument in spec.arguments
        ],
        "positional_names": spec.positional_names,
        "dims": [asdict(dim) for dim in spec.dims],
        "conditions": [{"test": render(each.expr), "code": each.code} for each in spec.conditions],
        "aliases": [asdict(alias) for alias in spec.aliases],
        "strict": spec.strict,
        "ignore": sorted(spec.ignore),
    }
    text = json.dumps(document, indent=2) + "\n"
    if len(text) > MAX_BYTES:
        raise UnsupportedError(
            f"the contract takes more than {MAX_BYTES >> 20} MiB, the limit for a contract file"
        )
    return text


def _node(node: Node) -> dict[str, Any]:
    match node:
        case Tensor():
            return {
                "kind": "tensor",
                "dtype": node.dtype,
                "device": node.device,
                "layout": node.layout,
                "shape": [_size(size) for size in node.shape],
                "strides": [_size(stride) for stride in node.strides],
            }
        case Number():
            size = {} if node.size is None else {"size": render(node.size)}
            return {"kind": "number", "type": node.type, **size}
        case Constant():
            return {"kind": "constant", "value": json.loads(node.text), "static": node.static}
        case Object():
            return {"kind": "object", "type": node.type}
        case Container():
            return _container(node)


def _container(node: Container) -> dict[str, Any]:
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
