"""Turning a graph module or a program into a case, and a case back into the same kind."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Mapping
from functools import cached_property
from typing import Any, NoReturn, Protocol

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Graph, GraphModule, Node

from exportkit._contract.contract import InputContract
from exportkit._errors import GraphError, InputError
from exportkit._graph.copy import copy_graph
from exportkit._graph.names import Namespace
from exportkit._graph.types.fake import detect_shape_env
from exportkit._graph.types.recorded import forget_inputs_
from exportkit._graph.types.retype import retyped
from exportkit._graph.walk import all_nodes, flatten, outputs, placeholders
from exportkit._minify import symbols
from exportkit._minify.case import Case
from exportkit._minify.predicates.errors import outcome
from exportkit._minify.removal import add_input
from exportkit._minify.values import Copier
from exportkit._program.rebuild import Interface, build_program
from exportkit._program.state.lookup import MUTATIONS, input_specs, state_specs, value_of
from exportkit._torch.operators import higher_order_name, is_guard_call, schema_of
from exportkit._torch.shapes.fake import fake_mode_of
from exportkit._torch.shapes.symbols import (
    example_of,
)
from exportkit._torch.trees.pytree import pytree

Call = tuple[tuple[Any, ...], dict[str, Any]]


class Subject(Protocol):
    """What is to be made smaller."""

    case: Case

    def can_present(self, case: Case) -> bool:
        """Whether a case that runs is also well formed as this kind."""

    def present(self, case: Case) -> tuple[Any, tuple[Any, ...]]:
        """A case as this kind, and its arguments. They share nothing with any other."""


class GraphSubject:
    def __init__(self, module: GraphModule, call: Call | None) -> None:
        if call is None and placeholders(module.graph):
            raise InputError("a GraphModule has no example inputs; pass args")
        values = dict(zip(placeholders(module.graph), _flat_inputs(module, call), strict=True))
        self.case = _flat_case(module, values, outputs(module.graph))

    def can_present(self, case: Case) -> bool:
        return True

    def present(self, case: Case) -> tuple[GraphModule, tuple[Any, ...]]:
        module, args = Copier()((case.module, tuple(case.inputs.values())))
        forget_inputs_(module)  # Or the guards that a compiler adds would reach the subject.
        return module, args


class ProgramSubject:
    def __init__(self, program: ExportedProgram, call: Call | None) -> None:
        self._program = program
        self._shape_env = detect_shape_env(program)
        specs = input_specs(program)
        given = [node for node, spec in specs.items() if spec.kind is InputKind.USER_INPUT]
        state = state_specs(program)
        values = {node: value_of(program, spec) for node, spec in state.items()}
        values |= dict(zip(given, _program_inputs(program, call), strict=True))
        results = [
            (result, spec)
            for result, spec in zip(
                outputs(program.graph), program.graph_signature.output_specs, strict=True
            )
            if spec.kind is not OutputKind.TOKEN
        ]
        flat = _flat_case(program.graph_module, values, [result for result, _ in results])
        renamed = dict(zip(values, flat.inputs, strict=True))
        by_target = {spec.target: renamed[node] for node, spec in state.items()}
        by_name = {node.name: renamed[node] for node in given}
        self._state = {renamed[node]: spec for node, spec in state.items()}
        self._updates = {
            (by_name if spec.kind is OutputKind.USER_INPUT_MUTATION else by_target)[
                spec.target
            ]: spec
            for _, spec in results
            if spec.kind in MUTATIONS
        }
        self.case = Case(flat.module, flat.inputs, frozenset(self._state), tuple(self._updates))

    def can_present(self, case: Case) -> bool:
        if not case.outputs and self.case.outputs:
            return False  # torch cannot save it.
        if not any(map(symbols.has_size_from_data, all_nodes(case.module))):
            return True
        # Tracing such a size may need an assertion that has been removed.
        return self._decomposes(case) or not self._subject_decomposes

    def present(self, case: Case) -> tuple[ExportedProgram, tuple[Any, ...]]:
        inputs = Copier()(dict(case.inputs))
        args = tuple(value for name, value in inputs.items() if name not in case.state)
        program = build_program(
            self._program,
            copy_graph(case.graph),
            Interface(example_inputs=(args, {})),
            updates=[self._updates[name] for name in case.updates],
            root=case.module,
        )
        if self._has_autocast:
            _retype_outside_autocast_(program.graph_module, inputs)
        if detect_shape_env(program) is self._shape_env:
            forget_inputs_(program.graph_module)
        for name in case.state.intersection(inputs):
            target = self._state[name].target
            holder = program.state_dict if target in program.state_dict else program.constants
            holder[target] = inputs[name]
        program.example_inputs = (Copier()(args), {})
        return program, args

    @cached_property
    def _has_autocast(self) -> bool:
        targets = (node.target for node in all_nodes(self.case.module))
        return "wrap_with_autocast" in map(higher_order_name, targets)

    @cached_property
    def _subject_decomposes(self) -> bool:
        return self._decomposes(self.case)

    def _decomposes(self, case: Case) -> bool:
        return outcome(self.present(case)[0].run_decompositions, {})[1] is None


def _retype_outside_autocast_(module: GraphModule, inputs: dict[str, Any]) -> None:
    """Ops that were taken out of an autocast block still record the dtypes that they had in it."""
    for node in placeholders(module.graph):
        recorded, given = node.meta.get("val"), inputs.get(node.name)
        if isinstance(recorded, torch.Tensor) and isinstance(given, torch.Tensor):
            node.meta = {**node.meta, "val": recorded.to(given.dtype)}
    mixed = {node: node.meta for node in module.graph.nodes if _mixes_floats(node)}
    for node, meta in mixed.items():
        node.meta = {key: value for key, value in meta.items() if key != "val"}
    try:
        with retyped(module, recheck=True):
            module.recompile()
    except GraphError:  # They cannot run outside the block, so they have no other type.
        for node, meta in mixed.items():
            node.meta = meta


def _mixes_floats(node: Node) -> bool:
    values = flatten([each.meta.get("val") for each in (node, *node.all_input_nodes)])
    dtypes = {v.dtype for v in values if isinstance(v, torch.Tensor) and v.is_floating_point()}
    return schema_of(node.target) is not None and "val" in node.meta and len(dtypes) > 1


def _program_inputs(program: ExportedProgram, call: Call | None) -> list[Any]:
    if call is not None:
        call = InputContract.from_program(program).bind(*call[0], **call[1])
    elif (call := program.example_inputs) is None:
        raise InputError("the program has no example inputs; pass args")
    args, kwargs = call
    order = program.call_spec.in_spec.child(1).context
    leaves: list[Any] = pytree.tree_leaves((args, {name: kwargs[name] for name in order}))
    return leaves


class _Arrived(Exception):
    """Carries the values of the placeholders out of a module."""


def _stop(*values: Any) -> NoReturn:
    raise _Arrived(*values)


def _flat_inputs(module: GraphModule, call: Call | None) -> tuple[Any, ...]:
    """Let the module's own code fill in defaults and flatten containers."""
    args, kwargs = call or ((), {})
    graph = copy_graph(module.graph)
    graph.output_node().args = ((),)
    for node in reversed(graph.nodes):
        if node.op not in ("placeholder", "output"):
            graph.erase_node(node)
    with graph.inserting_before(graph.output_node()):
        graph.call_function(_stop, tuple(placeholders(graph)))
    probe = GraphModule({}, graph)
    try:
        probe.forward(*args, **kwargs)
    except _Arrived as arrived:
        return arrived.args
    except (TypeError, ValueError, RuntimeError, KeyError, IndexError) as error:
        signature = inspect.signature(module.forward)
        raise InputError(f"args do not fit forward{signature}: {error}") from None
    raise AssertionError("unreachable")


