"""Building a smaller case by removing ops, outputs or inputs.

To cut an op is to turn its result into an input that has its recorded value. To bypass it is to
have its users read an earlier value instead, called a stand-in.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node, map_arg

from exportkit._graph.types.recorded import sizes_from_data
from exportkit._graph.walk import placeholders
from exportkit._minify import symbols
from exportkit._minify.case import Case
from exportkit._minify.recording import Recording
from exportkit._torch.fx.codegen import set_name_


@dataclass(frozen=True)
class Removal:
    """What to take out of a case. Inputs that lose their last user are removed too.

    Attributes:
        ops: The ops. A value of theirs that is still needed becomes an input.
        stand_ins: For some of those values, an earlier one that their users read instead.
        outputs: The positions of outputs.
        inputs: Inputs that nothing reads.
        expose: Whether to return every value that the ops read. Otherwise only those are returned
            that nothing else reads.
    """

    ops: Collection[str] = ()
    stand_ins: Mapping[Node, Node] = field(default_factory=dict)
    outputs: Collection[int] = ()
    inputs: Collection[str] = ()
    expose: bool = False


def cutting(ops: Collection[str]) -> Removal:
    """Remove ops so that all others see the values that they saw before."""
    return Removal(frozenset(ops), expose=True)


def bypassing(case: Case, ops: Collection[str]) -> Removal:
    """Remove ops so that the others stay connected.

    The stand-in for a removed value is its nearest ancestor of the same dtype, shape and strides.
    """
    removed = frozenset(ops)
    order = {node: index for index, node in enumerate(case.graph.nodes)}
    # For each node, the nearest ancestor of each kind that stays.
    sources: dict[Node, dict[Hashable, Node]] = {}
    stand_ins = {}
    for node in case.graph.nodes:
        kind = case.kind_of(node)
        if case.op_of(node).name not in removed:
            sources[node] = {kind: node} if kind and node.op.startswith("call_") else {}
            continue
        found = [item for used in node.all_input_nodes for item in sources[used].items()]
        sources[node] = dict(sorted(found, key=lambda item: order[item[1]]))
        if kind in sources[node]:
            stand_ins[node] = sources[node][kind]
    return Removal(removed, stand_ins)


def dropping_outputs(case: Case, positions: Collection[int]) -> Removal:
    """Remove outputs, and the ops that were there only for them."""
    dropped = {case.outputs[at] for at in positions if isinstance(case.outputs[at], Node)}
    kept = [value for position, value in enumerate(case.outputs) if position not in positions]
    needed = {value for value in kept if isinstance(value, Node)}
    ops = set()
    for node in reversed(case.graph.nodes):
        if node.op == "output":
            continue
        if node in dropped and node not in needed:
            dropped.update(node.all_input_nodes)
            ops.add(node.name)
        elif node in needed or case.op_of(node) is node:
            needed.update(node.all_input_nodes)
    return Removal(ops.intersection(case.ops), outputs=positions)


def apply_removal(case: Case, removal: Removal, recording: Recording) -> Case:
    """The case after the removal. An op stays if its value is needed and cannot be an input."""
    return _Rewrite(case, removal).result(recording)


class _Rewrite:
    """Works out which of the requested ops can go, and then builds the graph without them."""

    def __init__(self, case: Case, removal: Removal) -> None:
        self._case = case
        self._removal = removal
        self._stand_ins = dict(removal.stand_ins)
        self._nodes = [node for node in case.graph.nodes if node.op != "output"]
        self._gone = set(removal.ops)
        if case.is_body:
            self._keep_outputs_apart()
        self._keep_irreplaceable()
        calls = (node for node in self._nodes if node.op.startswith("call_"))
        self._calls = dict.fromkeys(node for node in calls if not self._is_gone(node))
        self._first_users: dict[Node, Node] = {}
        for node in self._calls:
            for used in node.all_input_nodes:
                self._first_users.setdefault(self._source(used), node)

    def result(self, recording: Recording) -> Case:
        results, updates = self._results()
        used = {*self._first_users, *(value for value in results if isinstance(value, Node))}
        given = [node for node in placeholders(self._case.graph) if self._stays(node, used)]
        cut = [node for node in self._nodes if node in used and self._is_gone(node)]
        graph = Graph()
        copies = {node: add_input(graph, node.name, dict(node.meta)) for node in given}
        copies |= {node: add_input(graph, node.name, symbols.input_meta(node)) for node in cut}
        inputs = {
            copy.name: recording.value(node, self._first_users.get(node), self._is_gone)
            for node, copy in copies.items()
        }
        inputs |= bind_symbols_(graph, self._case)
        for node in self._nodes:
            if node in self._calls or (node.op == "get_attr" and node in used):
                copies[node] = graph.node_copy(node, lambda used: copies[self._source(used)])
                set_name_(copies[node], node.name)
        graph.output(map_arg(self._returned(results), copies.__getitem__))
        module = GraphModule(self._case.module, graph)
        module.meta = self._case.module.meta
        return replace(self._case, module=module, inputs=inputs, updates=updates)

    def _is_gone(self, node: Node) -> bool:
        return self._case.op_of(node).name in self._gone

    def _source(self, node: Node) -> Node:
        """The node that the users of `node` will read."""
        return self._stand_ins.get(node, node) if self._is_gone(node) else node

    def _keep_outputs_apart(self) -> None:
        """Keep the ops without which a body would return an input, or one value twice."""
        returned = dict.fromkeys(value for value in self._case.outputs if isinstance(value, Node))
        for node in list(returned):
            stand_in = self._stand_ins.get(node)
            if stand_in is None or stand_in.op == "placeholder" or stand_in in returned:
                self._gone.discard(self._case.op_of(node).name)
            else:
                returned[stand_in] = None

    def _keep_irreplaceable(self) -> None:
        """Keep the ops whose value is still needed and cannot be an input."""
        kept = [node for node in self._nodes if not self._is_gone(node)]
        computed = {symbol for node in kept for symbol in sizes_from_data(node)}
        needed: set[Node] = set()
        for node in reversed(self._nodes):
            if node in needed and self._is_gone(node) and not self._can_be_input(node, computed):
                self._gone.remove(self._case.op_of(node).name)
            if not self._is_gone(node):
                needed.update(map(self._source, node.all_input_nodes))

    def _can_be_input(self, node: Node, computed: set[Any]) -> bool:
        """An input cannot have a size in `computed`, which a remaining op reads from data."""
        return (
            node in self._case.trial.plain
            and not isinstance(symbols.fake_value(node), torch.SymBool | torch.SymFloat)
            and computed.isdisjoint(symbols.shape_symbols(node))
        )

    def _stays(self, placeholder: Node, used: set[Node]) -> bool:
        if placeholder in used or self._case.is_body:
            return True
        if placeholder.users or symbols.binds_size(placeholder):
            return placeholder.name in self._updated()
        return placeholder.name not in self._removal.inputs

    def _updated(self) -> dict[str, Node]:
        """The placeholders that are still written back to, each with its new value."""
        return {
            name: value
            for position, (name, value) in enumerate(
                zip(self._case.updates, self._case.outputs, strict=False)
            )
            if position not in self._removal.outputs and not self._is_gone(value)
        }

    def _results(self) -> tuple[list[Any], tuple[str, ...]]:
        """The flat outputs of the new case, and its `updates`."""
        case = self._case
        if case.is_body:
            return list(map_arg(case.outputs, self._source)), ()
        updated = self._updated()
        results = list(updated.values())
        for position, value in list(enumerate(case.outputs))[len(case.updates) :]:
            if position in self._removal.outputs:
                continue
            if not isinstance(value, Node) or not self._is_gone(value):
                results.append(value)
            elif (source := self._source(value)) in self._calls and source not in results:
                results.append(source)
        returned = {value for value in results if isinstance(value, Node)}
        results += [node for node in self._calls if node not in returned and self._is_exposed(node)]
        return results or self._last_tensor(), tuple(updated)

    def _last_tensor(self) -> list[Node]:
        """Something to return from a graph that is all assertions or dead code."""
        nodes = [*self._first_users, *self._calls]
        found = (node for node in reversed(nodes) if node.op != "get_attr")
        return [node for node in found if self._case.may_be_tensor(node)][:1]

    def _is_exposed(self, node: Node) -> bool:
        """Whether a value that a removed op read becomes an output. Only a tensor can."""
        if self._removal.outputs or not any(map(self._is_gone, node.users)):
            return False
        is_wanted = self._removal.expose or node not in self._first_users
        return is_wanted and self._case.may_be_tensor(node)

    def _returned(self, results: list[Any]) -> Any:
        original = self._case.graph.output_node().args[0]
        return map_arg(original, self._source) if self._case.is_body else tuple(results)


def add_input(graph: Graph, name: str, meta: dict[str, Any]) -> Node:
    """Add a placeholder with this name, or one like it."""
    node = graph.placeholder(name)
    node.target, node.meta = node.name, meta
    return node


def bind_symbols_(graph: Graph, case: Case) -> dict[str, int]:
    """Add an int input for each symbol that no input determines, such as `n` in `f32[n*m]`."""
    given = placeholders(graph)
    key = next(filter(None, map(symbols.fake_key, given)), "val")
    sizes = case.trial.sizes
    return {
        add_input(graph, str(symbol), {key: sizes[symbol][0]}).name: sizes[symbol][1]
        for symbol in symbols.unbound_symbols(map(symbols.fake_value, given))
        if symbol in sizes
    }
