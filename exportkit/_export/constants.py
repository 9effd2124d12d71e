"""Making the constants of a call survive saving, and noting which arguments may be left out."""

from __future__ import annotations

import enum
import json
from inspect import Signature
from typing import Any

from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, OutputKind
from torch.fx.node import map_aggregate

from exportkit._errors import UnsupportedError
from exportkit._formats.constants import encode
from exportkit._formats.notes import ENUM_INPUTS, LEFT_OUT, SHORTHANDS
from exportkit._graph.walk import graph_modules, outputs
from exportkit._program.arguments import argument_names
from exportkit._program.notes import add_note_
from exportkit._program.signature import root_call
from exportkit._program.state.lookup import user_inputs
from exportkit._pytree.ignored import MARK, refuse_text
from exportkit._pytree.unpickling import allow_enum
from exportkit._torch.tracing.enums import save_enums_as_constants
from exportkit._torch.trees.constant_node import with_constants


def store_strings_in_structure_(program: ExportedProgram) -> None:
    """Move each string from the graph's outputs into the structure of the result.

    torch (2.13 to 2.16) saves a graph that returns a string, but cannot load it.
    """
    results, specs = outputs(program.graph), program.graph_signature.output_specs
    if not any(isinstance(result, str) for result in results):
        return
    pairs = list(zip(results, specs, strict=True))
    returned = [result for result, spec in pairs if spec.kind is OutputKind.USER_OUTPUT]
    strings = {index: value for index, value in enumerate(returned) if isinstance(value, str)}
    for text in strings.values():
        if MARK in text:
            refuse_text(text)
    call = root_call(program)
    call.out_spec = with_constants(call.out_spec, strings)
    program.graph.output_node().args = (tuple(x for x in results if not isinstance(x, str)),)
    specs[:] = [spec for result, spec in pairs if not isinstance(result, str)]
    program.graph_module.recompile()


def store_enums_in_note_(program: ExportedProgram) -> None:
    """Note each enum input, since a saved program has only a plain constant in its place."""
    inputs = user_inputs(program.graph, program.graph_signature)
    members = {}
    for index, (node, spec) in enumerate(inputs.items()):
        member = node.meta.get("val")
        if isinstance(member, enum.Enum) and not node.users and (data := _encoded(member)):
            members[str(index)] = json.loads(data)
            allow_enum(type(member))
            if isinstance(member, str):  # torch's guard would compare it with its own name.
                node.meta["val"] = member.value
                spec.arg = ConstantArgument(node.name, member.value)
    if not members:
        return
    add_note_(program, ENUM_INPUTS, members)
    save_enums_as_constants()
    for module in graph_modules(program.graph_module):
        for node in module.graph.nodes:
            node.args, node.kwargs = map_aggregate((node.args, node.kwargs), _plain)
        module.recompile()


def _plain(value: Any) -> Any:
    return value.value if isinstance(value, enum.Enum) and isinstance(value, int | str) else value


def note_defaults_(
    program: ExportedProgram, signature: Signature, given: list[tuple[str, Any]]
) -> None:
    """Let calls leave out each argument that was exported at its default.

    Args:
        given: The model's name and the example of each argument, in the order of the program's.
    """
    pairs = zip(argument_names(program), given, strict=True)
    if names := [name for name, example in pairs if is_default(signature, *example)]:
        add_note_(program, SHORTHANDS, {name: [dict(LEFT_OUT)] for name in names})


def is_default(signature: Signature, name: str, value: Any) -> bool:
    """Whether the value is a constant, and the same as the default of the parameter."""
    parameter = signature.parameters.get(name)
    data = None if parameter is None else _encoded(parameter.default)
    return data is not None and data == _encoded(value)


def _encoded(value: Any) -> str | None:
    try:
        return json.dumps(encode(value))
    except UnsupportedError:
        return None
