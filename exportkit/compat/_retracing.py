"""The metadata, constants and state that an exporter carries over when it traces a module again."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch.export.graph_signature import ExportGraphSignature, InputKind
from torch.fx import GraphModule, Node

from exportkit._graph.copy import copy_meta
from exportkit._graph.walk import attribute_of, placeholders, weights_of_callee
from exportkit._torch.modules import holder_of
from exportkit._torch.operators import higher_order_name
from exportkit._torch.shapes.fake import fake_mode_of
from exportkit._torch.tracing.exporter import TRACED_META_KEYS, ConstantAttrMap

_NOT_FOR_PLACEHOLDERS = {"nn_module_stack", "stack_trace"}
_ABOUT_THE_VALUE = {"val", "tensor_meta"}


def _collect_param_buffer_metadata(mod: GraphModule) -> dict[str, Any]:
    """For each attribute's qualified name, a copy of the metadata of the node that reads it.

    An attribute also gets the tracer's metadata, such as `torch_fn`, from the last op that uses it.
    """
    metadata: dict[str, Any] = {}
    for node in mod.graph.nodes:
        metadata |= {name: copy_meta(node.meta) for name in _attributes_read(node, mod)}
        if node.op == "call_function" and higher_order_name(node.target) is None:
            notes = {k: node.meta[k] for k in TRACED_META_KEYS if k in node.meta and k != "custom"}
            for used in node.all_input_nodes:
                if used.op == "get_attr" and used.target in metadata:
                    metadata[used.target] |= copy_meta(notes)
    return metadata


def _attributes_read(node: Node, root: GraphModule) -> Iterator[str]:
    if node.op == "get_attr" and not isinstance(attribute_of(node, root), GraphModule):
        yield str(node.target)
    elif node.op == "call_module":
        yield from weights_of_callee(node, root)


def _populate_param_buffer_metadata_to_new_gm(
    params_buffers_to_node_meta: dict[str, Any], gm: GraphModule, new_sig: ExportGraphSignature
) -> None:
    """Put collected metadata on the placeholders of parameters and buffers.

    A collected `val` is left out unless it describes the same tensor in the same fake mode.
    """
    names = {**new_sig.inputs_to_parameters, **new_sig.inputs_to_buffers}
    for node in placeholders(gm.graph):
        if (name := names.get(str(node.target))) in params_buffers_to_node_meta:
            collected = copy_meta(params_buffers_to_node_meta[name])
            old, new = (_tensor_type(meta.get("val")) for meta in (collected, node.meta))
            fits = "val" not in node.meta or old == new
            skipped = _NOT_FOR_PLACEHOLDERS if fits else _NOT_FOR_PLACEHOLDERS | _ABOUT_THE_VALUE
            node.meta.update({k: value for k, value in collected.items() if k not in skipped})


def _tensor_type(value: object) -> object:
    if not isinstance(value, torch.Tensor):
        return None
    # Comparing symbolic sizes themselves would add guards.
    return fake_mode_of(value), value.dtype, value.device, str(value.shape), value.requires_grad


def _collect_and_set_constant_attrs(
    graph_signature: ExportGraphSignature, constants: dict[str, Any], mod: torch.nn.Module
) -> ConstantAttrMap:
    """Make a program's constants plain attributes of its `module()`, and map each to its names."""
    names = ConstantAttrMap()
    buffers = set(graph_signature.non_persistent_buffers)
    for name, value in constants.items():
        if name not in buffers:
            path, _, field = name.rpartition(".")
            owner = mod.get_submodule(path)
            holder_of(owner, field).pop(field, None)
            setattr(owner, field, value)
            names.add(value, name)
    return names


def _overwrite_signature_for_non_persistent_buffers(
    old_sig: ExportGraphSignature, new_sig: ExportGraphSignature
) -> ExportGraphSignature:
    """Mark in `new_sig` the buffers that `old_sig` does not persist, and return it."""
    names = set(old_sig.non_persistent_buffers)
    for buffer in (spec for spec in new_sig.input_specs if spec.kind is InputKind.BUFFER):
        buffer.persistent = False if buffer.target in names else buffer.persistent
    return new_sig


def remove_proxy_from_state_dict(state_dict: dict[str, Any], in_place: bool) -> dict[str, Any]:
    """The state without the `proxy` attribute that tracing leaves on tensors.

    In place, the attribute is deleted. Otherwise a new dictionary holds copies of those tensors.
    """
    traced = {name: value for name, value in state_dict.items() if hasattr(value, "proxy")}
    if not in_place:
        return {**state_dict, **{name: value.detach().clone() for name, value in traced.items()}}
    for value in {id(value): value for value in traced.values()}.values():
        del value.proxy
    return state_dict
