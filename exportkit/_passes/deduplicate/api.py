"""Replacing the regions that a graph repeats by calls of one body."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from exportkit._graph.bodies import bodies_of
from exportkit._graph.walk import graph_modules
from exportkit._passes.deduplicate.labels import Labels
from exportkit._passes.deduplicate.outline import outline_
from exportkit._passes.deduplicate.search import find_groups
from exportkit._passes.framework.result import pass_result
from exportkit._torch.operators import higher_order_name

# The ops whose bodies are searched too. A whole model may lie in one of these.
_BLOCKS = {"wrap_with_autocast", "wrap_with_set_grad_enabled", "cond"}


def deduplicate_subgraphs(program: ExportedProgram) -> ExportedProgram:
    """Return a program in which repeated regions, such as layers, are calls of one shared body.

    Examples:
        >>> from torch import nn
        >>> layers = [nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 4), nn.GELU()) for _ in range(6)]
        >>> program = torch.export.export(nn.Sequential(*layers), (torch.ones(2, 4),))
        >>> shared = ek.deduplicate_subgraphs(program)
        >>> len(shared.graph.find_nodes(op="get_attr", target="repeated"))
        6
        >>> body = shared.graph_module.repeated.graph
        >>> [node.name for node in body.nodes if node.op == "call_function"]
        ['layer_norm', 'linear', 'gelu']

    Regions are found from the graph's structure. They match when their ops, wiring, constants,
    dtypes, shapes and strides do, and are replaced when that leaves fewer ops. Each call is an
    `invoke_subgraph` node that takes its region's inputs and weights. Calls that the program
    already has are kept, and share a body where theirs are equal.

    What would mutate an input of a call, return an alias of one, or change the order of effects
    stays outside the bodies. The logger `exportkit.deduplicate` gives the reasons at level `DEBUG`.

    Args:
        program: The program. It is not changed.

    Returns:
        A program that computes the same and shares the weights that it does not mutate. Run it
        with `checked_module`, which calls the bodies directly.
    """
    with pass_result(program) as result:
        _outline_repeats_(result.graph_module, _in_signatures(result))
        _share_bodies_(result.graph_module)
    return result


def _in_signatures(program: ExportedProgram) -> set[str]:
    """The nodes that preserved signatures name. torch loses track of a call's results."""
    calls = [entry.signature for entry in program.module_call_graph[1:] if entry.signature]
    return {argument.name for call in calls for argument in (*call.inputs, *call.outputs)}


def _outline_repeats_(module: GraphModule, pinned: Collection[str] = ()) -> None:
    outline_(module, find_groups(module.graph, pinned))
    blocks = (node for node in module.graph.nodes if higher_order_name(node.target) in _BLOCKS)
    for block in dict.fromkeys(body.module for node in blocks for body in bodies_of(node)):
        _outline_repeats_(block)


def _share_bodies_(root: GraphModule) -> None:
    """Make calls of equal bodies name the first, and identify each body by what it computes.

    torch traces one body for each identifier, even across programs that are compiled together.
    """
    labels = Labels()
    for module in reversed(graph_modules(root)):
        firsts: dict[str, Node] = {}
        for call, body in _calls(module):
            digest = labels.digest(body)
            attribute = call.all_input_nodes[0]
            attribute.target = firsts.setdefault(digest, attribute).target
            call.update_arg(1, f"repeated_{digest[:16]}")


def _calls(module: GraphModule) -> Iterator[tuple[Node, GraphModule]]:
    for node in module.graph.nodes:
        if higher_order_name(node.target) == "invoke_subgraph":
            yield from ((node, body.module) for body in bodies_of(node))
