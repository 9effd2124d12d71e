"""Reading the spec from the JSON that `torch.export.save` writes for a program.

The layout is that of `torch/_export/serde/schema.py`, major version 8.
"""

from __future__ import annotations

import json
import math
import warnings
from collections.abc import Hashable, Iterator
from dataclasses import replace
from typing import Any

from exportkit._contract import containers
from exportkit._contract.json.read import require_short_paths
from exportkit._contract.limits.analysis import Analysis
from exportkit._contract.read.archive import DTYPES, Archive
from exportkit._contract.read.conditions import Recorded, make_spec
from exportkit._contract.read.notes import with_notes
from exportkit._contract.read.outputs import with_outputs
from exportkit._contract.read.saved_graph import saved_graph
from exportkit._contract.spec import (
    ROOT_DEPTH,
    ConstantLeaf,
    Leaf,
    NumberLeaf,
    ObjectLeaf,
    Spec,
    SpecNode,
    TensorLeaf,
    ValueCounter,
    input_paths,
)
from exportkit._errors import FormatError, UnsupportedError
from exportkit._formats import constants
from exportkit._formats.notes import DIM_NAMES, POSITIONAL_NAMES
from exportkit._formats.type_names import MAPPINGS, SEQUENCES, plain_name
from exportkit._symbolic.expressions import UNDEFINED, Expr
from exportkit._symbolic.intervals import Interval
from exportkit._symbolic.parse import Parser
from exportkit._torch.higher_order import ALWAYS_RUN
from exportkit._torch.spellings import ASSERT_SCALAR_NAME, READS_NO_DATA

SCHEMA_MAJOR = 8

LAYOUTS = {
    1: "sparse_coo",
    2: "sparse_csr",
    3: "sparse_csc",
    4: "sparse_bsr",
    5: "sparse_bsc",
    6: "_mkldnn",
    7: "strided",
}
_NO_GUARDS = (
    "conditions on sizes: torch saved none before 2.9, so the program may be wrong at some sizes "
    "that the contract accepts; export and save the model with a later torch"
)
MALFORMED = (LookupError, AttributeError, RecursionError, *UNDEFINED)
"""What reading JSON raises where it lacks a key, or has a value of the wrong type."""


def read_saved_program(archive: Archive) -> tuple[Spec, frozenset[str]]:
    """The spec, and the paths of the tensors whose data the graph never reads."""
    try:
        if (major := archive.model["schema_version"]["major"]) != SCHEMA_MAJOR:
            raise FormatError(
                f"the program has torch's format {major:d}, but this exportkit reads "
                f"{SCHEMA_MAJOR}; load it with torch and use InputContract.from_program"
            )
        return _ArchiveReader(archive).read()
    except UnsupportedError as error:
        raise FormatError(str(error)) from None
    except MALFORMED as error:
        raise FormatError(f"the program's JSON is damaged: {error!r:.200}") from None


