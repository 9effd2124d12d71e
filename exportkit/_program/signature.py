"""Updating a program's signature after its graph was edited.

The signature has a spec for each placeholder and each output, which names its node. The
`module_call_graph` names nodes too, for each submodule whose call signature was preserved.
"""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from itertools import zip_longest
from typing import Any

import torch
from torch.export import ExportedProgram, ModuleCallEntry, ModuleCallSignature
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

from exportkit._errors import GraphError, require_type
from exportkit._graph.calls import tensor_of
from exportkit._graph.types.recorded import example_sizes, symbolic_values
from exportkit._graph.types.retype import retyped
from exportkit._graph.walk import graph_modules, outputs, placeholders, used_children
from exportkit._text import type_of
from exportkit._torch.programs import SpecViolationError, with_parts
from exportkit._torch.shapes.environments import mend_loaded_
from exportkit._torch.shapes.symbols import expression, range_of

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
        GraphError: The graph is not valid, a buffer's update does not fit it, the edit would make a
            dynamic size static, or the edit added or removed an output or a user input.
    """
    require_type("program", program, ExportedProgram)
    finish_edit_(program, recheck=True)


def finish_edit_(
    program: ExportedProgram,
    *,
    recheck: bool = False,
    new_state: Mapping[Node, torch.Tensor] | None = None,
) -> None:
    """Do the work of `sync_signature_`, and by default work out the types of new nodes only.

    Our own edits leave no recorded type out of date. A user's may, so `recheck` checks them all.
    `new_state` has the tensor for each placeholder whose dtype or shape is about to change.
    """
    signature = program.graph_signature
    with _refusing_invalid():
        program.graph.lint()
    matches = _match_inputs(program)
    renamed = {spec.arg.name: node.name for node, spec in matches.items()}
    with retyped(program.graph_module, recheck=recheck, inputs=new_state) as new_nodes:
        if new_state or recheck:
            _require_updates_fit(program, matches, leniently=not new_state)
        inputs = [replace(spec, arg=_argument(node, spec.arg)) for node, spec in matches.items()]
        results = _output_specs(program, renamed)
        calls = _module_calls(program, renamed)
        repaired = ExportGraphSignature(inputs, results)
        with _refusing_invalid():
            with_parts(program, graph_signature=repaired, module_call_graph=calls).validate()
    for name in {spec.target for spec in signature.input_specs} - {spec.target for spec in inputs}:
        if name is not None:
            forget_value_(program, name)
    signature.input_specs[:] = inputs
    signature.output_specs[:] = results
    program.module_call_graph[:] = calls
    user_inputs = [node for node, spec in matches.items() if spec.kind is InputKind.USER_INPUT]
    _add_ranges_(program, user_inputs, new_nodes)
    for node in matches:
        if node.target != node.name:
            node.target = node.name
    _recompile_(program.graph_module)
    mend_loaded_(program.graph_module)


def forget_value_(program: ExportedProgram, name: str) -> None:
    """Remove a value from `state_dict` or `constants`, whichever holds it."""
    program.state_dict.pop(name, None)
    program.constants.pop(name, None)


def root_call(program: ExportedProgram) -> ModuleCallSignature:
    """The names of the program's arguments, and the structures of its arguments and result."""
    call: ModuleCallSignature | None = program.module_call_graph[0].signature
    assert call is not None
    return call


def renamed_argument(argument: ArgumentSpec, renamed: Mapping[str, str]) -> ArgumentSpec:
    """A copy of `argument` that has the new name of its node. `renamed` maps old names to new."""
    return replace(argument, name=renamed.get(argument.name, argument.name))


def renamed_call(call: ModuleCallSignature, renamed: Mapping[str, str]) -> ModuleCallSignature:
    """A copy of a module's call signature that has the new names of its nodes."""
    return replace(
        call,
        inputs=[renamed_argument(argument, renamed) for argument in call.inputs],
        outputs=[renamed_argument(argument, renamed) for argument in call.outputs],
        forward_arg_names=copy.copy(call.forward_arg_names),
    )


