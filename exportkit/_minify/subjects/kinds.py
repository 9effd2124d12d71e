"""The two kinds of subject. Each has the same three members.

`case` is the subject as a case. `is_valid` says whether a case that runs is also well formed as
this kind. `to_candidate` gives a case as this kind, with its arguments; both are fresh copies.
"""

from __future__ import annotations

from functools import cached_property
from typing import Any

from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import GraphModule

from exportkit._contract.check.spelling import Call
from exportkit._contract.contract import InputContract
from exportkit._errors import InputError
from exportkit._graph.copy import copy_graph
from exportkit._graph.types.fake import detect_shape_env
from exportkit._graph.types.recorded import forget_inputs_
from exportkit._graph.walk import all_nodes, outputs, placeholders
from exportkit._minify import symbols
from exportkit._minify.case import Case
from exportkit._minify.copies import Copier
from exportkit._minify.predicates.errors import outcome
from exportkit._minify.subjects.autocast import has_autocast_block, retype_without_autocast_
from exportkit._minify.subjects.flat import flat_case, flat_inputs
from exportkit._program.rebuild import Interface, build_program
from exportkit._program.state.lookup import MUTATIONS, input_specs, state_specs, value_of
from exportkit._torch.trees.pytree import pytree


def subject_of(value: ExportedProgram | GraphModule, call: Call | None) -> Subject:
    if isinstance(value, ExportedProgram):
        return ProgramSubject(value, call)
    return GraphSubject(value, call)


class GraphSubject:
    def __init__(self, module: GraphModule, call: Call | None) -> None:
        if call is None and placeholders(module.graph):
            raise InputError("a GraphModule has no example inputs; pass args")
        values = dict(zip(placeholders(module.graph), flat_inputs(module, call), strict=True))
        self.case = flat_case(module, values, outputs(module.graph))

    def is_valid(self, case: Case) -> bool:
        return True

    def to_candidate(self, case: Case) -> tuple[GraphModule, tuple[Any, ...]]:
        module, args = Copier()((case.module, tuple(case.inputs.values())))
        forget_inputs_(module)  # Otherwise guards that a compiler adds would reach the subject.
        return module, args


class ProgramSubject:
    def __init__(self, program: ExportedProgram, call: Call | None) -> None:
        self._program = program
        self._shape_env = detect_shape_env(program)
        self._has_autocast = has_autocast_block(program.graph_module)
        specs = input_specs(program)
        given = [node for node, spec in specs.items() if spec.kind is InputKind.USER_INPUT]
        state = state_specs(program)
        values = {node: value_of(program, spec) for node, spec in state.items()}
        values |= dict(zip(given, _program_inputs(program, call), strict=True))
        returned = zip(outputs(program.graph), program.graph_signature.output_specs, strict=True)
        results = [(result, spec) for result, spec in returned if spec.kind is not OutputKind.TOKEN]
        flat = flat_case(program.graph_module, values, [result for result, _ in results])
        renamed = dict(zip(values, flat.inputs, strict=True))
        by_target = {spec.target: renamed[node] for node, spec in state.items()}
        by_name = {node.name: renamed[node] for node in given}
        self._state = {renamed[node]: spec for node, spec in state.items()}
        self._updates = {}
        for _, spec in results:
            if spec.kind in MUTATIONS:
                names = by_name if spec.kind is OutputKind.USER_INPUT_MUTATION else by_target
                self._updates[names[spec.target]] = spec
        self.case = Case(flat.module, flat.inputs, frozenset(self._state), tuple(self._updates))

    def is_valid(self, case: Case) -> bool:
        if not case.outputs and self.case.outputs:
            return False  # torch cannot save a program that returns nothing.
        if not any(map(symbols.has_size_from_data, all_nodes(case.module))):
            return True
        # Tracing a size that is read from data may need an assertion that has been removed.
        return self._decomposes(case) or not self._subject_decomposes

    def to_candidate(self, case: Case) -> tuple[ExportedProgram, tuple[Any, ...]]:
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
            retype_without_autocast_(program.graph_module, inputs)
        if detect_shape_env(program) is self._shape_env:
            forget_inputs_(program.graph_module)
        for name in case.state.intersection(inputs):
            target = self._state[name].target
            holder = program.state_dict if target in program.state_dict else program.constants
            holder[target] = inputs[name]
        program.example_inputs = (Copier()(args), {})
        return program, args

    @cached_property
    def _subject_decomposes(self) -> bool:
        return self._decomposes(self.case)

    def _decomposes(self, case: Case) -> bool:
        return outcome(self.to_candidate(case)[0].run_decompositions, {})[1] is None


Subject = GraphSubject | ProgramSubject


def _program_inputs(program: ExportedProgram, call: Call | None) -> list[Any]:
    """The leaves of a call, or of the example, in the order of the program's placeholders."""
    if call is not None:
        call = InputContract.from_program(program).bind(*call[0], **call[1])
    elif (call := program.example_inputs) is None:
        raise InputError("the program has no example inputs; pass args")
    args, kwargs = call
    order = program.call_spec.in_spec.child(1).context
    leaves: list[Any] = pytree.tree_leaves((args, {name: kwargs[name] for name in order}))
    return leaves
