"""Carrying the `meta` of state from one graph to another, by qualified name.

A program's state is lifted: each value is an input of the graph. A graph module such as
`program.module()` owns its state instead, and reads it with `get_attr` nodes.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import GraphModule, Node

from exportkit._errors import GraphError, require_type
from exportkit._graph.copy import copy_meta
from exportkit._graph.types.fake import graph_module_of
from exportkit._graph.walk import attribute_of, placeholders, weights_of_callee
from exportkit._program.naming import PREFIXES
from exportkit._program.state.lookup import state_specs, values_of
from exportkit._torch.fx.codegen import nested_call_of
from exportkit._torch.objects import object_class
from exportkit._torch.shapes.environments import mend_loaded_
from exportkit._torch.storage import view_key

Metadata = Mapping[str, Mapping[str, Any]]

_PERSISTENT = "exportkit.persistent"
# These keys describe a node of one trace, and would be wrong on the nodes of another.
_TRACE_KEYS = frozenset(
    {
        *("val", "example_value", "tensor_meta", "tensor_dict", "unbacked_bindings", "grapharg"),
        *("from_node", "desc", "seq_nr", "original_aten", "eager_input_vals"),
        *("nn_module_stack", "stack_trace", "source_fn_stack", "torch_fn"),
    }
)


def collect_metadata(source: GraphModule | ExportedProgram) -> dict[str, dict[str, Any]]:
    """Return the metadata of each parameter, buffer and constant, by qualified name.

    Examples:
        >>> program = torch.export.export(torch.nn.Linear(2, 3), (torch.ones(2),))
        >>> ek.named_state(program)["weight"].node.meta["bits"] = 4
        >>> ek.collect_metadata(program)
        {'weight': {'bits': 4}, 'bias': {}}

    Args:
        source: A program, or a graph module that owns its weights, such as `program.module()`.
            The weights of a submodule that is called whole take the metadata of that call.

    Returns:
        Copies of the `meta` dictionaries, without what describes the trace itself, such as `val`
        and `stack_trace`. A non-persistent buffer also has `"exportkit.persistent": False`.

    Raises:
        GraphError: `source` is a program's `graph_module`, which does not know its state's names.
    """
    nodes = _state_nodes(source)
    if isinstance(source, GraphModule):
        calls = source.graph.find_nodes(op="call_module")
        nodes[:0] = [(name, call) for call in calls for name in weights_of_callee(call, source)]
    metadata: dict[str, dict[str, Any]] = {}
    for name, node in nodes:
        _merge_(metadata.setdefault(name, {}), node.meta)
    for name in _non_persistent(source):
        metadata.setdefault(name, {})[_PERSISTENT] = False
    return metadata


def restore_metadata_(program: GraphModule | ExportedProgram, metadata: Metadata) -> None:
    """Put collected metadata on the state of the same names.

    Keys that a node already has are replaced, and `custom` tags are merged. No `val` changes. A
    buffer that was non-persistent becomes so again. Names that the program lacks are skipped,
    because retracing drops unused state.

    Examples:
        >>> program = torch.export.export(torch.nn.Linear(2, 3), (torch.ones(2),))
        >>> retraced = torch.export.export(program.module(), (torch.ones(2),))
        >>> ek.restore_metadata_(retraced, {"weight": {"bits": 4}})
        >>> ek.named_state(retraced)["weight"].node.meta["bits"]
        4

    Args:
        program: A program, or a graph module that owns its weights.
        metadata: What `collect_metadata` returned.

    Raises:
        GraphError: `program` is a program's `graph_module`, which does not know its state's names.
    """
    require_type("program", program, ExportedProgram, GraphModule)
    if not isinstance(metadata, Mapping) or not all(
        isinstance(meta, Mapping) for meta in metadata.values()
    ):
        raise TypeError("metadata must map qualified names to dictionaries, as collect_metadata's")
    nodes = _state_nodes(program)
    tied = _ties_without_nodes(program, {name for name, _ in nodes})
    for name, node in nodes:
        for source in (*tied.get(name, ()), name):
            _merge_(node.meta, metadata.get(source, {}))
    non_persistent = {name for name, meta in metadata.items() if meta.get(_PERSISTENT) is False}
    if isinstance(program, ExportedProgram):
        _move_to_constants_(program, non_persistent)
        mend_loaded_(program.graph_module)
    else:
        _register_as_non_persistent_(program, non_persistent)


def _merge_(meta: dict[str, Any], other: Mapping[str, Any]) -> None:
    """Copy into `meta` the entries of `other` that stay true in another trace."""
    kept = copy_meta({k: v for k, v in other.items() if k not in _TRACE_KEYS and k != _PERSISTENT})
    if isinstance(meta.get("custom"), dict) and isinstance(kept.get("custom"), dict):
        kept["custom"] = meta["custom"] | kept["custom"]
    meta.update(kept)


def _state_nodes(source: GraphModule | ExportedProgram) -> list[tuple[str, Node]]:
    if isinstance(source, ExportedProgram):
        return [(str(spec.target), node) for node, spec in state_specs(source).items()]
    graph = graph_module_of(source).graph
    nodes = [
        (node.target, node)
        for node in graph.find_nodes(op="get_attr")
        if _is_state(attribute_of(node, source))
    ]
    owns_nothing = not nodes and not source.state_dict()
    is_flat = nested_call_of(graph) is None  # The graph of `program.module()` is not.
    if owns_nothing and is_flat and any(map(_is_lifted_state, placeholders(graph))):
        raise GraphError(
            "this graph takes its weights as inputs, so it does not know their names. Pass the "
            "program itself, not its graph_module."
        )
    return nodes


def _is_state(value: object) -> bool:
    return isinstance(value, torch.Tensor) or object_class(value) is not None


def _is_lifted_state(node: Node) -> bool:
    # We go by the name, because in a loaded program a fake parameter looks like any other tensor.
    return "val" in node.meta and node.name.startswith(tuple(PREFIXES.values()))


def _non_persistent(source: GraphModule | ExportedProgram) -> list[str]:
    if isinstance(source, ExportedProgram):
        return list(source.graph_signature.non_persistent_buffers)
    saved = source.state_dict(keep_vars=True)
    return [name for name, _ in source.named_buffers(remove_duplicate=False) if name not in saved]


def _ties_without_nodes(
    program: GraphModule | ExportedProgram, present: set[str]
) -> dict[str, list[str]]:
    """For each name, the other names of the same tensor that have no placeholder.

    A strict export gives tied weights one placeholder, which takes the metadata of all the names.
    """
    if not isinstance(program, ExportedProgram):
        return {}
    values = values_of(program)
    absent: dict[Hashable, list[str]] = {}
    for name, value in values.items():
        if name not in present:
            absent.setdefault(view_key(value), []).append(name)
    return {name: absent.get(view_key(value), []) for name, value in values.items()}


def _move_to_constants_(program: ExportedProgram, names: set[str]) -> None:
    """Make these buffers non-persistent, which a program keeps in `constants`."""
    for spec in program.graph_signature.input_specs:
        if spec.kind is InputKind.BUFFER and spec.persistent and spec.target in names:
            spec.persistent = False
            program.constants[spec.target] = program.state_dict.pop(spec.target)


def _register_as_non_persistent_(module: GraphModule, names: set[str]) -> None:
    for name, buffer in list(module.named_buffers(remove_duplicate=False)):
        if name in names:
            owner, _, field = name.rpartition(".")
            module.get_submodule(owner).register_buffer(field, buffer, persistent=False)
