"""The Python calls that a pattern makes, which fx records without needing any types."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import fx, nn
from torch.fx import Node

from exportkit._graph.calls import op_name
from exportkit._graph.run import call_node
from exportkit._graph.walk import ancestors, flatten, outputs, placeholders
from exportkit._pytree.signatures import POSITIONAL, names_of_kind
from exportkit._text import error_summary
from exportkit._torch.transforms import is_autocast_on

_TYPE_ATTRIBUTES = {"shape", "ndim", "dtype", "device", "layout"}
_TYPE_METHODS = {"size", "dim", "ndimension", "numel", "nelement"}


@dataclass(frozen=True, eq=False)
class Excerpt:
    """Some calls of a pattern, as a function.

    Attributes:
        operands: The nodes whose values it takes.
        calls: The nodes that it runs, in order.
        results: The nodes whose values it returns.
    """

    operands: Sequence[Node]
    calls: Sequence[Node]
    results: Sequence[Node]

    def __call__(self, *arguments: Any) -> list[Any]:
        values = dict(zip(self.operands, arguments, strict=True))
        for node in self.calls:
            values[node] = call_node(node, values.__getitem__)
        return [values[node] for node in self.results]


class Sketch:
    """A pattern's calls. Making one raises `ValueError` for a function that cannot be a pattern.

    Attributes:
        whole: The whole pattern, whose operands are its parameters.
        facts: The nodes that read the type of a tensor, such as `x.shape`, or compute with that.
        steps: For each node that gives a tensor, the call that makes it. A step such as
            `x.sort()[0]` has the pick of one result too.
    """

    def __init__(self, pattern: Callable[..., Any]) -> None:
        names = _parameter_names(pattern)
        graph = _trace(pattern, len(names))
        parameters = list(placeholders(graph)[0].users)
        results = outputs(graph)
        calls = [n for n in graph.nodes if n.op.startswith("call_") and n not in parameters]
        self.facts: set[Node] = set()
        for node in calls:
            if self._is_fact(node):
                self.facts.add(node)
        tensors = [node for node in calls if node not in self.facts]
        if not results or not all(isinstance(n, Node) and n in tensors for n in results):
            raise ValueError(
                "pattern must return a tensor that it computes from its parameters, or a tuple of "
                "such tensors"
            )
        needed = ancestors(results)
        self.whole = Excerpt(parameters, [node for node in calls if node in needed], results)
        self.steps = {node: _step(node, tensors) for node in tensors if node in needed}
        if unused := [node for node in tensors if node not in needed and not _is_pick(node)]:
            raise ValueError(
                f"pattern does not use the result of {op_name(unused[0])}. Remove that call, or "
                "if it works in place, go on from the tensor that it returns."
            )
        for name, node in zip(names, parameters, strict=True):
            if self.steps.keys().isdisjoint(node.users):
                raise ValueError(
                    f"pattern passes its parameter '{name}' to no op, so no match could tell what "
                    "it is. Remove it, or use it as an argument."
                )

    def _is_fact(self, node: Node) -> bool:
        if node.target is getattr and node.args[1] in _TYPE_ATTRIBUTES:
            return True
        if node.op == "call_method" and node.target in _TYPE_METHODS:
            return True
        in_python = getattr(node.target, "__module__", None) in ("_operator", "math", "builtins")
        return in_python and self.facts.issuperset(node.all_input_nodes)


def _parameter_names(pattern: Callable[..., Any]) -> list[str]:
    try:
        signature = inspect.signature(pattern)
    except ValueError:
        signature = inspect.Signature()
    if not (names := names_of_kind(signature, *POSITIONAL)):
        raise ValueError("pattern must name its parameters, as `lambda x: torch.sin(x)` does")
    return list(names)


class _CallTracer(fx.Tracer):
    saw_autocast = False

    def call_module(self, m: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        """A module without weights, such as `nn.GELU()`, counts as the calls that it makes."""
        return forward(*args, **kwargs)

    def create_node(self, *args: Any, **kwargs: Any) -> Node:
        """Notice an autocast block, which fx would silently leave out of the graph."""
        self.saw_autocast |= is_autocast_on()
        return super().create_node(*args, **kwargs)


def _trace(pattern: Callable[..., Any], count: int) -> fx.Graph:
    """A graph with one placeholder, whose users are the parameters."""

    def call(parameters: Any) -> Any:
        results = pattern(*[parameters[index] for index in range(count)])
        # Results are paired by position, and the replacement's keys might be in another order.
        return [] if isinstance(results, dict) else flatten(results)

    tracer = _CallTracer()
    try:
        graph = tracer.trace(call)
    except Exception as error:
        raise ValueError(
            f"pattern cannot be traced: {error_summary(error)}. It must call the same ops whatever "
            "its arguments are, and take its weights as parameters."
        ) from error
    if tracer.saw_autocast:
        raise ValueError(
            "pattern has an autocast block. Leave it out: a pattern is found inside the program's "
            "blocks, and `where` can select matches by their dtypes."
        )
    if graph.find_nodes(op="get_attr"):
        raise ValueError(
            "pattern has a tensor that does not come from its parameters. Add a parameter for it, "
            "or write a number in its place."
        )
    return graph


def _is_pick(node: Node) -> bool:
    return node.target in (operator.getitem, getattr)


def _step(node: Node, tensors: Sequence[Node]) -> Excerpt:
    calls = [node]
    while _is_pick(calls[0]) and isinstance(source := calls[0].args[0], Node) and source in tensors:
        calls.insert(0, source)
    used = dict.fromkeys(source for call in calls for source in call.all_input_nodes)
    return Excerpt([source for source in used if source not in calls], calls, [node])
