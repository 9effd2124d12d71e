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
from exportkit._passes.framework.runner import ProgramStep, run_pass
from exportkit._torch.operators import higher_order_name

# The bodies of these ops are searched too, because a whole model may be inside one.
_SEARCHED_OPS = {"wrap_with_autocast", "wrap_with_set_grad_enabled", "cond"}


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

    An op stays outside the bodies if a call would otherwise mutate its input, return an alias of
    it, or reorder effects. The logger `exportkit.deduplicate` gives the reasons at level `DEBUG`.

    Args:
        program: The program. It is not changed.

    Returns:
        A program that computes the same and shares the weights that it does not mutate. Run it
        with `checked_module`, which calls the bodies directly.

    Raises:
        TypeError: `program` is not an `ExportedProgram`.
    """
    return run_pass(program, ProgramStep(_outline_repeats_), ProgramStep(_share_bodies_))


def _outline_repeats_(program: ExportedProgram) -> bool:
    """The step that replaces repeated regions by calls."""
    # The signatures from `preserve_module_call_signature` name nodes of the top-level graph. Those
    # must stay there as they are, because torch loses track of a name on the result of a call.
    calls = [entry.signature for entry in program.module_call_graph[1:] if entry.signature]
    pinned = {argument.name for call in calls for argument in (*call.inputs, *call.outputs)}
    return _outline_under_(program.graph_module, pinned)


def _outline_under_(module: GraphModule, pinned: Collection[str] = ()) -> bool:
    groups = find_groups(module.graph, pinned)
    outline_(module, groups)
    changed = bool(groups)
    calls = (n for n in module.graph.nodes if higher_order_name(n.target) in _SEARCHED_OPS)
    for body in dict.fromkeys(body.module for call in calls for body in bodies_of(call)):
        changed |= _outline_under_(body)
    return changed


def _share_bodies_(program: ExportedProgram) -> bool:
    """The step that makes all the `invoke_subgraph` calls of equal bodies use the first of those.

    It also puts a hash of the body in each call's identifier. torch traces only one body for each
    identifier, even across programs that are compiled together, so different bodies must not share
    an identifier.
    """
    labels = Labels()
    changed = False
    for module in reversed(graph_modules(program.graph_module)):
        first_with_digest: dict[str, Node] = {}
        for call, body in _subgraph_calls(module):
            digest, attribute = labels.digest(body), call.all_input_nodes[0]
            target = first_with_digest.setdefault(digest, attribute).target
            identifier = f"repeated_{digest[:16]}"
            changed |= (attribute.target, call.args[1]) != (target, identifier)
            attribute.target = target
            call.update_arg(1, identifier)
    return changed


def _subgraph_calls(module: GraphModule) -> Iterator[tuple[Node, GraphModule]]:
    for node in module.graph.nodes:
        if higher_order_name(node.target) == "invoke_subgraph":
            yield from ((node, body.module) for body in bodies_of(node))
