"""Replacing `invoke_subgraph` calls in a program by copies of their bodies."""

from __future__ import annotations

import operator
from collections.abc import Collection, Iterable
from typing import cast

import torch
from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from exportkit._graph.edit.splice import Splicer
from exportkit._graph.stacks import stack_in_call, stack_of
from exportkit._graph.types.recorded import sizes_from_data, symbolic_values
from exportkit._graph.walk import attribute_of, outputs
from exportkit._program.state.edits import NewState, add_states_
from exportkit._program.state.names import StateNames
from exportkit._torch.codegen import set_name_


def inline_calls_(module: GraphModule, calls: Iterable[Node]) -> None:
    """Replace these calls in a module's own graph. Follow it with `lift_tensors_` and a sync."""
    splicer = Splicer(module)
    names: dict[str, Node] = {}
    binding: set[Node] = set()
    for call in calls:
        attribute, _identifier, *operands = call.args
        assert isinstance(attribute, Node)
        body = attribute_of(attribute).graph
        results, stack = outputs(body), stack_of(call)
        reads = (user for user in call.users if user.target is operator.getitem)
        items = {read.name: results[cast(int, read.args[1])] for read in reads}
        copies = splicer.splice(call, str(attribute.target), operands)
        for node in body.nodes:
            if node.op == "call_function" and stack:
                copies[node].meta["nn_module_stack"] = stack_in_call(stack_of(node), stack)
            if sizes_from_data(node):
                binding.add(copies[node])
        names |= {name: copies[node] for name, node in items.items() if _is_call(node)}
    splicer.finish()
    taken = {node.name for node in module.graph.nodes}
    for name, node in names.items():
        if name not in taken:
            set_name_(node, name)  # The signature knows results by name.
    _forget_sizes_(module.graph, binding)


def _is_call(result: object) -> bool:
    return isinstance(result, Node) and result.op == "call_function"


def _forget_sizes_(graph: Graph, binding: Collection[Node]) -> None:
    """Drop the values that hold a size read from data, as each copy needs a symbol of its own."""
    reached = set(binding)
    for node in graph.nodes:
        if node in reached:
            reached.update(node.users)
            if node.op == "call_function" and free_unbacked_symbols(symbolic_values(node)):
                node.meta.pop("val")
                node.meta.pop("unbacked_bindings", None)


def lift_tensors_(program: ExportedProgram) -> None:
    """Make constants of the tensors that bodies held, as a program's own graph may hold none."""
    attributes = {node: attribute_of(node) for node in program.graph.find_nodes(op="get_attr")}
    readers = {node: value for node, value in attributes.items() if isinstance(value, torch.Tensor)}
    tensors = {str(node.target): value for node, value in readers.items()}
    names = StateNames(program)
    states = [NewState(names.fresh("lifted_tensor"), value) for value in tensors.values()]
    lifted = dict(zip(tensors, add_states_(program, states), strict=True))
    for node in readers:
        node.replace_all_uses_with(lifted[str(node.target)])
        program.graph.erase_node(node)
