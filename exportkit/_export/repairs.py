"""Repairing the nodes that torch traces but then fails to load or to decompose."""

from __future__ import annotations

import torch
from torch.export import ExportedProgram
from torch.fx import Graph, Node
from torch.fx.node import Target

from exportkit._graph.effects.memory import Memory
from exportkit._graph.walk import graph_modules
from exportkit._torch.fx.codegen import set_name_
from exportkit._torch.fx.users import complete_users_
from exportkit._torch.tracing.older import drop_bool_casts_

_aten = torch.ops.aten


def repair_nodes_(program: ExportedProgram) -> None:
    for module in graph_modules(program.graph_module):
        complete_users_(module.graph)
        repairs = (_drop_constant_reads_, _reshape_attention_views_, drop_bool_casts_)
        changes = [repair(module.graph) for repair in repairs]
        if any(changes):
            module.recompile()


def _drop_constant_reads_(graph: Graph) -> bool:
    """Erase the unused `item` calls that have no recorded value, and say whether there were any.

    torch leaves one behind when a constant tensor is used as a size, and cannot load it.
    """
    reads = _calls(graph, _aten.item.default)
    unused = [node for node in reads if node.meta.get("val") is None and not node.users]
    for node in unused:
        graph.erase_node(node)
    return bool(unused)


def _reshape_attention_views_(graph: Graph) -> bool:
    """Turn each `view` of attention's result into a `reshape`, and say whether there were any.

    Decomposing attention changes the strides of its result, so a `view` can fail, as in GPT-2.
    `reshape` copies in that case. A write to the copy would be lost, so a result that is written
    keeps its `view`.
    """
    attention = _calls(graph, _aten.scaled_dot_product_attention.default)
    if not attention:
        return False
    memory = Memory(graph)
    results = {b for node in attention if not memory.is_written(node) for b in memory.blocks(node)}
    views = [node for node in _calls(graph, _aten.view.default) if memory.blocks(node) & results]
    for view in views:
        with graph.inserting_before(view):
            reshape = graph.call_function(_aten.reshape.default, view.args, view.kwargs)
        view.replace_all_uses_with(reshape, propagate_meta=True)
        graph.erase_node(view)
        set_name_(reshape, view.name)
    return bool(views)


def _calls(graph: Graph, target: Target) -> list[Node]:
    return list(graph.find_nodes(op="call_function", target=target))
