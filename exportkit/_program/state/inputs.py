"""Finding a few of a program's inputs, without pairing every spec with its placeholder."""

from __future__ import annotations

from collections.abc import Set

from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec
from torch.fx import Node

from exportkit._errors import require_type
from exportkit._program.state.lookup import KINDS, input_specs

# The order of the placeholders in a graph.
_ORDER = (InputKind.TOKEN, *KINDS, InputKind.USER_INPUT)


class Inputs:
    """A program's inputs before an edit.

    It raises `GraphError` if the signature and the graph differ in their number of inputs, or at
    an input that is asked for.

    Attributes:
        specs: The signature's own list.
    """

    def __init__(self, program: ExportedProgram) -> None:
        require_type("program", program, ExportedProgram)
        self.specs: list[InputSpec] = program.graph_signature.input_specs
        self._program = program
        # They are in the order in which they were made, which takes no time to find.
        self._nodes: list[Node] = program.graph.find_nodes(op="placeholder", sort=False)
        if len(self._nodes) != len(self.specs):
            input_specs(program)

    def end_of(self, kind: InputKind) -> tuple[int, Node | None]:
        """The position for a new input of this kind, and the placeholder that it would follow."""
        earlier = _ORDER[: _ORDER.index(kind) + 1]
        for position in reversed(range(len(self.specs))):
            if self.specs[position].kind in earlier:
                return position + 1, self._nodes_at([position])[position]
        return 0, None

    def of_state(self, names: Set[str]) -> dict[int, Node]:
        """The position and placeholder of each of these names that has one, in order."""
        return self._nodes_at([i for i, spec in enumerate(self.specs) if spec.target in names])

    def _nodes_at(self, positions: list[int]) -> dict[int, Node]:
        wanted, found = {self.specs[position].arg.name for position in positions}, {}
        for node in reversed(self._nodes):
            if node.name in wanted and node.target == node.name:
                found[node.name] = node
                if len(found) == len(wanted):
                    break
        if len(found) == len(positions):
            return {position: found[self.specs[position].arg.name] for position in positions}
        nodes = list(input_specs(self._program))  # A renamed placeholder is known by its position.
        return {position: nodes[position] for position in positions}
