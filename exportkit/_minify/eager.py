"""Running a graph node by node, and going on after a node that raises."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch.fx import GraphModule, Node

from exportkit._graph.run import NO_VALUE, call_node, run_nodes
from exportkit._graph.walk import attributes_of
from exportkit._minify.copies import Copier
from exportkit._minify.predicates.errors import ErrorGist, outcome
from exportkit._tensors.rehearsal import rehearsing
from exportkit._torch.generators import restoring_generators


@contextmanager
def restoring_globals() -> Iterator[None]:
    """Put back the random generators and the grad mode, so that every run starts alike."""
    with restoring_generators(), torch.set_grad_enabled(torch.is_grad_enabled()):
        yield


class EagerRun:
    """One run of a graph, on copies of its inputs and attributes. Subclasses observe it.

    Attributes:
        errors: The errors that nodes raised. The nodes that depend on those nodes were skipped.
    """

    def __init__(self, module: GraphModule, inputs: Mapping[str, Any]) -> None:
        self.errors: set[ErrorGist] = set()
        copier = Copier()
        given = {name: copier(value) for name, value in inputs.items()}
        attributes = {
            name: copier(value) for name, value in attributes_of(module.graph.nodes, module).items()
        }

        def run(node: Node, values: Mapping[Node, Any]) -> Any:
            if node.op == "placeholder":
                return given.pop(node.name)
            self.before_node(node, values)
            value, error = outcome(
                call_node, node, values.__getitem__, lambda node: attributes[str(node.target)]
            )
            if error is not None:
                self.errors.add(error)
            return value if error is None else NO_VALUE

        self.before_run(attributes)
        with restoring_globals(), rehearsing((given, attributes)):
            for node, value in run_nodes([n for n in module.graph.nodes if n.op != "output"], run):
                self.after_node(node, value)
                del value  # It may have no later use, and the next node may need its memory.

    def before_run(self, attributes: Mapping[str, Any]) -> None:
        """Called with the run's own copies of the attributes."""

    def after_node(self, node: Node, value: Any) -> None:
        """Called with the value of each input, and of each node that has run."""

    def before_node(self, node: Node, values: Mapping[Node, Any]) -> None:
        """Called just before a node runs, with values that include its operands."""
