"""Nodes that torch traces, and then cannot load or decompose."""

from __future__ import annotations

import torch
from torch.export import ExportedProgram
from torch.fx import Graph, Node
from torch.fx.node import Target

from exportkit._graph.effects.memory import Memory
from exportkit._graph.walk import graph_modules
from exportkit._torch.codegen import set_name_

_aten = torch.ops.aten


def repair_nodes_(program: ExportedProgram) -> None:
    for module in graph_modules(program.graph_module):
        changes = [_drop_constant_reads_(module.graph), _loosen_attention_views_(module.graph)]
        if any(changes):
            module.recompile()


def _drop_constant_reads_(graph: Graph) -> bool:
    """A constant tensor used as a size leaves an `item` with no value, which torch cannot load."""
    reads = _calls(graph, _aten.item.default)
    unused = [node for node in reads if node.meta.get("val") is None and not node.users]
    for node in unused:
        graph.erase_node(node)
    return bool(unused)


def _loosen_attention_views_(graph: Graph) -> bool:
    """Decomposed attention has other strides, for which a `view` of its result fails, as in GPT-2.

    `reshape` is the same view wherever there is one. Its copy would lose a write, so memory that
    is written keeps its `view`.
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
