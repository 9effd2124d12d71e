"""Running a pass: copying the program, applying the steps to the copy, and repairing the result.

A *step* edits a program in place, and returns whether it changed anything. Most steps are functions
of a `Scope`, and are called once for each graph of the program. This is a whole pass:

    def drop_aliases(program: ExportedProgram) -> ExportedProgram:
        return run_pass(program, _drop_aliases_)

    def _drop_aliases_(scope: Scope) -> bool:
        nodes = scope.graph.find_nodes(op="call_function", target=torch.ops.aten.alias.default)
        for node in nodes:
            replace_call_(node, first_argument(node))
        return bool(nodes)

A step that edits the signature, or moves nodes between graphs, is a `ProgramStep` instead.

The runner trusts a step that returns False, and gives the next step the same analysis of the graph.
`tests/passes/test_steps.py` checks the answers of every pass in `tests/passes/freezing.py`.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule

from exportkit._passes.framework.operands import call_sites, count_callers, has_known_operands
from exportkit._passes.framework.scope import BodyScope, ProgramScope, Scope
from exportkit._program.rebuild import copy_program
from exportkit._program.signature import finish_edit_
from exportkit._program.state.edits import copy_mutated_state_
from exportkit._torch.shapes.fake import unset_fake_temporarily

GraphStep = Callable[[Scope], bool]
"""A step that is called for the program's own graph, and then for each body under it."""


@dataclass(frozen=True)
class ProgramStep:
    """A step that is called once, with the whole program.

    If a graph step follows it, it must leave the signature's inputs matching the placeholders, and
    call `recompile()` on each body that it edits.
    """

    edit_: Callable[[ExportedProgram], bool]


def run_pass(program: ExportedProgram, *steps: GraphStep | ProgramStep) -> ExportedProgram:
    """Return a copy of `program` to which the steps have been applied in order.

    Afterwards the copy's signature is brought in line with its graph, new nodes get their
    `meta["val"]`, and the copy gets its own tensors for the state that it mutates.
    """
    with unset_fake_temporarily(), torch.inference_mode(False), torch.no_grad():
        result = copy_program(program)
        runner = StepRunner(result)
        for step in steps:
            runner.run_(step)
        finish_edit_(result)
        copy_mutated_state_(result)
    return result


class StepRunner:
    """Applies steps to one program, and repeats no work for as long as they change nothing."""

    def __init__(self, program: ExportedProgram) -> None:
        self.program = program
        self._scope: ProgramScope | None = None
        self._found_nothing: set[GraphStep | ProgramStep] = set()

    def run_(self, step: GraphStep | ProgramStep) -> bool:
        """Apply a step, and return whether the program changed."""
        if step in self._found_nothing:
            return False
        if isinstance(step, ProgramStep):
            changed = step.edit_(self.program)
        else:
            scope = self._scope = self._scope or ProgramScope(self.program)
            changed = _visit_(scope, step, count_callers(scope.module), set())
            changed |= scope.commit_()
        if changed:
            self._scope = None
            self._found_nothing.clear()
        else:
            self._found_nothing.add(step)
        return changed


def _visit_(
    scope: Scope, step: GraphStep, callers: Counter[GraphModule], seen: set[GraphModule]
) -> bool:
    """Apply the step to a graph and to the bodies under it, and return whether any changed."""
    changed = step(scope)
    for sites in call_sites(scope.module):
        # A body's operands can only be edited if these are all of its calls.
        editable = (
            scope.call_count > 0
            and all(callers[body] == 1 for body in sites.bodies)
            and all(map(has_known_operands, sites.calls))
        )
        bodies_changed = False
        for body in sites.bodies:
            if body not in seen:
                seen.add(body)
                inner = BodyScope(body, scope, sites if editable else None)
                bodies_changed |= _visit_(inner, step, callers, seen)
        if editable:
            bodies_changed |= sites.remove_unused_(scope.constants.keys())
        if bodies_changed:
            changed = True
            for body in sites.bodies:
                body.recompile()  # A later step may run the body, to fold a call of it.
    return changed
