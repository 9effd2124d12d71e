"""Naming a program's placeholders after what they stand for."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import starmap
from typing import Any

from torch.export import ExportedProgram
from torch.export.graph_signature import CustomObjArgument, InputKind, InputSpec
from torch.fx import Node

from exportkit._errors import GraphError, require_type
from exportkit._graph.names import identifier, is_safe_name, rename_placeholders_
from exportkit._program.arguments import input_paths, repair_arguments_
from exportkit._program.signature import renamed_argument, renamed_call, renamed_target
from exportkit._program.state.lookup import input_specs
from exportkit._text import did_you_mean, listed
from exportkit._torch.shapes.environments import mend_loaded_
from exportkit._torch.trees.nodes import label_of

PREFIXES = {
    InputKind.PARAMETER: "p_",
    InputKind.BUFFER: "b_",
    InputKind.CONSTANT_TENSOR: "c_",
    InputKind.CUSTOM_OBJ: "obj_",
}


def name_placeholders_(program: ExportedProgram, names: Mapping[str, str] | None = None) -> None:
    """Name every placeholder after what it stands for, in subgraphs too.

    A user input is named after its argument and its path in it, such as `x_b_0`. State is named
    after its qualified name, behind `p_`, `b_`, `c_` or `obj_`. Effect tokens are `token`,
    `token_1` and so on. A name that is taken, or is a keyword, a builtin or a global of the
    generated code, gets a numeric suffix.

    The program is called as before, unless `module()` cannot have an argument of that name, such
    as `"class"` or `"a.b"`. Then the argument is renamed too, here to `class_1` and `a_b`.

    Examples:
        >>> program = torch.export.export(torch.nn.Linear(2, 3), (torch.ones(2),))
        >>> ek.name_placeholders_(program, {"input": "features"})
        >>> program.graph.find_nodes(op="placeholder")
        [p_weight, p_bias, features]

    Args:
        program: The program to edit.
        names: The wanted name for the current name of some placeholders.

    Raises:
        GraphError: `names` has a key that is not a placeholder, or a value that is repeated or
            cannot be used as it is.
    """
    specs = input_specs(program)
    overrides = _overrides(specs, names or {})
    inputs = [node for node, spec in specs.items() if spec.kind is InputKind.USER_INPUT]
    wanted = {node: lifted_name(spec.kind, spec.target) for node, spec in specs.items()}
    wanted |= dict(zip(inputs, starmap(path_name, input_paths(program)), strict=True))
    first = [*overrides, *inputs]
    renamed = rename_placeholders_(program.graph_module, wanted | overrides, first=first)
    renamed |= {spec.arg.name: node.name for node, spec in specs.items() if spec.arg.name}
    for node, spec in specs.items():
        spec.arg = replace(spec.arg, name=node.name)
    for node in program.graph.nodes:
        if isinstance(node.meta.get("val"), CustomObjArgument):
            node.meta["val"] = replace(node.meta["val"], name=node.name)
    for result in program.graph_signature.output_specs:
        result.arg = renamed_argument(result.arg, renamed)
        result.target = renamed_target(result, renamed)
    for entry in program.module_call_graph:
        entry.signature = entry.signature and renamed_call(entry.signature, renamed)
    mend_loaded_(program.graph_module)
    repair_arguments_(program)


def lifted_name(kind: InputKind, target: str | None) -> str:
    """The name for the placeholder of state or of an effect token, before it is made unique."""
    return identifier(f"{PREFIXES[kind]}{target}".lower()) if kind in PREFIXES else "token"


def path_name(argument: str, path: Iterable[Any]) -> str:
    """The name for the input at this pytree path in an argument, before it is made unique."""
    return identifier("_".join([argument, *(str(label_of(key, key)) for key in path)]).lower())


def _overrides(specs: Mapping[Node, InputSpec], names: Mapping[str, str]) -> dict[Node, str]:
    """Check the names that the user asked for, and key them by their nodes."""
    require_type("names", names, Mapping, advice="map current names to wanted names")
    nodes = {node.name: node for node in specs}
    taken: set[str] = set()
    for current, wanted in names.items():
        if current not in nodes:
            hint = did_you_mean(str(current), nodes, f"the choices are {listed(nodes)}")
            raise GraphError(f"no placeholder is named {current!r}; {hint}")
        if not isinstance(wanted, str) or not is_safe_name(wanted):
            raise GraphError(
                f"cannot name {current!r} {wanted!r}. Choose an ASCII identifier that is not a "
                "keyword, a builtin or a global of the generated code."
            )
        if wanted in taken:
            raise GraphError(f"two placeholders cannot both be named {wanted!r}")
        taken.add(wanted)
    return {nodes[current]: wanted for current, wanted in names.items()}
