"""Giving the graph in an archive's JSON the form that the analysis of limits reads."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from exportkit._contract.limits.graph import (
    BodyArgument,
    GraphCall,
    ProgramGraph,
    RecordedSize,
    StoredTensor,
    Variable,
)
from exportkit._contract.limits.ops import INTEGERS
from exportkit._contract.read.archive import DTYPES, Archive

_BY_KEYWORD = 2
_NUMBER_TABLES = {
    "sym_int_values": "int64",
    "sym_bool_values": "bool",
    "sym_float_values": "float64",
}
_STATE_NAMES = {
    "parameter": "parameter_name",
    "buffer": "buffer_name",
    "tensor_constant": "tensor_constant_name",
}
_MUTATION_NAMES = {"buffer_mutation": "buffer_name", "parameter_mutation": "parameter_name"}


def saved_graph(archive: Archive, paths: Sequence[str]) -> ProgramGraph:
    """`paths` has the path of each of the user's inputs."""
    module = archive.model["graph_module"]
    graph, signature = _SavedGraph(module["graph"]), module["signature"]
    inputs, stored = [], {}
    for variable, spec in zip(graph.inputs, signature["input_specs"], strict=True):
        ((kind, content),) = spec.items()
        if kind in ("user_input", "constant_input"):
            inputs.append(variable)
        elif kind in _STATE_NAMES and variable is not None:
            name = content[_STATE_NAMES[kind]]
            memory = archive.member_of(name) if graph.kind(variable)[0] in INTEGERS else None
            stored[variable] = StoredTensor(name, memory or name, partial(archive.elements, name))
    updated = (
        spec[kind][key]
        for spec in signature["output_specs"]
        for kind, key in _MUTATION_NAMES.items()
        if kind in spec
    )
    named = {variable: path for variable, path in zip(inputs, paths, strict=True) if variable}
    updates = (spec.get("user_input_mutation") for spec in signature["output_specs"])
    updated_inputs = frozenset(update["user_input_name"] for update in updates if update)
    return ProgramGraph(graph, named, stored, frozenset(updated), updated_inputs)


class _SavedGraph:
    def __init__(self, data: Any) -> None:
        self._data = data
        self.inputs = _variables(map(_argument, data["inputs"]))
        self.calls = list(map(_call, data["nodes"]))
        self.outputs = list(map(_argument, data["outputs"]))

    def kind(self, variable: Variable) -> tuple[str, bool]:
        if (tensor := self._data["tensor_values"].get(variable)) is not None:
            return DTYPES.get(tensor["dtype"], ""), True
        for table, dtype in _NUMBER_TABLES.items():
            if variable in self._data.get(table, ()):
                return dtype, False
        return "", True

    def sizes(self, variable: Variable) -> Sequence[RecordedSize] | RecordedSize | None:
        if (tensor := self._data["tensor_values"].get(variable)) is not None:
            return list(map(_size, tensor["sizes"]))
        tables = (self._data.get(table, {}) for table in ("sym_int_values", "sym_bool_values"))
        return next((_size(table[variable]) for table in tables if variable in table), None)

    def origin(self, call: GraphCall) -> tuple[str, str]:
        metadata = call.node.get("metadata", {})
        innermost = metadata.get("nn_module_stack", "").rpartition(";")[2]
        path = "".join(innermost.split(",")[1:2])  # It stands between a key and a class.
        return metadata.get("torch_fn", "").rpartition(".")[2], path


def _call(node: Any) -> GraphCall:
    target, inputs = node["target"].removeprefix("torch.ops."), node["inputs"]
    keywords = [each["name"] for each in inputs if each.get("kind") == _BY_KEYWORD]
    by_position = target.startswith("higher_order.")
    arguments = {
        index if by_position and each["name"] not in keywords else each["name"]: _argument(
            each["arg"]
        )
        for index, each in enumerate(inputs)
    }
    results = list(map(_argument, node["outputs"]))
    if len(results) == 1 and isinstance(results[0], list):
        results = results[0]
    return GraphCall(target, arguments, keywords, _variables(results), node)


def _variables(arguments: Any) -> list[Variable | None]:
    return [each if isinstance(each, Variable) else None for each in arguments]


def _argument(data: Any) -> Any:
    """An argument is a dict with one key, such as `as_int`, or a list or a literal inside one."""
    match data:
        case list():
            return list(map(_argument, data))
        case {"graph": graph}:
            return BodyArgument(_SavedGraph(graph))
        case {"name": str(name)} | {"as_name": str(name)}:
            return Variable(name)
        case {"as_none": _}:
            return None
        case {"as_float": number}:
            return float(number)  # NaN and the infinities are saved as text.
        case dict():
            values = list(map(_argument, data.values()))
            return values[0] if len(values) == 1 else values
    return data


def _size(data: Any) -> RecordedSize:
    size: RecordedSize = data["as_expr"]["expr_str"] if "as_expr" in data else int(*data.values())
    return size