class _ArchiveReader:
    def __init__(self, archive: Archive) -> None:
        self._archive = archive
        self._model = model = archive.model
        self._module = model["graph_module"]
        self._graph = self._module["graph"]
        self._counter = ValueCounter()
        self._parser = Parser()
        self._examples: dict[Expr, int] = {}
        self._inputs = [
            spec["user_input"]["arg"] if "user_input" in spec else spec["constant_input"]["value"]
            for spec in self._module["signature"]["input_specs"]
            if "user_input" in spec or "constant_input" in spec
        ]

    def read(self) -> tuple[Spec, frozenset[str]]:
        signature = self._module["module_call_graph"][0]["signature"]
        _, tree = json.loads(signature["in_spec"])
        call = self._node(tree, self._inputs[::-1], ROOT_DEPTH)
        arguments = containers.arguments_of(call, signature.get("forward_arg_names"))
        require_short_paths(arguments)
        notes = json.loads(self._module.get("metadata", {}).get("custom", "{}"))
        arguments = with_notes(arguments, notes)
        ranges = self._model["range_constraints"]
        recorded = Recorded(
            ranges=[(size, _interval(limits)) for size, limits in ranges.items()],
            guards=self._model.get("guards_code", []),
            assertions=list(_assertions(self._graph)),
            names=notes.get(DIM_NAMES, {}),
            examples=self._examples,
        )
        spec, dims = make_spec(arguments, recorded)
        if any(argument.keyword for argument in arguments):
            spec = replace(spec, positional_names=tuple(notes.get(POSITIONAL_NAMES, ())))
        spec = with_outputs(spec, lambda: self._outputs(signature["out_spec"]), dims)
        graph = saved_graph(self._archive, input_paths(arguments))
        spec = Analysis(spec, graph, dims).spec()
        if spec.dims and "guards_code" not in self._model:
            warnings.warn(f"the archive lacks its {_NO_GUARDS}", stacklevel=1)
            spec = replace(spec, unproven=(f"the {_NO_GUARDS}", *(spec.unproven or ())))
        return spec, frozenset(self._unread(spec))

    def _outputs(self, structure: str) -> SpecNode:
        specs = self._module["signature"]["output_specs"]
        results = [spec["user_output"]["arg"] for spec in specs if "user_output" in spec]
        self._counter, self._examples = ValueCounter(), {}
        return self._node(json.loads(structure)[1], results[::-1], 0)

    def _unread(self, spec: Spec) -> Iterator[str]:
        readers = [node for node in self._graph["nodes"] if _op(node) not in READS_NO_DATA]
        operands = [each["arg"] for node in readers for each in node["inputs"]]
        read = set(_tensor_names([operands, self._graph["outputs"]]))
        paths = input_paths(spec.arguments)
        for path, argument in zip(paths, self._inputs, strict=True):
            if "as_tensor" in argument and argument["as_tensor"]["name"] not in read:
                yield path

    def _node(self, tree: Any, pending: list[Any], depth: int) -> SpecNode:
        self._counter.count(depth)
        if tree["type"] is None:
            return self._leaf(pending.pop())
        children = tuple(self._node(child, pending, depth + 1) for child in tree["children_spec"])
        name, context = plain_name(tree["type"]), tree["context"]
        if name == "collections.namedtuple":
            fields = self._module["treespec_namedtuple_fields"][context]["field_names"]
            return containers.record(context, fields, children)
        if name in SEQUENCES:
            return containers.sequence(name, children)
        if name in MAPPINGS:
            return containers.mapping(name, saved_keys(context), children)
        return containers.registered(name, context, children)

    def _leaf(self, argument: Any) -> Leaf:
        match argument:
            case {"as_tensor": {"name": name}}:
                return self._tensor(self._graph["tensor_values"][name])
            case {"as_sym_int": {"as_name": name}}:
                size = self._size(self._graph["sym_int_values"][name])
                return ConstantLeaf.of(size) if isinstance(size, int) else NumberLeaf("int", size)
            case {"as_sym_int": {"as_int": value}} | {"as_sym_bool": {"as_bool": value}}:
                return ConstantLeaf.of(value)
            case {"as_sym_float": _} | {"as_sym_bool": _}:
                return NumberLeaf("float" if "as_sym_float" in argument else "bool")
            case {"as_custom_obj": {"class_fqn": name}}:
                return ObjectLeaf(name)
            case {"as_float": number}:
                return ConstantLeaf.of(float(number))  # NaN and the infinities are saved as text.
            case {"as_int": value} | {"as_bool": value} | {"as_string": value}:
                return ConstantLeaf.of(value)
            case {"as_none": _}:
                return ConstantLeaf.of(None)
        raise ValueError(f"an input is {argument}")

    def _tensor(self, data: Any) -> TensorLeaf:
        if data["dtype"] not in DTYPES:
            raise FormatError(
                f"an input has the dtype number {data['dtype']:d}, which this exportkit does not "
                "know; load the program with torch and use InputContract.from_program"
            )
        device, index = data["device"]["type"], data["device"].get("index")
        layout = LAYOUTS[data["layout"]]
        return TensorLeaf(
            dtype=DTYPES[data["dtype"]],
            device=device if index is None else f"{device}:{index}",
            layout=layout,
            shape=tuple(map(self._size, data["sizes"])),
            strides=tuple(map(self._size, data["strides"] if layout == "strided" else ())),
        )

    def _size(self, data: Any) -> Expr:
        if "as_int" in data:
            return int(data["as_int"])
        expr = self._parser.parse(data["as_expr"]["expr_str"])
        if hint := data["as_expr"].get("hint"):
            self._examples.setdefault(expr, hint["as_int"])
        return expr


def saved_keys(context: Any) -> list[Hashable]:
    """The keys of a mapping, from the context that torch saves for it."""
    keys = json.loads(context) if isinstance(context, str) else context["dict_context"]
    return list(map(_key, keys))


def _key(data: Any) -> Hashable:
    match data:
        case {"__enum__": True, "fqn": name, "name": member}:
            data = constants.decode({"enum": name, "member": member})
        case list():
            data = list(map(_key, data))
    return containers.saved_key(data)


def _interval(limits: Any) -> Interval:
    low, high = limits["min_val"], limits["max_val"]
    return -math.inf if low is None else int(low), math.inf if high is None else int(high)


def _op(node: Any) -> str:
    return str(node["target"]).removeprefix("torch.ops.")


def _assertions(graph: Any) -> Iterator[str]:
    for node in graph["nodes"]:
        arguments = [each["arg"] for each in node["inputs"]]
        if _op(node) == ASSERT_SCALAR_NAME:
            name = arguments[0].get("as_sym_bool", {}).get("as_name")
            if name and (test := graph["sym_bool_values"][name].get("as_expr")):
                yield test["expr_str"]
        elif _op(node).removeprefix("higher_order.") in ALWAYS_RUN:
            for argument in arguments:
                if "as_graph" in argument:
                    yield from _assertions(argument["as_graph"]["graph"])


def _tensor_names(data: Any) -> Iterator[str]:
    match data:
        case {"as_graph": _}:
            return
        case {"name": str(name)}:
            yield name
        case dict() | list():
            for item in data.values() if isinstance(data, dict) else data:
                yield from _tensor_names(item)
