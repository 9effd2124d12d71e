"""The order of the model's parameters, which says what a positional argument means.

torch records keyword arguments in the order in which the example happened to list them.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterator

from torch import nn
from torch.export import ExportedProgram

from exportkit._formats.notes import POSITIONAL_NAMES
from exportkit._pytree.signatures import POSITIONAL, names_of_kind
from exportkit._text import full_name


def positional_names(program: ExportedProgram) -> tuple[str, ...]:
    """The parameter of `forward` that each position fills; empty if that is not known.

    It is known if `record_positional_names_` stored it, or if the model's class, whose name is
    in the graph, is defined in this process. Nothing is imported.
    """
    stored = program.graph_module.meta.get("custom", {}).get(POSITIONAL_NAMES)
    if stored is not None:
        return tuple(stored)
    call = program.module_call_graph[0].signature
    used = set(call.forward_arg_names or ()) if call else set()
    signatures = (inspect.signature(cls.forward) for cls in _model_classes(program))
    orders = {
        tuple(names_of_kind(signature, *POSITIONAL)[1:])
        for signature in signatures
        if _takes(signature, used)
    }
    return orders.pop() if len(orders) == 1 else ()


def record_positional_names_(program: ExportedProgram, signature: inspect.Signature) -> None:
    """Store the order of the model's parameters where stock save and load keep it."""
    meta = program.graph_module.meta
    meta["custom"] = {
        **meta.get("custom", {}),
        POSITIONAL_NAMES: names_of_kind(signature, *POSITIONAL),
    }


def _takes(signature: inspect.Signature, names: set[str]) -> bool:
    open_ended = any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values())
    return open_ended or names <= signature.parameters.keys()


def _model_classes(program: ExportedProgram) -> Iterator[type[nn.Module]]:
    stacks = (node.meta.get("nn_module_stack", {}) for node in program.graph.nodes)
    name = next((cls for stack in stacks for path, cls in stack.values() if path == ""), None)
    unseen = [nn.Module] if name else []
    while unseen:
        cls = unseen.pop()
        unseen.extend(cls.__subclasses__())
        if full_name(cls) == name and callable(cls.forward):
            yield cls
