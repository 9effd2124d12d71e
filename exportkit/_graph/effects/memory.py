"""Alias analysis: which nodes of a graph may share memory, and which memory may be written.

When in doubt, the answer is yes. "Memory" means a whole storage, so two disjoint slices of one
tensor share it. Autograd history is not memory, so `detach_` aliases its input and writes nothing.
A block is a set of values that may share memory. Blocks are kept in a union-find structure.
"""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import replace
from functools import cached_property, reduce
from typing import Any

from torch.fx import Graph, Node

from exportkit._graph.bodies import Body, bodies_of, placeholders_fed_by
from exportkit._graph.effects.calls import (
    Effects,
    call_effects,
    holds_memory,
    memory_inputs,
    unknown_effects,
)
from exportkit._graph.walk import attribute_of, outputs, unwrap_call
from exportkit._torch.fx.users import complete_users_
from exportkit._torch.higher_order import WRITE_NO_OPERAND
from exportkit._torch.operators import higher_order_name, is_guard_call


def effects_of(node: Node) -> Effects:
    """What one node may do, the bodies that it calls included.

    To ask about many nodes of a graph, use `Memory(graph).effects`, which reads each body once.
    """
    return _effects(node, bodies_of(node), _BodyAnalyses())


def is_written_via_views(start: Node) -> bool:
    """Whether a placeholder may be written, judging only by its uses and those of its views.

    It does not read the whole graph, and says yes less often than `Memory.is_written`. After
    `broadcast_tensors(a, b)`, for example, `Memory` counts a write to `a` as a write to `b` too.
    """
    return _views_unless_written(start) is None


def _views_unless_written(start: Node) -> set[Node] | None:
    """The nodes that may be views of `start`, or None as soon as one of them may be written."""
    complete_users_(start.graph)
    views, pending = {start}, [start]
    while pending:
        view = pending.pop()
        for user in view.users:
            if (made := _views_made_by(user, view)) is None:
                return None
            pending += made - views
            views |= made
    return views


def _views_made_by(user: Node, view: Node) -> set[Node] | None:
    # A body may take every weight, so only this operand's way through it is read.
    inner = placeholders_fed_by(user, view)
    if inner is None and has_separate_results(user, bodies := bodies_of(user)):
        inner = [fed for body in bodies for fed, operand in body.feeds.items() if operand is view]
    if inner is not None:
        returned = set()
        for placeholder in inner:
            if (views := _views_unless_written(placeholder)) is None:
                return None
            results = enumerate(outputs(placeholder.graph))
            returned |= {index for index, result in results if memory_inputs(result) & views}
        if not returned or has_separate_results(user, bodies_of(user)):
            return {item for item in user.users if returned and item.args[1] in returned}
    effects = effects_of(user)
    if view in effects.mutates:
        return None
    # After `other.set_(view)`, the other tensor is a view too.
    return {user, *(effects.mutates & effects.aliases)} if view in effects.aliases else set()


