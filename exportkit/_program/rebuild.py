"""Making a new program from an existing one, whole or from some of its nodes.

To change what a program computes, call `copy_program`, edit the copy's graph and state, and finish
with `finish_edit_`. For a program with other inputs or outputs, use `build_program`.
"""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import nn
from torch.export import ExportedProgram, ModuleCallEntry, ModuleCallSignature
from torch.export.graph_signature import (
    ExportGraphSignature,
    InputKind,
    InputSpec,
    OutputKind,
    OutputSpec,
    TensorArgument,
)
from torch.fx import Graph
from torch.fx.experimental.symbolic_shapes import free_symbols

from exportkit._errors import require_type
from exportkit._formats.notes import ABOUT_ARGUMENTS
from exportkit._graph.copy import copy_graph_module, module_around
from exportkit._graph.types.recorded import forget_inputs_, symbolic_values
from exportkit._graph.walk import all_nodes, outputs, placeholders
from exportkit._program.dims import record_dim_names_
from exportkit._program.notes import drop_notes_
from exportkit._program.signature import finish_edit_, renamed_call, root_call
from exportkit._torch.programs import guards_of, set_guards_, with_parts
from exportkit._torch.shapes.environments import mend_loaded_
from exportkit._torch.trees.pytree import pytree

Example = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass(frozen=True)
class Interface:
    """How a program is called. The default is flat positional inputs and a flat tuple of results.

    Attributes:
        example_inputs: `(args, kwargs)`. Without them `module()` does not check the guards.
        guards: Conditions on the inputs, in terms of `argument_names`: `L['x'].size()[0] != 5`.
        argument_names: The names of the arguments, by default those of the placeholders.
        in_spec: The structure of `(args, kwargs)`.
        out_spec: The structure of the result.
    """

    example_inputs: Example | None = None
    guards: Sequence[str] = ()
    argument_names: Sequence[str] | None = None
    in_spec: pytree.TreeSpec | None = None
    out_spec: pytree.TreeSpec | None = None


def copy_program(program: ExportedProgram) -> ExportedProgram:
    """Return a copy that can be edited without changing `program`, and that shares its tensors.

    The copy has its own graph, subgraphs, signature and dictionaries. It keeps the names of the
    nodes, the guards, the ranges, the example inputs and the names of the `Dim`s.

    Examples:
        >>> program = torch.export.export(torch.nn.Linear(2, 3), (torch.ones(2),))
        >>> copy = ek.copy_program(program)
        >>> copy.graph is program.graph, copy.state_dict["bias"] is program.state_dict["bias"]
        (False, True)

    Args:
        program: The program to copy.

    Returns:
        The copy.

    Raises:
        TypeError: `program` is not an `ExportedProgram`.
        GraphError: `program` has lost its weights to `freeze(..., release_weights=True)`.
    """
    require_type("program", program, ExportedProgram)
    signature = program.graph_signature
    result = with_parts(
        program,
        graph_module=copy_graph_module(program.graph_module),
        graph_signature=ExportGraphSignature(
            _copy_specs(signature.input_specs), _copy_specs(signature.output_specs)
        ),
        state_dict=copy.copy(program.state_dict),
        constants=copy.copy(program.constants),
        range_constraints=dict(program.range_constraints),
        module_call_graph=[
            ModuleCallEntry(entry.fqn, entry.signature and renamed_call(entry.signature, {}))
            for entry in program.module_call_graph
        ],
        example_inputs=_copy_example(program.example_inputs),
        verifiers=list(program.verifiers),
    )
    set_guards_(result, guards_of(program))
    record_dim_names_(result)
    mend_loaded_(result.graph_module)
    return result


def interface_of(program: ExportedProgram) -> Interface:
    """How `program` is called. Use `dataclasses.replace` to keep only its inputs or outputs."""
    call = root_call(program)
    return Interface(
        program.example_inputs,
        guards_of(program),
        call.forward_arg_names,
        call.in_spec,
        call.out_spec,
    )


