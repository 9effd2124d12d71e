"""A reduced graph as readable text, for a printed result and the top of a repro script."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import Any

from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from exportkit._graph.types.fake import graph_module_of
from exportkit._graph.walk import attribute_of, outputs, placeholders
from exportkit._minify.symbols import fake_value
from exportkit._program.state.lookup import state_specs
from exportkit._text import clipped, type_of

_MAX_LINES = 60
_FRAME = re.compile(r'File "([^"<]*)", line (\d+)')


def listing(reduced: GraphModule | ExportedProgram, args: Sequence[Any]) -> str:
    """One line for each node, with the place in the model that it came from."""
    module = graph_module_of(reduced)
    state = state_specs(reduced) if isinstance(reduced, ExportedProgram) else {}
    given = [node for node in placeholders(module.graph) if node not in state]
    notes = {node: f"weight {spec.target}" for node, spec in state.items()}
    lines = list(_lines(module, dict(zip(given, args, strict=True)), notes))
    if len(lines) > _MAX_LINES:
        lines[_MAX_LINES:] = [f"... and {len(lines) - _MAX_LINES:,} more lines"]
    return "\n".join(f"  {line}" for line in lines)


def _lines(module: GraphModule, values: dict[Node, Any], notes: dict[Node, str]) -> Iterator[str]:
    for node in module.graph.nodes:
        if node.op == "placeholder":
            kind = type_of(values.get(node, fake_value(node)))
            yield f"{node.name}: {kind} = {notes.get(node, 'input')}"
        elif node.op == "output":
            yield f"return {', '.join(map(repr, outputs(module.graph)))}".rstrip()
        elif node.op != "get_attr":
            yield f"{node.name} = {_call(node)}{_origin(node)}"
        elif isinstance(value := attribute_of(node), GraphModule):
            yield f"{node.name}:"
            yield from (f"  {line}" for line in _lines(value, {}, {}))
        else:
            yield f"{node.name}: {type_of(value)} = weight {node.target}"


def _call(node: Node) -> str:
    is_operator = hasattr(node.target, "namespace") or isinstance(node.target, str)
    name = str(node.target) if is_operator else getattr(node.target, "__name__", node.target)
    arguments = [*map(repr, node.args), *(f"{key}={value!r}" for key, value in node.kwargs.items())]
    return f"{name}({clipped(', '.join(arguments), 200)})"


def _origin(node: Node) -> str:
    """The innermost module that ran the op, or else its file and line."""
    modules = [entry[0] for entry in (node.meta.get("nn_module_stack") or {}).values()]
    if modules and modules[-1]:
        return f"  # {modules[-1]}"
    frames = _FRAME.findall(node.stack_trace or "")
    return f"  # {frames[-1][0]}:{frames[-1][1]}" if frames else ""