class Memory:
    """Which nodes of a graph may share memory, and which memory is written anywhere in it.

    The analysis takes linear time, and does not follow later edits of the graph. Sharing is
    symmetric and transitive, and ignores the order of the nodes. For a program use `memory_of` in
    `_program/state`, which also knows about tied weights and the signature.

    Args:
        graph: The graph. Its nodes' bodies are read too, but only its own nodes can be asked about.
        shared: Groups of placeholders that may share memory. All others count as distinct. The
            caller of a body may pass one tensor twice, so give a body's placeholders as one group.
        written: Placeholders that are written from outside the graph.

    Attributes:
        effects: The `Effects` of each node.
    """

    def __init__(
        self,
        graph: Graph,
        *,
        shared: Iterable[Iterable[Node]] = (),
        written: Iterable[Node] = (),
        _analyses: _BodyAnalyses | None = None,
    ) -> None:
        complete_users_(graph)
        self._analyses = _BodyAnalyses() if _analyses is None else _analyses
        self._parents: dict[Hashable, Hashable] = {}
        # The number of results of each call that has a separate block for each of them.
        self._result_counts: dict[Node, int] = {}
        self.effects: dict[Node, Effects] = {}
        for node in graph.nodes:
            self._add(node)
        for group in shared:
            self._join(*group)
        self._writers: dict[Hashable, list[Node]] = defaultdict(list)
        for node, effects in self.effects.items():
            for block in self._blocks_of(effects.mutates):
                self._writers[block].append(node)
        self._written = {*self._writers, *self._blocks_of(written)}
        self._returned = self._blocks_of(memory_inputs(outputs(graph)))

    def blocks(self, node: Node) -> frozenset[Hashable]:
        """Opaque keys for the node's blocks: none for a number, and one for a tensor."""
        if node in self._result_counts:
            return frozenset(
                self._find((node, index)) for index in range(self._result_counts[node])
            )
        return frozenset([self._find(node)] if holds_memory(node) else [])

    def may_share(self, first: Node, second: Node) -> bool:
        """Whether the two values may share memory."""
        return not self.blocks(first).isdisjoint(self.blocks(second))

    def is_written(self, node: Node) -> bool:
        """Whether the node's memory may be written, before or after it, through any alias."""
        return not self._written.isdisjoint(self.blocks(node))

    def is_returned(self, node: Node) -> bool:
        """Whether an output of the graph may share the node's memory."""
        return not self._returned.isdisjoint(self.blocks(node))

    def writers(self, node: Node) -> list[Node]:
        """The nodes that may write the node's memory, in graph order."""
        return sorted({w for block in self.blocks(node) for w in self._writers.get(block, ())})

    @cached_property
    def _side_effects(self) -> Effects:
        """The effects that calling this graph has, apart from those on its operands."""
        flags = (
            replace(e, mutates=frozenset(), aliases=frozenset()) for e in self.effects.values()
        )
        stateful = any(node.op == "get_attr" and self.is_written(node) for node in self.effects)
        return reduce(operator.or_, set(flags), Effects(effectful=stateful))

    def _add(self, node: Node) -> None:
        bodies = bodies_of(node)
        effects = self.effects[node] = _effects(node, bodies, self._analyses)
        args: Any = node.args
        source = args[0] if node.target is operator.getitem else None
        if isinstance(source, Node) and source in self._result_counts:
            self._join(node, (source, args[1]))
        elif has_separate_results(node, bodies):
            self._result_counts[node] = len(outputs(bodies[0].module.graph))
            for body in bodies:
                self._join_results(node, body)
        elif node.op == "get_attr" and node.graph.owning_module is not None:
            self._join(node, id(attribute_of(node)))
        else:
            self._join(node, *effects.aliases)
        # A body that returns a tensor of its own returns the same memory to each of its callers.
        if any(self._analyses[body.module.graph]._returns_attribute for body in bodies):
            self._join(*self.blocks(node), *(body.module for body in bodies))

    @cached_property
    def _returns_attribute(self) -> bool:
        return any(node.op == "get_attr" and self.is_returned(node) for node in self.effects)

    def _join_results(self, node: Node, body: Body) -> None:
        """Link each result of a call with the operands and other results that it may alias."""
        inner = self._analyses[body.module.graph]
        for placeholder, operand in body.feeds.items():
            for block in inner.blocks(placeholder):
                self._join((node, block), *memory_inputs(operand))
        for index, result in enumerate(outputs(body.module.graph)):
            blocks = inner._blocks_of(memory_inputs(result))
            self._join((node, index), *((node, block) for block in blocks))

    def _blocks_of(self, nodes: Iterable[Node]) -> set[Hashable]:
        return {block for node in nodes for block in self.blocks(node)}

    def _find(self, key: Hashable) -> Hashable:
        return root_of(self._parents, key)

    def _join(self, *keys: Hashable) -> None:
        roots = list(dict.fromkeys(map(self._find, keys)))
        for root in roots[:-1]:
            self._parents[root] = roots[-1]


def root_of(parents: dict[Hashable, Hashable], key: Hashable) -> Hashable:
    """Find the representative of a key in a union-find structure, and shorten the path to it."""
    while key in parents:
        parents[key] = parents.get(parents[key], parents[key])
        key = parents[key]
    return key


class _BodyAnalyses(dict[Graph, Memory]):
    """The analysis of each body, made on first use."""

    def __missing__(self, graph: Graph) -> Memory:
        self[graph] = Memory(graph, _analyses=self)
        return self[graph]


def _effects(node: Node, bodies: tuple[Body, ...], analyses: _BodyAnalyses) -> Effects:
    if node.op in ("placeholder", "get_attr", "output"):
        return Effects()
    if is_guard_call(node):
        return Effects(asserts=True)
    function, args = unwrap_call(node)
    if bodies and higher_order_name(function) in WRITE_NO_OPERAND:
        effects = reduce(
            operator.or_, (analyses[body.module.graph]._side_effects for body in bodies)
        )
    elif bodies and all(body.operands is not None for body in bodies):
        effects = reduce(operator.or_, (_body_effects(b, analyses[b.module.graph]) for b in bodies))
    elif node.op == "call_function":
        effects = call_effects(function, args, node.kwargs)
    else:
        effects = unknown_effects((node.args, node.kwargs))
    return effects if function is node.target else replace(effects, effectful=True)


def _body_effects(body: Body, inner: Memory) -> Effects:
    feeds = body.feeds
    mutates = memory_inputs([feeds[node] for node in feeds if inner.is_written(node)])
    aliases = memory_inputs([feeds[node] for node in feeds if inner.is_returned(node)])
    carried = list(feeds)[: body.carried]
    # An operand that one round returns becomes a carried value, which the next round may write.
    if any(map(inner.is_written, carried)):
        mutates |= aliases
    aliases |= memory_inputs([feeds[node] for node in carried])
    return replace(inner._side_effects, mutates=mutates, aliases=aliases)


def has_separate_results(node: Node, bodies: tuple[Body, ...]) -> bool:
    """Whether a call returns its body's flat tuple as it is, and only `getitem` nodes use it."""
    if not bodies or unwrap_call(node)[0] is not node.target:
        return False
    results: list[Any] = [body.module.graph.output_node().args[0] for body in bodies]
    return (
        all(body.operands is not None and not body.loop for body in bodies)
        and all(isinstance(result, tuple | list) for result in results)
        and not any(isinstance(item, tuple | list | dict) for result in results for item in result)
        and all(
            user.target is operator.getitem and user.args[1] in range(len(results[0]))
            for user in node.users
        )
    )
