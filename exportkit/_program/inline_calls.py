"""Replacing `invoke_subgraph` calls by copies of their bodies, the subgraphs that they call."""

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
from exportkit._torch.fx.codegen import set_name_
from exportkit._torch.operators import higher_order_name


def inline_calls_(module: GraphModule, calls: Iterable[Node]) -> None:
    """Inline these calls, which are nodes of the module's own graph.

    Afterwards, call `lift_tensors_` and then `finish_edit_` on the program.
    """
    splicer = Splicer(module)
    names: dict[str, Node] = {}
    read_sizes: set[Node] = set()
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
                read_sizes.add(copies[node])
        names |= {name: copies[node] for name, node in items.items() if _is_call(node)}
    splicer.finish()
    taken = {node.name for node in module.graph.nodes}
    for name, node in names.items():
        if name not in taken:
            set_name_(node, name)  # The signature may refer to the result by this name.
    _forget_sizes_(module.graph, read_sizes)


def inline_blocks_(program: ExportedProgram) -> bool:
    """Inline the top-level graph's `invoke_subgraph` calls and `no_grad` blocks, at any depth.

    The program then computes the same values, but may track gradients where it did not.
    """
    module, changed = program.graph_module, False
    while True:
        names = {node: higher_order_name(node.target) for node in module.graph.nodes}
        calls = [node for node, name in names.items() if name == "invoke_subgraph"]
        blocks = [node for node, name in names.items() if name == "wrap_with_set_grad_enabled"]
        if not calls and not blocks:
            break
        changed, splicer = True, Splicer(module)
        for block in blocks:
            _enabled, body, *operands = block.args
            splicer.splice(block, str(cast(Node, body).target), operands)
        splicer.finish()
        inline_calls_(module, calls)
    if changed:
        lift_tensors_(program)
    return changed


def _is_call(result: object) -> bool:
    return isinstance(result, Node) and result.op == "call_function"


def _forget_sizes_(graph: Graph, read_sizes: Collection[Node]) -> None:
    """Drop the recorded types that hold a size which one of these nodes reads from data.

    Each copy of a body needs its own symbol for such a size, and gets one from `finish_edit_`.
    """
    reached = set(read_sizes)
    for node in graph.nodes:
        if node in reached:
            reached.update(node.users)
            if node.op == "call_function" and free_unbacked_symbols(symbolic_values(node)):
                node.meta.pop("val")
                node.meta.pop("unbacked_bindings", None)


def lift_tensors_(program: ExportedProgram) -> None:
    """Turn the tensor attributes that came with inlined bodies into constants of the program.

    A body may read a tensor with `get_attr`, but a program's top-level graph may not.
    """
    attributes = {node: attribute_of(node) for node in program.graph.find_nodes(op="get_attr")}
    readers = {node: value for node, value in attributes.items() if isinstance(value, torch.Tensor)}
    tensors = {str(node.target): value for node, value in readers.items()}
    names = StateNames(program)
    states = [NewState(names.fresh("lifted_tensor"), value) for value in tensors.values()]
    lifted = dict(zip(tensors, add_states_(program, states), strict=True))
    for node in readers:
        node.replace_all_uses_with(lifted[str(node.target)])
        program.graph.erase_node(node)