def _flat_case(module: GraphModule, values: Mapping[Node, Any], results: list[Any]) -> Case:
    """The module with flat inputs and outputs, and without input guards or effect tokens."""
    for node, value in values.items():
        if any(map(fake_mode_of, flatten(value))):
            raise InputError(f"'{node.name}' is a fake tensor, but minify needs real values")
    graph, names = Graph(), Namespace()
    copies: dict[Node, Any] = {
        node: add_input(graph, names.claim(node.name), dict(node.meta)) for node in values
    }
    # `torch.compile` hands a back end its dynamic sizes as symbols that know their values.
    inputs = {copies[node].name: example_of(value) for node, value in values.items()}
    for node in module.graph.nodes:
        if node.op in ("placeholder", "output") or is_guard_call(node):
            continue
        if _has_token(node):
            copies |= _without_token(graph, node, copies)
        elif not (node.target is operator.getitem and _has_token(node.args[0])):
            copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(torch.fx.map_arg(tuple(results), copies.__getitem__))
    flat = GraphModule(module, graph)
    flat.meta = dict(module.meta)
    return Case(flat, inputs)


def _has_token(node: Any) -> bool:
    return isinstance(node, Node) and higher_order_name(node.target) == "with_effects"


def _without_token(graph: Graph, node: Node, copies: Mapping[Node, Any]) -> dict[Node, Node]:
    """Call the op of a `with_effects` itself. Returns what stands for each of its results."""
    function: Any = node.args[1]
    args, kwargs = torch.fx.map_arg((node.args[2:], node.kwargs), copies.__getitem__)
    call = graph.create_node("call_function", function, args, kwargs, node.name)
    _token, *fakes = node.meta["val"]
    call.meta = {**node.meta, "val": fakes[0] if len(fakes) == 1 else tuple(fakes)}
    results = {}
    for user in node.users:
        index: Any = user.args[1]
        if index and len(fakes) == 1:
            results[user] = call
        elif index:
            results[user] = graph.call_function(operator.getitem, (call, index - 1))
            results[user].meta = dict(user.meta)
    return results
