"""Building a smaller case by inlining a body, or by replacing it with a smaller one.

A body is a graph that a control-flow op calls, such as a branch of a `cond`. A round is one call of
it. Here `name` is the name of the op, and `index` says which of its bodies is meant.
"""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node, map_arg

from exportkit._graph.bodies import Body, bodies_of, extra_operands, set_extra_operands_
from exportkit._graph.copy import copy_graph_module
from exportkit._graph.edit.splice import Splicer
from exportkit._graph.effects.memory import Memory, has_separate_results
from exportkit._graph.names import Namespace
from exportkit._graph.run import call_node
from exportkit._graph.types.recorded import sizes_from_data
from exportkit._graph.walk import attributes_of, flatten, outputs, placeholders
from exportkit._minify import eager, symbols
from exportkit._minify.case import Case
from exportkit._minify.copies import Copier
from exportkit._minify.removal import add_input, bind_symbols_


def known_bodies(node: Node) -> list[Body]:
    """The bodies of a node, if it is known what they are given."""
    bodies = bodies_of(node)
    return list(bodies) if all(body.operands is not None for body in bodies) else []


def with_body_inlined(case: Case, name: str, index: int) -> Case:
    """The case with a call replaced by the ops of one of its bodies. It must not be a loop."""
    module = copy_graph_module(case.module)
    call = _find(module, name)
    body = bodies_of(call)[index]
    splicer = Splicer(module)
    splicer.splice(call, _path(module, body), body.operands or ())
    for node in module.graph.find_nodes(op="get_attr"):
        if not node.users:
            module.graph.erase_node(node)
    splicer.finish()
    return replace(case, module=module)


def round_inputs(case: Case, name: str, index: int) -> list[dict[str, Any]]:
    """The inputs of a body each time that it runs. A branch not taken gets its operands."""
    call = case.nodes[name]
    body = bodies_of(call)[index]
    names = [node.name for node in placeholders(body.module.graph)]
    return [dict(zip(names, args, strict=True)) for args in _Rounds(case, call, body).found]


def body_as_case(case: Case, body: Body, inputs: Mapping[str, Any]) -> Case:
    """A case that is only this body, on the inputs of one round."""
    graph = Graph()
    given = placeholders(body.module.graph)
    # An input with the name of a program's weight would be taken for that weight.
    names = Namespace(case.state).claim_all({node: node.name for node in given})
    copies = {node: add_input(graph, names[node], symbols.input_meta(node)) for node in given}
    values = {copy.name: inputs[node.name] for node, copy in copies.items()}
    values |= bind_symbols_(graph, case)
    graph.output(tuple(flatten(graph.graph_copy(body.module.graph, copies))))
    return Case(GraphModule(body.module, graph), values, case.state)


def with_body(case: Case, name: str, index: int, new: Case) -> Case | None:
    """The case with a body replaced, and its new inputs passed in. None if that cannot be done."""
    old = bodies_of(case.nodes[name])[index]
    if _writes_or_returns_input(new.graph) and not _writes_or_returns_input(old.module.graph):
        return None
    module = copy_graph_module(case.module)
    call = _find(module, name)
    module.add_submodule(_path(case.module, old), copy_graph_module(new.module))
    added = placeholders(new.graph)[len(old.operands or ()) :]
    if not added:
        return replace(case, module=module)
    if (extra := _editable_operands(call)) is None:
        return None
    bodies = [body.module for body in bodies_of(call)]
    for other in bodies[:index] + bodies[index + 1 :]:
        _append_inputs_(other, added)
    operands = _append_inputs_(module, added)
    set_extra_operands_(call, [*extra, *operands])
    module.recompile()
    values = {copy.name: new.inputs[node.name] for node, copy in zip(added, operands, strict=True)}
    return replace(case, module=module, inputs={**case.inputs, **values})


def without_unused_operands(case: Case, name: str) -> Case | None:
    """The case without the operands and results of a call that nothing reads."""
    module = copy_graph_module(case.module)
    call = _find(module, name)
    if (extra := _editable_operands(call)) is None:
        return None
    bodies = bodies_of(call)
    if has_separate_results(call, bodies):
        _drop_unread_results_(call, bodies)
    # The extra operands feed the last placeholders of each body.
    tails = [placeholders(body.module.graph)[::-1][: len(extra)][::-1] for body in bodies]
    kept = []
    for operand, *receivers in zip(extra, *tails, strict=True):
        if any(node.users or symbols.binds_size(node) for node in receivers):
            kept.append(operand)
            continue
        for node in receivers:
            node.graph.erase_node(node)
    set_extra_operands_(call, kept)
    for changed in (module, *(body.module for body in bodies)):
        changed.recompile()
    return replace(case, module=module)


class _Rounds(eager.EagerRun):
    """A run of a case that collects, in `found`, the arguments of each round of one body."""

    def __init__(self, case: Case, call: Node, body: Body) -> None:
        self._call, self._body = call, body
        self._path = _path(case.module, body)
        self.found: list[tuple[Any, ...]] = []
        super().__init__(case.module, case.inputs)

    def before_node(self, node: Node, values: Mapping[Node, Any]) -> None:
        if node is not self._call:
            return
        if not self._body.loop:
            self.found.append(Copier()(map_arg(self._body.operands or (), values.__getitem__)))
            return
        copier = Copier()
        own = {used: copier(values[used]) for used in node.all_input_nodes}
        body = next(own[used] for used in own if used.target == self._path)
        body.register_forward_pre_hook(lambda _, args: self.found.append(Copier()(args)))
        # With grad, torch would trace the body. The hook also sees a round that raises.
        with torch.no_grad(), suppress(Exception):
            call_node(node, own.__getitem__)


def _find(module: GraphModule, name: str) -> Node:
    node: Node = next(node for node in module.graph.nodes if node.name == name)
    return node


def _path(module: GraphModule, body: Body) -> str:
    return next(
        path
        for path, value in attributes_of(module.graph.nodes, module).items()
        if value is body.module
    )


def _writes_or_returns_input(graph: Graph) -> bool:
    """Most control-flow ops do not let a body write to an input or return one."""
    memory = Memory(graph)
    return any(memory.is_written(node) or memory.is_returned(node) for node in placeholders(graph))


def _editable_operands(call: Node) -> list[Any] | None:
    """The extra operands of a call, or None if it has none or shares a body with any call."""
    own = [body.module for body in bodies_of(call)]
    others = [body for node in call.graph.nodes if node is not call for body in bodies_of(node)]
    if len(set(own)) < len(own) or any(body.module in own for body in others):
        return None
    return extra_operands(call)


def _append_inputs_(module: GraphModule, like: list[Node]) -> list[Node]:
    graph = module.graph
    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        added = [add_input(graph, node.name, symbols.input_meta(node)) for node in like]
    module.recompile()
    return added


def _drop_unread_results_(call: Node, bodies: tuple[Body, ...]) -> None:
    picks: dict[Node, Any] = {user: user.args[1] for user in call.users if user.users}
    read = sorted(set(picks.values()))
    if not read or any(map(sizes_from_data, (call, *call.users))):
        return
    for user in list(call.users):
        if user in picks:
            user.update_arg(1, read.index(picks[user]))
        else:
            call.graph.erase_node(user)
    for body in bodies:
        results = outputs(body.module.graph)
        body.module.graph.output_node().args = (tuple(results[index] for index in read),)
    if key := symbols.fake_key(call):
        call.meta[key] = tuple(call.meta[key][index] for index in read)
