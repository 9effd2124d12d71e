"""The order of the parameters of the model's `forward`, which a program does not record.

torch records keyword arguments in the order in which the example listed them. To accept one of them
by position, we must know the order in the model.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterator

from torch import nn
from torch.export import ExportedProgram

from exportkit._formats.notes import POSITIONAL_NAMES
from exportkit._graph.stacks import stack_of
from exportkit._program.notes import add_note_, notes_of
from exportkit._program.signature import root_call
from exportkit._pytree.signatures import POSITIONAL, names_of_kind
from exportkit._text import full_name


def positional_names(program: ExportedProgram) -> tuple[str, ...]:
    """The parameters of `forward` that can be given by position, or nothing if they are unknown.

    They are known if `record_positional_names_` stored them. Otherwise the graph has the name of
    the model's class, which we look for among the classes of this process. Nothing is imported.
    """
    stored = notes_of(program).get(POSITIONAL_NAMES)
    if stored is not None:
        return tuple(stored)
    used = set(root_call(program).forward_arg_names or ())
    signatures = (inspect.signature(cls.forward) for cls in _model_classes(program))
    orders = {
        tuple(names_of_kind(signature, *POSITIONAL)[1:])
        for signature in signatures
        if _takes(signature, used)
    }
    return orders.pop() if len(orders) == 1 else ()


def record_positional_names_(program: ExportedProgram, signature: inspect.Signature) -> None:
    """Store the order of the parameters in a note, which `torch.export.save` and `load` keep."""
    add_note_(program, POSITIONAL_NAMES, names_of_kind(signature, *POSITIONAL))


def _takes(signature: inspect.Signature, names: set[str]) -> bool:
    open_ended = any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values())
    return open_ended or names <= signature.parameters.keys()


def _model_classes(program: ExportedProgram) -> Iterator[type[nn.Module]]:
    """The classes in this process that have the full name of the exported model's class."""
    stacks = map(stack_of, program.graph.nodes)
    name = next((cls for stack in stacks for path, cls in stack.values() if path == ""), None)
    unseen = [nn.Module] if name else []
    while unseen:
        cls = unseen.pop()
        unseen.extend(cls.__subclasses__())
        if full_name(cls) == name and callable(cls.forward):
            yield cls