def renamed_target(spec: OutputSpec, renamed: Mapping[str, str]) -> str | None:
    """The target of an output, which changes if it is the name of a user input's placeholder."""
    of_input = spec.kind in (OutputKind.USER_INPUT_MUTATION, OutputKind.GRADIENT_TO_USER_INPUT)
    return renamed.get(spec.target, spec.target) if of_input and spec.target else spec.target


@contextmanager
def _refusing_invalid() -> Iterator[None]:
    try:
        yield
    except (SpecViolationError, RuntimeError) as error:
        raise GraphError(f"the edited program is not valid: {error}") from error


def _match_inputs(program: ExportedProgram) -> dict[Node, InputSpec]:
    """The spec of each placeholder. It is found by name, or by position if the node was renamed."""
    nodes, specs = placeholders(program.graph), program.graph_signature.input_specs
    by_name = {spec.arg.name: spec for spec in specs}
    # A placeholder that was renamed, as `copy.deepcopy` may do, has its old name as its target.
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
    is_user_input = [spec.kind is InputKind.USER_INPUT for spec in matches.values()]
    if before != after or is_user_input != sorted(is_user_input):
        raise GraphError(
            f"the user inputs {before} must stay the last placeholders, in that order, because "
            "that is how the program is called. To change them, export again."
        )
    return matches


def _require_updates_fit(
    program: ExportedProgram, inputs: Mapping[Node, InputSpec], *, leniently: bool
) -> None:
    """Each output that is written back to a weight or an input must fit its type.

    With `leniently`, it is enough that `copy_` can write it, by broadcasting and casting.
    """
    state = {spec.target: node for node, spec in inputs.items()}
    given = {spec.arg.name: node for node, spec in inputs.items()}
    specs = program.graph_signature.output_specs
    for result, spec in zip(outputs(program.graph), specs, strict=False):
        owner = (given if spec.kind is OutputKind.USER_INPUT_MUTATION else state).get(spec.target)
        old, new = tensor_of(owner), tensor_of(result)
        if not spec.kind.name.endswith("MUTATION") or old is None or new is None:
            continue
        before, after = example_sizes(old.shape), example_sizes(new.shape)
        axes = zip_longest(before[::-1], after[::-1], fillvalue=1)
        broadcasts = len(after) <= len(before) and all(n in (size, 1, None) for size, n in axes)
        is_alike = before == after and torch.can_cast(new.dtype, old.dtype)
        if not (broadcasts if leniently else is_alike):
            raise GraphError(
                f"the graph would write {type_of(new)} to {spec.target!r}, which is {type_of(old)}"
            )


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
        OutputSpec(spec.kind, _output_argument(result, spec), renamed_target(spec, renamed))
        for result, spec in zip(results, specs, strict=True)
    ]


def _output_argument(result: Any, spec: OutputSpec) -> ArgumentSpec:
    if not isinstance(result, Node):
        return ConstantArgument("", result)
    if spec.kind is OutputKind.TOKEN:
        return TokenArgument(result.name)
    argument = _argument(result, spec.arg)
    if isinstance(argument, ConstantArgument) and isinstance(argument.value, int):
        # torch expects a ConstantArgument to be a literal, so a node must be described as symbolic.
        kind = SymBoolArgument if isinstance(argument.value, bool) else SymIntArgument
        return kind(result.name)
    return argument


def _argument(node: Node, old: ArgumentSpec) -> ArgumentSpec:
    """The description of a node's value in a signature, given the one that it replaces."""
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
    """The module call graph with the new names, less the signatures that name an erased node."""
    names = {"", *(node.name for node in program.graph.nodes)}
    entries = []
    for entry in program.module_call_graph:
        call = entry.signature
        if call is not None:
            call = renamed_call(call, renamed)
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


def _recompile_(root: GraphModule) -> None:
    """Drop the subgraphs that no node uses, and generate the code of every graph again."""
    for module in graph_modules(root):
        used = used_children(module.graph)
        for name, child in list(module.named_children()):
            if isinstance(child, GraphModule) and name not in used:
                delattr(module, name)
        module.recompile()