def build_program(
    source: ExportedProgram,
    graph: Graph,
    interface: Interface,
    *,
    updates: Sequence[OutputSpec] = (),
    root: nn.Module | None = None,
) -> ExportedProgram:
    """Make a program of `graph`, with the state, ranges, verifiers and metadata of `source`.

    If the result has dynamic shapes and other inputs than `source`, it gets its own fake mode.

    Args:
        source: The program that the graph's nodes came from. It is not changed.
        graph: A flat graph, which the result takes over. A placeholder that is named like a state
            or token placeholder of `source` stands for the same thing, and other state is dropped.
            The remaining placeholders are user inputs, and come last.
        interface: How the result is called.
        updates: The specs of the first outputs, which are tokens and mutations. Only their `kind`
            and `target` are read. The remaining outputs are returned to the user.
        root: The module that holds what the graph's `get_attr` nodes name, by default `source`'s.
            Subgraphs are copied out of it.

    Raises:
        GraphError: The parts do not make a valid program.
    """
    module = module_around(graph, source.graph_module if root is None else root)
    module.meta = {**source.graph_module.meta, **module.meta}
    inputs = _input_specs(source, graph)
    results = [OutputSpec(OutputKind.USER_OUTPUT, TensorArgument(""), None) for _ in outputs(graph)]
    results[: len(updates)] = _copy_specs(updates)
    names = [spec.arg.name for spec in inputs if spec.kind is InputKind.USER_INPUT]
    call = _call_signature(interface, names, len(results) - len(updates))
    targets = {spec.target for spec in inputs}
    program = with_parts(
        source,
        graph_module=module,
        graph_signature=ExportGraphSignature(inputs, results),
        state_dict={name: value for name, value in source.state_dict.items() if name in targets},
        constants={name: value for name, value in source.constants.items() if name in targets},
        range_constraints=_ranges_in(module, source.range_constraints),
        module_call_graph=[
            ModuleCallEntry("", call),
            *(ModuleCallEntry(entry.fqn) for entry in source.module_call_graph[1:]),
        ],
        example_inputs=_copy_example(interface.example_inputs),
        verifiers=list(source.verifiers),
    )
    set_guards_(program, interface.guards)
    record_dim_names_(program)
    if call.in_spec != root_call(source).in_spec or interface.in_spec is None:
        drop_notes_(program, ABOUT_ARGUMENTS)
    if _calling_convention(program) != _calling_convention(source):
        forget_inputs_(module)
    finish_edit_(program)
    return program


def _calling_convention(program: ExportedProgram) -> object:
    call = root_call(program)
    return call.forward_arg_names, call.in_spec, program.graph_signature.user_inputs


def _input_specs(source: ExportedProgram, graph: Graph) -> list[InputSpec]:
    specs = source.graph_signature.input_specs
    lifted = {spec.arg.name: spec for spec in specs if spec.kind is not InputKind.USER_INPUT}
    return _copy_specs(
        [
            lifted.get(node.name)
            or InputSpec(InputKind.USER_INPUT, TensorArgument(node.name), None)
            for node in placeholders(graph)
        ]
    )


def _call_signature(interface: Interface, names: list[str], results: int) -> ModuleCallSignature:
    in_spec, out_spec = interface.in_spec, interface.out_spec
    argument_names = interface.argument_names
    if in_spec is None:
        in_spec = pytree.tree_structure((tuple(names), {}))
        argument_names = argument_names or names
    if out_spec is None:
        out_spec = pytree.tree_structure((0,) * results)
    return ModuleCallSignature([], [], in_spec, out_spec, list(argument_names or ()) or None)


def _ranges_in(module: nn.Module, ranges: Mapping[Any, Any]) -> dict[Any, Any]:
    """The ranges of those sizes whose symbols all occur in the module's graphs."""
    values = [value for node in all_nodes(module) for value in symbolic_values(node)]
    symbols = set(free_symbols(values))
    return {size: bounds for size, bounds in ranges.items() if size.free_symbols <= symbols}


def _copy_specs(specs: Sequence[Any]) -> list[Any]:
    return [replace(spec, arg=copy.copy(spec.arg)) for spec in specs]


def _copy_example(example: Example | None) -> Example | None:
    return None if example is None else (example[0], dict(example[1]))
