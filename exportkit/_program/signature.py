"""Bringing a program's signature back in step with its graph."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch.export import ExportedProgram, ModuleCallEntry
from torch.export.graph_signature import (
    ArgumentSpec,
    ConstantArgument,
    CustomObjArgument,
    ExportGraphSignature,
    InputKind,
    InputSpec,
    OutputKind,
    OutputSpec,
    SymBoolArgument,
    SymFloatArgument,
    SymIntArgument,
    TensorArgument,
    TokenArgument,
)
from torch.fx import GraphModule, Node

from exportkit._errors import (
    GraphError,
    require_type,
)
from exportkit._graph.types.recorded import symbolic_values
from exportkit._graph.types.retype import retyped
from exportkit._graph.walk import (
    graph_modules,
    outputs,
    placeholders,
    used_children,
)
from exportkit._torch.programs import SpecViolationError, with_parts
from exportkit._torch.shapes.environments import mend_loaded_
from exportkit._torch.shapes.symbols import (
    expression,
    range_of,
)

_ARGUMENTS: dict[type, Any] = {
    torch.Tensor: TensorArgument,
    torch.SymInt: SymIntArgument,
    torch.SymFloat: SymFloatArgument,
    torch.SymBool: SymBoolArgument,
}


def sync_signature_(program: ExportedProgram) -> None:
    """Repair a program after its graph was edited.

    Outputs that were replaced, nodes that were renamed and state placeholders that were moved or
    erased are carried into the signature. New calls get their recorded type (`meta["val"]`), and
    the types after an edit are updated, inside control flow too. Subgraphs that nothing uses are
    dropped, and the code is generated again.

    Examples:
        >>> program = torch.export.export(torch.nn.Tanh(), (torch.ones(2),))
        >>> output = program.graph.output_node()
        >>> with program.graph.inserting_before(output):
        ...     negated = program.graph.call_function(torch.ops.aten.neg.default, output.args[0])
        >>> output.args = ((negated,),)
        >>> ek.sync_signature_(program)
        >>> program.graph_signature.user_outputs
        ('neg_default',)

    Args:
        program: The program to repair.

    Raises:
        GraphError: The graph is not valid, the edit would make a dynamic size static, or it changed
            how the program is called: it added or removed an output or a user input.
    """
    require_type("program", program, ExportedProgram)
    finish_edit_(program, recheck=True)


def finish_edit_(program: ExportedProgram, *, recheck: bool = False) -> None:
    """`sync_signature_` for our own edits, which leave no node with a type that is out of date."""
    signature = program.graph_signature
    with _refusing_invalid():
        program.graph.lint()
    matches = _match_inputs(program)
    renamed = {spec.arg.name: node.name for node, spec in matches.items()}
    with retyped(program.graph_module, recheck=recheck) as new_nodes:
        inputs = [replace(spec, arg=_argument(node, spec.arg)) for node, spec in matches.items()]
        results = _output_specs(program, renamed)
        calls = _module_calls(program, renamed)
        repaired = ExportGraphSignature(inputs, results)
        with _refusing_invalid():
            with_parts(program, graph_signature=repaired, module_call_graph=calls).validate()
    for name in {spec.target for spec in signature.input_specs} - {spec.target for spec in inputs}:
        forget_value_(program, name)
    signature.input_specs[:] = inputs
    signature.output_specs[:] = results
    program.module_call_graph[:] = calls
    user_inputs = [node for node, spec in matches.items() if spec.kind is InputKind.USER_INPUT]
    _add_ranges_(program, user_inputs, new_nodes)
    for node in matches:
        if node.target != node.name:
            node.target = node.name
    _refresh_(program.graph_module)
    mend_loaded_(program.graph_module)


def forget_value_(program: ExportedProgram, name: str | None) -> None:
    """Take a value out of whichever dictionary holds it."""
    if name is not None:
        program.state_dict.pop(name, None)
        program.constants.pop(name, None)


@contextmanager
def _refusing_invalid() -> Iterator[None]:
    try:
        yield
    except (SpecViolationError, RuntimeError) as error:
        raise GraphError(f"the edited program is not valid: {error}") from error


def _match_inputs(program: ExportedProgram) -> dict[Node, InputSpec]:
    """The spec of each placeholder, by name, or by position for one that was renamed."""
    nodes, specs = placeholders(program.graph), program.graph_signature.input_specs
    by_name = {spec.arg.name: spec for spec in specs}
    # Renaming a node, as a deep copy may, leaves its old name in its target.
    found = {node: by_name.pop(str(node.target), None) for node in nodes}
    found = {node: spec or by_name.pop(node.name, None) for node, spec in found.items()}
    matches = {}
    for index, (node, spec) in enumerate(found.items()):
        if spec is None and len(nodes) == len(specs):
            spec = by_name.pop(specs[index].arg.name, None)
        if spec is None:
            raise GraphError(
                f"placeholder '{node.name}' is not in the signature. Add weights with add_state_; "
                "for another user input, export again."
            )
        matches[node] = spec
    before, after = _user_inputs(specs), _user_inputs(matches.values())
    kinds = [spec.kind is InputKind.USER_INPUT for spec in matches.values()]
    if before != after or kinds != sorted(kinds):
        raise GraphError(
            f"the user inputs {before} must stay the last placeholders, in that order, because "
            "that is how the program is called. To change them, export again."
        )
    return matches


def _user_inputs(specs: Iterable[InputSpec]) -> list[str]:
    return [spec.arg.name for spec in specs if spec.kind is InputKind.USER_INPUT]


def _output_specs(program: ExportedProgram, renamed: dict[str, str]) -> list[OutputSpec]:
    results, specs = outputs(program.graph), program.graph_signature.output_specs
    if len(results) != len(specs):
        raise GraphError(
            f"the graph has {len(results)} outputs, but the signature has {len(specs)}. Outputs "
            "can be replaced, but to add or remove one, export again."
        )
    return [
        OutputSpec(spec.kind, _output_argument(result, spec), _target(spec, renamed))
        for result, spec in zip(results, specs, strict=True)
    ]


def _target(spec: OutputSpec, renamed: dict[str, str]) -> str | None:
    of_input = spec.kind in (OutputKind.USER_INPUT_MUTATION, OutputKind.GRADIENT_TO_USER_INPUT)
    return renamed.get(spec.target, spec.target) if of_input and spec.target else spec.target


def _output_argument(result: Any, spec: OutputSpec) -> ArgumentSpec:
    if not isinstance(result, Node):
        return ConstantArgument("", result)
    if spec.kind is OutputKind.TOKEN:
        return TokenArgument(result.name)
    argument = _argument(result, spec.arg)
    if isinstance(argument, ConstantArgument) and isinstance(argument.value, int):
        # torch takes a constant output to be a literal, so a node is described as a symbol.
        kind = SymBoolArgument if isinstance(argument.value, bool) else SymIntArgument
        return kind(result.name)
    return argument


def _argument(node: Node, old: ArgumentSpec) -> ArgumentSpec:
    if isinstance(old, TokenArgument | CustomObjArgument):
        return replace(old, name=node.name)
    value = node.meta.get("val")
    for kind, argument in _ARGUMENTS.items():
        if isinstance(value, kind):
            return argument(node.name)  # type: ignore[no-any-return]
    if isinstance(value, tuple | list):
        raise GraphError(f"'{node.name}' holds several values. Pick each with operator.getitem.")
    if isinstance(old, TensorArgument) or node.op != "placeholder":
        return ConstantArgument(node.name, value)
    return replace(old, name=node.name)


def _module_calls(program: ExportedProgram, renamed: dict[str, str]) -> list[ModuleCallEntry]:
    """The submodules' preserved signatures, without those whose nodes are gone."""
    names = {"", *(node.name for node in program.graph.nodes)}

    def follow(arguments: list[ArgumentSpec]) -> list[ArgumentSpec]:
        return [replace(a, name=renamed.get(a.name, a.name)) for a in arguments]

    entries = []
    for entry in program.module_call_graph:
        call = entry.signature
        if call is not None:
            call = replace(call, inputs=follow(call.inputs), outputs=follow(call.outputs))
            if any(argument.name not in names for argument in (*call.inputs, *call.outputs)):
                call = None if entry.fqn else replace(call, inputs=[], outputs=[])
        entries.append(ModuleCallEntry(entry.fqn, call))
    return entries


def _add_ranges_(program: ExportedProgram, inputs: list[Node], new_nodes: list[Node]) -> None:
    """Record the range of each input size, and of each size that a new node reads from data."""
    binding = [node for node in new_nodes if "unbacked_bindings" in node.meta]
    for node in (*inputs, *binding):
        for value in symbolic_values(node):
            size = expression(value)
            if isinstance(value, torch.SymInt) and size.free_symbols:
                program.range_constraints.setdefault(size, range_of(value))


def _refresh_(root: GraphModule) -> None:
    """Drop the subgraphs that no node names, and generate the code again."""
    for module in graph_modules(root):
        used = used_children(module.graph)
        for name, child in list(module.named_children()):
            if isinstance(child, GraphModule) and name not in used:
                delattr(module, name)
        module.recompile()
