"""Python source that builds a graph module again, node for node, with nothing but torch."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import GraphModule, Node

from exportkit._errors import UnsupportedError
from exportkit._graph.names import Namespace
from exportkit._graph.walk import attributes_of
from exportkit._torch.operators import higher_order_name, schema_of

# Where functions are found whose own `__module__` is private or missing.
_HOMES = (
    "operator",
    "math",
    "torch",
    "torch.nn.functional",
    "torch.linalg",
    "torch.fft",
    "builtins",
)


class GraphSource:
    """The source of `build_graph(state)`, and of a function like it for each body.

    Attributes:
        imports: The modules that the source needs.
        state: What to pass: the tensors and modules that the graphs name.
        text: The functions.
    """

    def __init__(self, module: GraphModule) -> None:
        self.imports = {"torch"}
        self.state: dict[str, Any] = {}
        self._functions: list[str] = []
        self._function_names = Namespace()
        self._define(module, "graph", "")
        self.text = "\n\n\n".join(self._functions)

    def _define(self, module: GraphModule, label: str, prefix: str) -> str:
        name = self._function_names.claim(f"build_{label}")
        attributes = []
        for target, value in attributes_of(module.graph.nodes, module).items():
            if isinstance(value, GraphModule):
                source = f"{self._define(value, target, f'{prefix}{target}.')}(state)"
            else:
                self.state[prefix + target] = value
                source = f"state[{prefix + target!r}]"
            attributes.append(f"{target!r}: {source}")
        lines = [
            "graph = torch.fx.Graph()",
            *self._statements(module),
            f"return torch.fx.GraphModule({{{', '.join(attributes)}}}, graph)",
        ]
        self._functions.append("\n    ".join([f"def {name}(state):", *lines]))
        return name

    def _statements(self, module: GraphModule) -> Iterator[str]:
        for node in module.graph.nodes:  # So that every import is known before any name is chosen.
            self._text((node.target, node.args, node.kwargs), {})
        roots = {name.partition(".")[0] for name in self.imports}
        namespace = Namespace({"graph", "state", *roots})
        names = {node: namespace.claim(node.name) for node in module.graph.nodes}
        for node in module.graph.nodes:
            if node.op == "output":
                yield f"graph.output({self._text(node.args[0], names)})"
                continue
            parts = [node.target, node.args, node.kwargs][: 3 if node.kwargs else 2]
            parts = parts if node.op.startswith("call_") else parts[:1]
            arguments = ", ".join(self._text(part, names) for part in parts)
            yield f"{names[node]} = graph.{node.op}({arguments})"

    def _text(self, value: Any, names: dict[Node, str]) -> str:
        def each(items: Any) -> str:
            return ", ".join(self._text(item, names) for item in items)

        match value:
            case Node():
                return names.get(value, "")
            case tuple():
                return f"({each(value)}{',' if len(value) == 1 else ''})"
            case list():
                return f"[{each(value)}]"
            case dict():
                pairs = (f"{each([key])}: {each([item])}" for key, item in value.items())
                return f"{{{', '.join(pairs)}}}"
            case slice():
                return f"slice({each((value.start, value.stop, value.step))})"
        return literal(value) or self._reference(value)

    def _reference(self, value: Any) -> str:
        name = getattr(value, "__name__", "")
        for home in (*_HOMES, getattr(value, "__module__", None) or "torch"):
            if home != "__main__" and getattr(sys.modules.get(home), name, None) is value:
                self.imports.add(home)
                return f"{home}.{name}"
        raise UnsupportedError(
            f"a script cannot import {value!r}, which the graph uses; define it at the top level "
            "of a module, or trace through it"
        )


def literal(value: Any) -> str | None:
    """An expression for a constant or an operator that needs only torch, if there is one."""
    if type(value) is float and not math.isfinite(value):
        return f"float('{value}')"
    if type(value) is complex:
        return f"complex({literal(value.real)}, {literal(value.imag)})"
    if value is None or value is ... or type(value) in (bool, int, float, str, bytes):
        return ascii(value)
    if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
        return str(value)
    if isinstance(value, torch.device):
        return f"torch.device({str(value)!r})"
    if name := higher_order_name(value):
        return f"torch.ops.higher_order.{name}"
    is_packet = callable(value) and hasattr(value, "overloads")
    return f"torch.ops.{value}" if is_packet or schema_of(value) else None
