"""What a step sees of one graph: its nodes, the memory that they share, and its constants.

A *constant* is a weight that the program never writes, so that a step may read its value. In a
*body*, which is a graph that an op such as `cond` calls, it is a placeholder that every call feeds
with such a weight.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from exportkit._graph.effects.memory import Memory
from exportkit._graph.types.fake import detect_fake_mode
from exportkit._graph.types.inexact import inexact_nodes
from exportkit._graph.walk import placeholders
from exportkit._passes.framework.operands import CallSites
from exportkit._program.state.edits import NewState, add_states_, remove_states_
from exportkit._program.state.lookup import memory_of, state_specs, value_of
from exportkit._program.state.names import StateNames
from exportkit._torch.shapes.fake import FakeTensorMode, fake_like

Values = Sequence[torch.Tensor]
"""The values of one constant: a tensor for each call of the graph that it is in."""


class Scope(ABC):
    """One graph of a program, while one step rewrites it.

    Several nodes may call one body, each with its own weights. So a constant has a value for each
    call, and a step that replaces it computes a new value for each.

    Attributes:
        module: The graph's module.
        graph: The graph.
        memory: Which nodes shared memory, and which memory was written, when the step began.
        constants: The values of each constant, by its node. Only dense tensors are listed.
        call_count: How many values each constant has. It is 0 if no constant can be added.
    """

    def __init__(
        self, module: GraphModule, memory: Memory, constants: dict[Node, Values], call_count: int
    ) -> None:
        self.module = module
        self.graph = module.graph
        self.memory = memory
        self.constants = constants
        self.call_count = call_count

    @cached_property
    def inexact(self) -> set[Node]:
        """The nodes whose real shape may not be the recorded one when a dynamic size is 0 or 1."""
        return inexact_nodes(self.graph)

    @abstractmethod
    def add_constant_(
        self, values: Values, name: str | None, named_after: Node | None = None
    ) -> Node:
        """Add a constant, and return its node.

        Args:
            values: Its value in each call of the graph.
            name: The last part of its qualified name, or None for that of `named_after`.
            named_after: A constant whose module the new one joins. With the constant `fc.weight`
                and the name `bias`, the new one is called `fc.bias`.
        """

    @abstractmethod
    def release_(self, node: Node) -> None:
        """Drop the reference to a constant's value if no node uses it, to free memory early."""


class ProgramScope(Scope):
    """The program's own graph.

    Adding or removing state takes time in proportion to the whole graph. So a new constant is a
    temporary node until `commit_`, which makes all the changes to the state at once.

    Attributes:
        program: The program.
        read_only: The qualified name, by placeholder, of each tensor in the program's state that
            no op writes and no output updates.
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
        constants: dict[Node, Values] = {n: [v] for n, v in values.items() if _is_dense_tensor(v)}
        super().__init__(program.graph_module, memory, constants, call_count=1)
        self._added: dict[Node, str] = {}
        self._removable = {node for node in self.read_only if node.users}

    @cached_property
    def _mode(self) -> FakeTensorMode:
        return detect_fake_mode(self.module) or FakeTensorMode()

    def add_constant_(
        self, values: Values, name: str | None, named_after: Node | None = None
    ) -> Node:
        (value,) = values
        if named_after is not None:
            namesake = self._added.get(named_after) or self.read_only[named_after]
            path, dot, last = namesake.rpartition(".")
            name = path + dot + (name or last)
        assert name is not None
        fake = fake_like(value.detach(), self._mode)
        with self.graph.inserting_before(next(iter(self.graph.nodes))):
            node = self.graph.call_function(_new_constant)
        node.meta["val"] = fake
        self._added[node] = name
        self.constants[node] = values
        return node

    def release_(self, node: Node) -> None:
        if not node.users and node in self.constants:
            (value,) = self.constants.pop(node)
            if (name := self.read_only.get(node)) in self.program.constants:
                # A tensor without data holds the entry until `commit_` removes it.
                self.program.constants[str(name)] = value.to("meta")

    def remove_unused_state_(self) -> None:
        """Have `commit_` also remove the state that was already unused before the step."""
        self._removable = set(self.read_only)

    def commit_(self) -> bool:
        """Remove the state that lost its last use, and add the new constants to the state.

        Returns:
            Whether there was anything to remove or add.
        """
        unused = [self.read_only[node] for node in self._removable if not node.users]
        if not (unused or self._added):
            return False
        remove_states_(self.program, unused)
        names = StateNames(self.program)
        used = [node for node in self._added if node.users]
        states = [NewState(names.fresh(self._added[n]), self.constants[n][0]) for n in used]
        for old, new in zip(used, add_states_(self.program, states), strict=True):
            new.meta = {**old.meta, **new.meta}
            old.replace_all_uses_with(new)
        for node in self._added:
            self.graph.erase_node(node)
        return True


class BodyScope(Scope):
    """A body. A new constant is added to the calling graph, and passed in as one more operand.

    Args:
        parent: The scope of the calling graph.
        sites: The calls of the body, or None if their operands cannot be edited. The body then has
            no constants, and none can be added.
    """

    def __init__(self, module: GraphModule, parent: Scope, sites: CallSites | None) -> None:
        self._parent = parent
        self._sites = sites
        self._operands = {} if sites is None else sites.operands(module)
        constants: dict[Node, Values] = {
            node: [value for operand in operands for value in parent.constants[operand]]
            for node, operands in self._operands.items()
            if all(operand in parent.constants for operand in operands)
        }
        call_count = 0 if sites is None else len(sites.calls) * parent.call_count
        super().__init__(module, Memory(module.graph), constants, call_count)

    @cached_property
    def inexact(self) -> set[Node]:
        is_given_exact = self._sites is not None and all(
            self._parent.inexact.isdisjoint(call.all_input_nodes) for call in self._sites.calls
        )
        return inexact_nodes(self.graph, () if is_given_exact else placeholders(self.graph))

    def add_constant_(
        self, values: Values, name: str | None, named_after: Node | None = None
    ) -> Node:
        assert self._sites is not None
        count = self._parent.call_count
        namesakes = (
            [None] * len(self._sites.calls) if named_after is None else self._operands[named_after]
        )
        operands = [
            self._parent.add_constant_(values[index * count : (index + 1) * count], name, namesake)
            for index, namesake in enumerate(namesakes)
        ]
        node = self._sites.append_(operands, f"c_{name or 'weight'}")[self.module]
        self._operands[node] = operands
        self.constants[node] = values
        return node

    def release_(self, node: Node) -> None:
        """Do nothing, because the calling graph holds the values, and other bodies may use them."""


def _new_constant() -> None:
    """The target of the temporary node for a constant that is not yet part of the state."""


def _is_dense_tensor(value: torch.Tensor) -> bool:
    return (
        type(value) in (torch.Tensor, torch.nn.Parameter)
        and value.layout is torch.strided
        and not (value.is_meta or value.is_nested or value.is_quantized)
    )
