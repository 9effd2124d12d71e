"""Running a rewrite on every graph of a program, each with the constants that it can see."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cached_property

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from exportkit._graph.effects.memory import Memory
from exportkit._graph.types.fake import detect_fake_mode
from exportkit._passes.framework.operands import (
    CallSites,
    call_sites,
    count_callers,
    has_known_operands,
)
from exportkit._passes.framework.result import pass_result
from exportkit._program.state.edits import NewState, add_states_, remove_states_
from exportkit._program.state.lookup import memory_of, state_specs, value_of
from exportkit._program.state.names import StateNames
from exportkit._torch.shapes.fake import FakeTensorMode, fake_like

Values = Sequence[torch.Tensor]
"""What a constant is at each place from which its graph is called."""


class Scope(ABC):
    """One graph of a program, while one step rewrites it.

    A body that several nodes call may get other weights from each, so a constant has one value
    for each call, and a step works out a new value for each.

    Attributes:
        module: The graph's module.
        memory: What shared memory, and what was written, when the step began.
        constants: The nodes that hold a plain tensor which nothing ever writes.
        calls: How many values each constant has.
    """

    def __init__(
        self, module: GraphModule, memory: Memory, constants: dict[Node, Values], calls: int
    ) -> None:
        self.module = module
        self.graph = module.graph
        self.memory = memory
        self.constants = constants
        self.calls = calls

    @abstractmethod
    def store(self, values: Values, name: str | None, beside: Node | None = None) -> Node:
        """Add a constant, named within the module of the constant `beside`, or else as that is."""

    @abstractmethod
    def release(self, node: Node) -> None:
        """Let go of a constant's value now, if nothing uses it any more."""


Step = Callable[[Scope], None]


def rewritten(program: ExportedProgram, *steps: Step) -> ExportedProgram:
    """A copy of `program` on whose graphs the steps have run, one after another."""
    with pass_result(program) as result:
        for step in steps:
            top = TopLevel(result)
            _visit_(top, step, count_callers(result.graph_module), set())
            top.commit_()
    return result


class TopLevel(Scope):
    """The program's own graph. New constants are stand-in nodes until `commit_` adds them all.

    Attributes:
        read_only: The name of all tensor state that is neither written nor named by an output.
    """

    def __init__(self, program: ExportedProgram) -> None:
        memory = memory_of(program)
        targets = {spec.target for spec in program.graph_signature.output_specs}
        specs = state_specs(program)
        self.program = program
        self.read_only = {
            node: str(spec.target)
            for node, spec in specs.items()
            if isinstance(value_of(program, spec), torch.Tensor)
            and spec.target not in targets
            and not memory.is_written(node)
        }
        values = {node: value_of(program, specs[node]) for node in self.read_only}
        constants: dict[Node, Values] = {n: [v] for n, v in values.items() if _is_plain(v)}
        super().__init__(program.graph_module, memory, constants, calls=1)
        self._added: dict[Node, str] = {}
        self._expendable = {node for node in self.read_only if node.users}

    @cached_property
    def _mode(self) -> FakeTensorMode:
        return detect_fake_mode(self.module) or FakeTensorMode()

    def store(self, values: Values, name: str | None, beside: Node | None = None) -> Node:
        (value,) = values
        if beside is not None:
            path, dot, last = (self._added.get(beside) or self.read_only[beside]).rpartition(".")
            name = path + dot + (name or last)
        assert name is not None
        fake = fake_like(value.detach(), self._mode)
        with self.graph.inserting_before(next(iter(self.graph.nodes))):
            node = self.graph.call_function(_stand_in)
        node.meta["val"] = fake
        self._added[node] = name
        self.constants[node] = values
        return node

    def release(self, node: Node) -> None:
        if not node.users and node in self.constants:
            (value,) = self.constants.pop(node)
            if (name := self.read_only.get(node)) in self.program.constants:
                self.program.constants[str(name)] = value.to("meta")  # Until it is removed.

    def remove_unused_(self) -> None:
        """Have `commit_` also remove the state that had no use to begin with."""
        self._expendable = set(self.read_only)

    def commit_(self) -> None:
        """Remove the state that lost its last use, and make state of the stand-ins."""
        unused = [self.read_only[node] for node in self._expendable if not node.users]
        remove_states_(self.program, unused)
        names = StateNames(self.program)
        used = [node for node in self._added if node.users]
        states = [NewState(names.fresh(self._added[n]), self.constants[n][0]) for n in used]
        for old, new in zip(used, add_states_(self.program, states), strict=True):
            new.meta = {**old.meta, **new.meta}
            old.replace_all_uses_with(new)
        for node in self._added:
            self.graph.erase_node(node)


class _BodyScope(Scope):
    """A graph that nodes of `parent` call. Without `sites` it has no constants and takes none."""

    def __init__(self, module: GraphModule, parent: Scope, sites: CallSites | None) -> None:
        self._parent = parent
        self._sites = sites
        self._operands = {} if sites is None else sites.operands(module)
        constants: dict[Node, Values] = {
            node: [value for operand in operands for value in parent.constants[operand]]
            for node, operands in self._operands.items()
            if all(operand in parent.constants for operand in operands)
        }
        calls = 0 if sites is None else len(sites.calls) * parent.calls
        super().__init__(module, Memory(module.graph), constants, calls)

    def store(self, values: Values, name: str | None, beside: Node | None = None) -> Node:
        assert self._sites is not None
        count = self._parent.calls
        neighbours = [None] * len(self._sites.calls) if beside is None else self._operands[beside]
        operands = [
            self._parent.store(values[index * count : (index + 1) * count], name, neighbour)
            for index, neighbour in enumerate(neighbours)
        ]
        node = self._sites.append_(operands, f"c_{name or 'weight'}")[self.module]
        self._operands[node] = operands
        self.constants[node] = values
        return node

    def release(self, node: Node) -> None:
        """The callers hold the values until every body has been rewritten."""


def _visit_(
    scope: Scope, step: Step, callers: Counter[GraphModule], seen: set[GraphModule]
) -> None:
    step(scope)
    for sites in call_sites(scope.module):
        editable = (
            scope.calls > 0
            and all(callers[body] == 1 for body in sites.bodies)
            and all(map(has_known_operands, sites.calls))
        )
        for body in sites.bodies:
            if body not in seen:
                seen.add(body)
                _visit_(_BodyScope(body, scope, sites if editable else None), step, callers, seen)
        if editable:
            sites.remove_unused_(scope.constants.keys())


def _stand_in() -> None:
    """The target of a node that is about to become a placeholder."""


def _is_plain(value: torch.Tensor) -> bool:
    return (
        type(value) in (torch.Tensor, torch.nn.Parameter)
        and value.layout is torch.strided
        and not (value.is_meta or value.is_nested or value.is_quantized)
    )
