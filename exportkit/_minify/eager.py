"""Running a graph node by node, past any node that raises."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.fx import GraphModule, Node, map_arg

from exportkit._minify.predicates.errors import Failure, outcome
from exportkit._minify.values import Copier, attributes_of
from exportkit._torch.generators import restoring_generators


@contextmanager
def leaving_no_trace() -> Iterator[None]:
    """Put back the random generators and the grad mode, so that every run starts alike."""
    with ExitStack() as stack:
        stack.enter_context(restoring_generators())
        stack.callback(torch.set_grad_enabled, torch.is_grad_enabled())
        yield


class EagerRun:
    """One run of a graph, on copies of its inputs and attributes. Subclasses watch it.

    Attributes:
        errors: What nodes raised. The nodes that need those were left out.
    """

    def __init__(self, module: GraphModule, inputs: Mapping[str, Any]) -> None:
        self.errors: set[Failure] = set()
        copier = Copier()
        given = {name: copier(value) for name, value in inputs.items()}
        attributes = {name: copier(value) for name, value in attributes_of(module).items()}
        last_user = {used: node for node in module.graph.nodes for used in node.all_input_nodes}
        values: dict[Node, Any] = {}
        self.starting(attributes)
        with leaving_no_trace():
            for node in module.graph.nodes:
                if node.op == "placeholder":
                    values[node] = given.pop(node.name)
                elif node.op != "output" and all(used in values for used in node.all_input_nodes):
                    self._run(node, values, attributes)
                if node in values:
                    self.made(node, values[node])
                for used in (*node.all_input_nodes, node):
                    if last_user.get(used, node) is node:
                        values.pop(used, None)

    def starting(self, attributes: Mapping[str, Any]) -> None:
        """Called with the run's own copies of the attributes."""

    def made(self, node: Node, value: Any) -> None:
        """Called with each value that comes to exist."""

    def reading(self, node: Node, values: Mapping[Node, Any]) -> None:
        """Called just before a node runs, with values that include its operands."""

    def _run(self, node: Node, values: dict[Node, Any], attributes: Mapping[str, Any]) -> None:
        self.reading(node, values)
        values[node], error = outcome(call, node, values, attributes)
        if error is not None:
            del values[node]
            self.errors.add(error)


def call(node: Node, values: Mapping[Node, Any], attributes: Mapping[str, Any]) -> Any:
    """The result of one node."""
    args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
    if callable(node.target):
        return node.target(*args, **kwargs)
    if node.op == "call_method":
        return getattr(args[0], node.target)(*args[1:], **kwargs)
    attribute = attributes[node.target]
    return attribute if node.op == "get_attr" else attribute(*args, **kwargs)
