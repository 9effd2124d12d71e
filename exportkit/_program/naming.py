"""Naming a program's placeholders after what they stand for."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from torch.export import ExportedProgram
from torch.export.graph_signature import (
    CustomObjArgument,
    ExportGraphSignature,
    InputKind,
    InputSpec,
    OutputKind,
)
from torch.fx import GraphModule, Node

from exportkit._errors import (
    GraphError,
    require_type,
)
from exportkit._graph.names import identifier, is_safe_name, rename_placeholders_
from exportkit._graph.walk import placeholders
from exportkit._program.arguments import input_paths, repair_arguments_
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
_NAMING_AN_INPUT = (OutputKind.USER_INPUT_MUTATION, OutputKind.GRADIENT_TO_USER_INPUT)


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
    overrides = _overrides(input_specs(program), names or {})
    inputs = [path_name(argument, path) for argument, path in input_paths(program)]
    renamed = name_graph_(program.graph_module, program.graph_signature, inputs, overrides)
    calls = [entry.signature for entry in program.module_call_graph if entry.signature]
    for call in calls:
        call.inputs = [_follow(argument, renamed) for argument in call.inputs]
        call.outputs = [_follow(argument, renamed) for argument in call.outputs]
    mend_loaded_(program.graph_module)
    repair_arguments_(program)


def name_graph_(
    module: GraphModule,
    signature: ExportGraphSignature,
    input_names: Iterable[str],
    overrides: Mapping[Node, str],
) -> dict[str, str]:
    """Name the placeholders of a lifted graph, and update its signature.

    Args:
        module: The graph's module.
        signature: Its signature.
        input_names: The wanted name of each user input in order, as from `path_name`.
        overrides: Names that come before all others.

    Returns:
        The new name for the old name of every node.
    """
    specs = dict(zip(placeholders(module.graph), signature.input_specs, strict=True))
    inputs = [node for node, spec in specs.items() if spec.kind is InputKind.USER_INPUT]
    wanted = {node: lifted_name(spec.kind, spec.target) for node, spec in specs.items()}
    wanted |= dict(zip(inputs, input_names, strict=True))
    renamed = rename_placeholders_(module, wanted | dict(overrides), first=[*overrides, *inputs])
    renamed |= {spec.arg.name: node.name for node, spec in specs.items() if spec.arg.name}
    for node, spec in specs.items():
        spec.arg = replace(spec.arg, name=node.name)
    for node in module.graph.nodes:
        if isinstance(node.meta.get("val"), CustomObjArgument):
            node.meta["val"] = replace(node.meta["val"], name=node.name)
    for result in signature.output_specs:
        result.arg = _follow(result.arg, renamed)
        if result.kind in _NAMING_AN_INPUT and result.target:
            result.target = renamed[result.target]
    return renamed


def lifted_name(kind: InputKind, target: str | None) -> str:
    """The wanted name of a state or token placeholder."""
    return identifier(f"{PREFIXES[kind]}{target}".lower()) if kind in PREFIXES else "token"


def path_name(argument: str, path: Iterable[Any]) -> str:
    """The wanted name of the input at this pytree key path inside an argument."""
    return identifier("_".join([argument, *(str(label_of(key, key)) for key in path)]).lower())


def _overrides(specs: Mapping[Node, InputSpec], names: Mapping[str, str]) -> dict[Node, str]:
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


def _follow(argument: Any, renamed: Mapping[str, str]) -> Any:
    return replace(argument, name=renamed.get(argument.name, argument.name))
