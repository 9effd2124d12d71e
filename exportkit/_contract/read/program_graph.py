"""Giving the graph of a live program the form that the analysis of limits reads."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import cache, lru_cache, partial
from typing import Any

import sympy
import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from exportkit._contract.limits.graph import (
    BodyArgument,
    GraphCall,
    ProgramGraph,
    RecordedSize,
    StoredTensor,
    Variable,
)
from exportkit._graph.walk import attribute_of, outputs, placeholders
from exportkit._program.state.lookup import STATE_MUTATIONS
from exportkit._text import torch_name
from exportkit._torch.operators import higher_order_name, schema_of
from exportkit._torch.origins import called_function
from exportkit._torch.shapes.symbols import SYMBOLIC, expression
from exportkit._torch.storage import storage_key, storages_of

_NUMBER_DTYPES: dict[type, str] = {
    **dict.fromkeys((int, torch.SymInt), "int64"),
    **dict.fromkeys((float, torch.SymFloat), "float64"),
    **dict.fromkeys((bool, torch.SymBool), "bool"),
}
_dtype_name = cache(torch_name)
_formula = lru_cache(maxsize=1024)(sympy.srepr)


def program_graph(program: ExportedProgram, paths: Sequence[str]) -> ProgramGraph:
    """`paths` has the path of each of the user's inputs."""
    graph, signature = _LiveGraph(program.graph_module), program.graph_signature
    specs = list(zip(graph.inputs, signature.input_specs, strict=True))
    inputs = (variable for variable, spec in specs if spec.kind is InputKind.USER_INPUT)
    values = {**program.constants, **program.state_dict}
    stored = {
        variable: StoredTensor(str(spec.target), storage_key(value), partial(elements_of, value))
        for variable, spec in specs
        if isinstance(value := values.get(spec.target or ""), torch.Tensor)
    }
    updated = (str(spec.target) for spec in signature.output_specs if spec.kind in STATE_MUTATIONS)
    named = dict(zip(inputs, paths, strict=True))
    updated_inputs = frozenset(signature.user_inputs_to_mutate.values())
    return ProgramGraph(graph, named, stored, frozenset(updated), updated_inputs)


def elements_of(tensor: torch.Tensor) -> list[int] | None:
    """The elements in row-major order, or None for a tensor that has no plain memory."""
    return tensor.detach().flatten().tolist() if storages_of(tensor) else None


class _LiveGraph:
    def __init__(self, module: fx.GraphModule) -> None:
        self._module = module
        self._values: dict[Variable, Any] = {}
        self._arguments: dict[fx.Node, Any] = {}
        self.inputs = [self._variable(node) for node in placeholders(module.graph)]
        self.calls: list[GraphCall] = []
        for node in module.graph.nodes:
            if node.op not in ("placeholder", "output"):
                self._add(node)
        self.outputs = self._argument(outputs(module.graph))

    def kind(self, variable: Variable) -> tuple[str, bool]:
        value = self._values[variable]
        if isinstance(value, torch.Tensor):
            return "" if value.is_nested else _dtype_name(value.dtype), True
        return _NUMBER_DTYPES.get(type(value), ""), type(value) not in _NUMBER_DTYPES

    def sizes(self, variable: Variable) -> Sequence[RecordedSize] | RecordedSize | None:
        value = self._values[variable]
        if isinstance(value, torch.Tensor):
            return None if value.is_nested else list(map(_size, value.shape))
        return _size(value) if isinstance(value, (int, *SYMBOLIC)) else None

    def origin(self, call: GraphCall) -> tuple[str, str]:
        stack = list((call.node.meta.get("nn_module_stack") or {}).values())
        return called_function(call.node), stack[-1][0] if stack else ""

    def _variable(self, node: fx.Node) -> Variable:
        variable = self._arguments[node] = Variable(node.name)
        self._values[variable] = node.meta.get("val")
        return variable

    def _add(self, node: fx.Node) -> None:
        if node.op == "get_attr":
            value = attribute_of(node, self._module)
            if isinstance(value, fx.GraphModule):
                self._arguments[node] = BodyArgument(_LiveGraph(value))
            else:
                self._variable(node)
            return
        if node.target is operator.getitem:
            items, index = self._argument(node.args)
            if isinstance(items, list) and isinstance(index, int) and index < len(items):
                self._arguments[node] = items[index]
                return
        schema = schema_of(node.target)
        names = range(len(node.args)) if schema is None else schema.defaults
        arguments: dict[Any, Any] = dict(zip(names, self._argument(node.args), strict=False))
        arguments.update((name, self._argument(value)) for name, value in node.kwargs.items())
        target = _target_name(node.target)
        declared = schema.written if schema and schema.namespace != "aten" else ()
        self.calls.append(
            GraphCall(target, arguments, list(node.kwargs), self._results(node), node, declared)
        )

    def _results(self, node: fx.Node) -> list[Variable]:
        values = node.meta.get("val")
        if not isinstance(values, tuple | list):
            return [self._variable(node)]
        results = [Variable(f"{node.name}.{index}") for index in range(len(values))]
        self._values.update(zip(results, values, strict=True))
        self._arguments[node] = results
        return results

    def _argument(self, value: Any) -> Any:
        if isinstance(value, fx.Node):
            return self._arguments[value]
        if isinstance(value, dict):
            value = list(value.values())
        return list(map(self._argument, value)) if isinstance(value, tuple | list) else value


def _size(size: Any) -> RecordedSize:
    return size if isinstance(size, int) else str(_formula(expression(size)))


@lru_cache(maxsize=4096)
def _target_name(target: Any) -> str:
    if name := higher_order_name(target):
        return f"higher_order.{name}"
    if schema_of(target):
        return str(target)
    return f"{getattr(target, '__module__', '')}.{getattr(target, '__name__', target)}"
