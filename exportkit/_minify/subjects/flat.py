"""The first case of a search: the subject's graph with flat inputs and outputs."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Mapping
from typing import Any, NoReturn

import torch
from torch.fx import Graph, GraphModule, Node

from exportkit._contract.check.spelling import Call
from exportkit._errors import InputError
from exportkit._graph.copy import copy_graph
from exportkit._graph.names import Namespace
from exportkit._graph.walk import flatten, placeholders
from exportkit._minify.case import Case
from exportkit._minify.removal import add_input
from exportkit._torch.operators import higher_order_name, is_guard_call
from exportkit._torch.shapes.fake import fake_mode_of
from exportkit._torch.shapes.symbols import example_of


class _InputsReached(Exception):
    """Carries the values of the placeholders out of a module."""


def _stop(*values: Any) -> NoReturn:
    raise _InputsReached(*values)


def flat_inputs(module: GraphModule, call: Call | None) -> tuple[Any, ...]:
    """The value of each placeholder in a call.

    The module's generated code fills in defaults and flattens containers. So a copy of the module
    is called, whose only op raises an exception that carries the placeholders' values.
    """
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
    except _InputsReached as arrived:
        return arrived.args
    except (TypeError, ValueError, RuntimeError, KeyError, IndexError) as error:
        signature = inspect.signature(module.forward)
        raise InputError(f"args do not fit forward{signature}: {error}") from None
    raise AssertionError("unreachable")


def flat_case(module: GraphModule, values: Mapping[Node, Any], results: list[Any]) -> Case:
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
    """Add a direct call of the op in a `with_effects`, and return what replaces each user."""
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
