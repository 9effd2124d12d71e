"""Outlining, the opposite of inlining: replacing each region of a group by a call of one body."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from exportkit._graph.copy import copy_meta, module_around
from exportkit._graph.names import Namespace
from exportkit._graph.stacks import Stack, body_stack, common_stack
from exportkit._passes.deduplicate.facts import Column
from exportkit._passes.deduplicate.groups import RegionGroup
from exportkit._passes.deduplicate.labels import operands_of
from exportkit._torch.fx.codegen import set_name_


def outline_(module: GraphModule, groups: Sequence[RegionGroup]) -> None:
    """Give `module` a body for each group, and calls in place of the regions."""
    names = Namespace(name for name, _ in module.named_children())
    # All the bodies are built before any edit, because one group may read the nodes of another.
    outlines = [_Outline(module, group) for group in sorted(groups, key=lambda g: g.columns[0][0])]
    replaced: dict[Node, Node] = {}
    for outline in outlines:
        name = names.claim("repeated")
        module.add_submodule(name, outline.body)
        replaced |= outline.add_calls_(module.graph, name)
    for old, new in replaced.items():
        old.replace_all_uses_with(new)
    members = [node for group in groups for column in group.columns for node in column]
    for node in sorted(members, reverse=True):
        subgraphs = [source for source in node.all_input_nodes if source.op == "get_attr"]
        module.graph.erase_node(node)
        for source in subgraphs:
            if not source.users:
                module.graph.erase_node(source)
    for old, new in replaced.items():
        set_name_(new, old.name)  # The program's signature refers to results by name.


class _Outline:
    """The body of a group, and what each call of it needs."""

    def __init__(self, module: GraphModule, group: RegionGroup) -> None:
        self._group = group
        self._regions = list(zip(*group.columns, strict=True))
        self._stacks = [common_stack(region) for region in self._regions]
        inside = set(group.columns)
        read = (source for column in group.columns for source in _inputs(column))
        self._operands = [source for source in dict.fromkeys(read) if source not in inside]
        self.body = module_around(self._body_graph(), module)
        self.body.meta = {}

    def add_calls_(self, graph: Graph, name: str) -> dict[Node, Node]:
        """Add a call at the end of each region, and return the replacement of each used result."""
        replaced = {}
        for copy, (region, stack) in enumerate(zip(self._regions, self._stacks, strict=True)):
            results = [column[copy] for column in self._group.results]
            operands = [column[copy] for column in self._operands]
            inside = set(region)
            with graph.inserting_before(region[-1]):
                body = graph.get_attr(name)
                call = graph.call_function(
                    torch.ops.higher_order.invoke_subgraph, (body, name, *operands)
                )
                body.meta = _provenance(region[-1], stack)
                values = tuple(result.meta["val"] for result in results)
                call.meta = {
                    **_provenance(region[-1], stack),
                    **_shared_annotations(region),
                    "val": values,
                }
                for index, result in enumerate(results):
                    if not inside.issuperset(result.users):
                        item = replaced[result] = graph.call_function(
                            operator.getitem, (call, index)
                        )
                        item.meta = {**_provenance(result, stack), "val": result.meta["val"]}
        return replaced

    def _body_graph(self) -> Graph:
        graph = Graph()
        made: dict[Column, Node] = {}
        for column in self._operands:
            node = made[column] = graph.placeholder(column[0].name)
            node.target = node.name
            node.meta["val"] = column[0].meta["val"]
        for column in self._group.columns:
            first = column[0]
            sources = {source[0]: made[source] for source in _inputs(column)}
            for source in first.all_input_nodes:
                if source.op == "get_attr":
                    sources[source] = graph.node_copy(source)
            node = made[column] = graph.node_copy(first, sources.__getitem__)
            node.meta = copy_meta(first.meta)
            if "nn_module_stack" in node.meta:
                node.meta["nn_module_stack"] = body_stack(column, self._stacks)
        graph.output(tuple(made[column] for column in self._group.results))
        return graph


def _inputs(column: Column) -> list[Column]:
    return list(zip(*map(operands_of, column), strict=True))


def _shared_annotations(region: Sequence[Node]) -> dict[str, Any]:
    """The `custom` metadata that all nodes of the region share. Back ends partition by it."""
    first, *others = (node.meta.get("custom", {}).items() for node in region)
    common = dict(item for item in first if all(item in other for other in others))
    return copy_meta({"custom": common}) if common else {}


def _provenance(node: Node, stack: Stack) -> dict[str, Any]:
    """The metadata that places a new node in these modules, and at the source line of `node`."""
    meta = {"nn_module_stack": dict(stack), "stack_trace": node.meta.get("stack_trace")}
    return {key: value for key, value in meta.items() if key in node.meta}
