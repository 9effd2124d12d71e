"""Having a program return the values of some of its nodes beside its result."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence, Set
from functools import partial
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind, OutputSpec, TensorArgument
from torch.fx import Graph, Node

from exportkit._errors import GraphError, require_type
from exportkit._graph.edit.replace import provenance_of
from exportkit._graph.effects.memory import Memory
from exportkit._graph.walk import flatten, outputs
from exportkit._passes.framework.runner import ProgramStep, run_pass
from exportkit._program.signature import root_call
from exportkit._program.state.lookup import memory_of, require_own_node
from exportkit._text import did_you_mean
from exportkit._torch.operators import higher_order_name
from exportkit._torch.shapes.symbols import SYMBOLIC
from exportkit._torch.transforms import nodes_in_transforms
from exportkit._torch.trees.pytree import pytree
from exportkit._torch.trees.structures import tuple_of


def add_outputs(program: ExportedProgram, nodes: Iterable[Node | str]) -> ExportedProgram:
    """Return a program that returns `(its result, {node name: value})`.

    Examples:
        >>> model = torch.nn.Sequential(torch.nn.Hardtanh(), torch.nn.ReLU(inplace=True))
        >>> program = torch.export.export(model, (torch.ones(2),))
        >>> ek.add_outputs(program, ["hardtanh"]).module()(torch.tensor([-3.0, 0.5]))
        (tensor([0.0000, 0.5000]), {'hardtanh': tensor([-1.0000,  0.5000])})

    Each value is as it was when its node made it. If the program may write it afterwards, a copy
    is returned. An op with several results gives a tuple.

    Args:
        program: The program, which is not changed.
        nodes: Nodes of its top-level graph, or their names. Inputs and weights are nodes too.

    Returns:
        A program that takes the same arguments, and shares the weights that it does not mutate.

    Raises:
        TypeError: `program` is not an `ExportedProgram`, or `nodes` is not a list of nodes.
        GraphError: A node is not in the top-level graph, or has no value that can be returned.
    """
    require_type("program", program, ExportedProgram)
    return run_pass(program, ProgramStep(partial(_add_outputs_, _names(program.graph, nodes))))


def returnable_nodes(graph: Graph) -> list[Node]:
    """The nodes whose values are tensors or numbers that can leave the graph."""
    wrapped = nodes_in_transforms(graph)
    return [
        node
        for node in graph.nodes
        if node.op in ("placeholder", "call_function")
        and node not in wrapped
        and not _holds_token(node)
        and _is_returnable(node.meta.get("val"))
    ]


def copy_after_(position: Node, source: Node) -> Node:
    """Add a node that copies the tensor `source` as it is once `position` has run."""
    while position.next.op == "placeholder":
        position = position.next
    with position.graph.inserting_after(position):
        clone = torch.ops.aten.clone.default
        copy = position.graph.create_node("call_function", clone, (source,), name=f"{source}_copy")
    copy.meta = provenance_of(position) if position.op == "call_function" else {}
    return copy


def _is_returnable(value: Any) -> bool:
    leaves = [leaf for leaf in flatten(value) if leaf is not None]
    return bool(leaves) and all(
        isinstance(x, (torch.Tensor, int, float, *SYMBOLIC)) for x in leaves
    )


def _holds_token(node: Node) -> bool:
    """Whether the value is or has the token that keeps a graph's side effects in order."""
    if node.target is operator.getitem and node.args[1] == 0:
        node = node.all_input_nodes[0]
    return higher_order_name(node.target) == "with_effects" or any(
        higher_order_name(user.target) == "with_effects" and user.args[0] is node
        for user in node.users
    )


def _names(graph: Graph, nodes: Iterable[Node | str]) -> list[str]:
    if isinstance(nodes, str):
        raise TypeError(f"nodes must be a list of nodes or names, such as [{nodes!r}]")
    require_type("nodes", nodes, Iterable, advice="give a list of nodes or names")
    by_name = {node.name: node for node in graph.nodes}
    returnable = set(returnable_nodes(graph))
    names = []
    for node in nodes:
        require_type("each of nodes", node, Node, str)
        if isinstance(node, Node):
            require_own_node(graph, node)
        name = node if isinstance(node, str) else node.name
        if name not in by_name:
            hint = did_you_mean(name, by_name, "print(program.graph) shows the names")
            raise GraphError(f"the program's top-level graph has no node named {name!r}; {hint}")
        if by_name[name] not in returnable:
            raise GraphError(
                f"node '{name}' cannot be returned. Only tensors and numbers can, and none from "
                "inside vmap or jvp."
            )
        if isinstance(by_name[name].meta["val"], torch.SymBool):
            raise GraphError(
                f"node '{name}' is a condition, and torch cannot save a program that returns one. "
                "Ask for the numbers that it compares."
            )
        names.append(name)
    return list(dict.fromkeys(names))


def _add_outputs_(names: Sequence[str], program: ExportedProgram) -> bool:
    graph, memory = program.graph, memory_of(program)
    by_name = {node.name: node for node in graph.nodes}
    results = zip(outputs(graph), program.graph_signature.output_specs, strict=True)
    # In place of an output that updates a buffer or an input, `module()` returns that very tensor.
    updates = {result for result, spec in results if spec.kind is not OutputKind.USER_OUTPUT}
    values = {name: _kept_value_(by_name[name], memory, updates) for name in names}
    added, structure = pytree.tree_flatten(values)
    graph.output_node().args = ((*outputs(graph), *added),)
    program.graph_signature.output_specs += [
        OutputSpec(OutputKind.USER_OUTPUT, TensorArgument(""), None) for _ in added
    ]
    call = root_call(program)
    call.out_spec = tuple_of(call.out_spec, structure)
    return True


def _kept_value_(node: Node, memory: Memory, updates: Set[Node], whole: Node | None = None) -> Any:
    """The node, or tuple of nodes, that still holds the value of `node` when the graph ends.

    `whole` is the node to ask `memory` about, if `node` is a new one that picks an item of it.
    """
    value, whole = node.meta["val"], whole or node
    if isinstance(value, tuple | list):
        return tuple(
            None if item is None else _kept_value_(_item_(node, index), memory, updates, whole)
            for index, item in enumerate(value)
        )
    if isinstance(value, torch.Tensor):
        return copy_after_(node, node) if node in updates or memory.is_written(whole) else node
    return node if isinstance(value, SYMBOLIC) else value


def _item_(node: Node, index: int) -> Node:
    """The node that picks one result of an op. torch cannot save two that pick the same one."""
    for user in node.users:
        if user.target is operator.getitem and user.args[1] == index:
            node.append(user)
            return user
    with node.graph.inserting_after(node):
        item = node.graph.call_function(operator.getitem, (node, index))
    item.meta = provenance_of(node) | {"val": node.meta["val"][index]}
    return item
