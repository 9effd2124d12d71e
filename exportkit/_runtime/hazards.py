"""Telling whether a copy of an input, made for its strides, would change what a call does.

Most ops do not care about strides. A *hazard* is a node that does. It is one of three kinds:

- `SHARES`: a `reshape` or the like, which gives a view for some strides and a copy for others,
  with a later write that is seen through it only if it is a view.
- `COPIED`: the same, where it copied the example and was then decomposed into a clone and a view.
- `READS`: an op whose result depends on the strides themselves, such as `as_strided`.

Hazards are found once. If a call needs a copy, the ops that lead to them are run on fake tensors,
with the caller's strides and with the copy's, and each hazard must then do the same.
"""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from exportkit._graph.bodies import Body, bodies_of
from exportkit._graph.calls import aten_name, reads_data
from exportkit._graph.effects.memory import Memory
from exportkit._graph.run import call_node, run_nodes
from exportkit._graph.walk import (
    ancestors,
    arguments_of,
    flatten,
    placeholders,
)
from exportkit._torch.operators import higher_order_name
from exportkit._torch.origins import (
    called_function,
    comes_from_a_write,
    from_one_call,
    is_from_a_block,
)
from exportkit._torch.shapes.fake import fake_like, mode_for
from exportkit._torch.storage import storage_key

HAZARD = "hazard"
"""The key under which a node of a direct module has its kind of hazard, in `meta`."""

SHARES, COPIED, READS = "shares", "copied", "reads"

_VIEWS = {"view", "_unsafe_view"}
_VIEW_OR_COPY = {*_VIEWS, "view_as", "reshape", "reshape_as", "flatten", "ravel", "contiguous"}
_BY_ADDRESS = {"as_strided", "as_strided_", "as_strided_copy", "as_strided_scatter"}
_ALWAYS_CONTIGUOUS = {torch.ops.aten.mm.default, torch.ops.aten.addmm.default}
_RESHAPES_IN_PLACE = {
    *("t_", "transpose_", "swapaxes_", "swapdims_", "squeeze_", "unsqueeze_"),
    *("resize_", "resize_as_", "set_"),
}


def find_hazards(
    graph: Graph, memory: Memory, inputs: Iterable[Node], updates: Iterable[Node]
) -> dict[Node, str]:
    """The kind of each hazard that the strides of `inputs` may reach, in bodies too.

    `updates` are the new values that a functionalized graph returns for the inputs that it writes.
    """
    found = dict(_hazards(graph, memory, set(inputs), written_later=False))
    # A new value that has to be viewed back to its input's shape was written through a view.
    shapes = {_shape(new) for new in updates if aten_name(new) in _VIEWS}
    for node in graph.nodes if shapes else ():
        if aten_name(node) in _VIEWS and memory.is_written(node) and _shape(node.args[0]) in shapes:
            found[node] = SHARES
    return found


def addressed_memory(graph: Graph, memory: Memory) -> set[Hashable]:
    """The blocks of memory to which the graph or one of its bodies applies `as_strided`."""
    operands = []
    for node in graph.nodes:
        if aten_name(node) in _BY_ADDRESS:
            operands.append(node.all_input_nodes[0])
        for body in bodies_of(node):
            inner = Memory(body.module.graph)
            blocks = addressed_memory(body.module.graph, inner)
            operands += [value for key, value in body.feeds.items() if blocks & inner.blocks(key)]
    return {block for node in operands if isinstance(node, Node) for block in memory.blocks(node)}


def _hazards(
    graph: Graph, memory: Memory, inputs: set[Node], written_later: bool
) -> Iterator[tuple[Node, str]]:
    """`written_later` says that the graph's caller may write what it returns."""
    reached, callers = set(inputs), set(inputs)
    for node in graph.nodes:
        if reached.isdisjoint(node.all_input_nodes) or node.target in _ALWAYS_CONTIGUOUS:
            continue
        reached.add(node)
        name = aten_name(node)
        if name.endswith("_") and node.all_input_nodes[0] in callers:
            callers.add(node)  # An in-place op returns the caller's own tensor.
        if _reads_strides(node) or (name in _RESHAPES_IN_PLACE and node in callers):
            yield node, READS
        elif _may_copy(node) and _carries_a_write(node, memory, written_later):
            yield node, SHARES
        elif name in _VIEWS and _is_a_written_copy(node, memory):
            yield node, COPIED
        elif name in _VIEWS and comes_from_a_write(node):
            yield from ((view, SHARES) for view in _undone_by(node, memory))
        for body in bodies_of(node):
            later = written_later or any(writer > node for writer in memory.writers(node))
            inner = body.module.graph
            yield from _hazards(inner, Memory(inner), set(placeholders(inner)), later)


def _may_copy(node: Node) -> bool:
    if aten_name(node) == "to":
        return any(isinstance(a, torch.memory_format) for a in flatten((node.args, node.kwargs)))
    return aten_name(node) in _VIEW_OR_COPY


def _reads_strides(node: Node) -> bool:
    """The `as_strided` that a decomposition makes is right for the copy, and so is no hazard."""
    if aten_name(node) not in {*_BY_ADDRESS, "sym_stride", "sym_storage_offset"}:
        return False
    function = called_function(node)
    asked_for = not function or "stride" in function or function == "storage_offset"
    asked_for = asked_for or is_from_a_block(node)
    remade = _is_remade(node) and any(map(comes_from_a_write, node.all_input_nodes))
    return asked_for or comes_from_a_write(node) or remade


def _carries_a_write(view: Node, memory: Memory, written_later: bool) -> bool:
    """Whether a later write to the view or to its source is seen through the other."""
    writers = [writer for writer in memory.writers(view) if writer > view]
    if not writers and not written_later:
        return False
    sharing = [node for node in view.graph.nodes if memory.may_share(node, view)]
    results = {view}
    for node in sharing:
        if node > view and not results.isdisjoint(memory.effects[node].aliases):
            results.add(node)
    sources = set(sharing) - results
    outside = any(node.op in ("placeholder", "get_attr") for node in sources)
    if written_later and memory.is_returned(view):
        return True

    def is_read(nodes: set[Node], start: Node) -> bool:
        return any(user >= start and reads_data(user) for node in nodes for user in node.users)

    return any(
        outside or is_read(sources, writer)
        if memory.effects[writer].mutates & results
        else is_read(results, writer)
        for writer in writers
    )


def _undone_by(view: Node, memory: Memory) -> Iterator[Node]:
    """The views that were written through, if `view` shapes the new value as their source was.

    That is how functionalizing spells such a write: view, compute, and view back.
    """
    # The source was a temporary if it is only viewed again as it was before.
    again = (u for u in view.users if aten_name(u) in _VIEWS and from_one_call(u, view))
    if sum(_shape(user) == _shape(view.args[0]) for user in again) == len(view.users):
        return
    pending, seen = [view], {view}
    while pending:
        node = pending.pop()
        aliases = memory.effects[node].aliases
        is_undone = aten_name(node) in _VIEWS and _shape(node.args[0]) == _shape(view)
        if is_undone and node is not view:
            yield node
        operands = node.all_input_nodes if from_one_call(node, view) else aliases
        pending += [operand for operand in operands if operand not in seen]
        seen.update(operands)


def _is_a_written_copy(view: Node, memory: Memory) -> bool:
    """Whether this ends a decomposed `reshape` that copied a live tensor and is written."""
    copy = view.all_input_nodes[0]
    if aten_name(copy) != "clone" or called_function(copy) not in _VIEW_OR_COPY - {"contiguous"}:
        return False
    views = [view]
    for node in views:
        views += [user for user in node.users if node in memory.effects[user].aliases]
    if not any(comes_from_a_write(user) for node in views for user in node.users):
        return False
    sources = [node for node in view.graph.nodes if memory.may_share(node, copy.all_input_nodes[0])]
    readers = {user for node in sources for user in node.users if user > copy and reads_data(user)}
    return bool(readers) or any(node.op == "placeholder" for node in sources)


def _shape(node: Any) -> str:
    """As text, because comparing symbolic sizes would add guards."""
    return str(getattr(node.meta.get("val"), "shape", None))


def _is_remade(view: Node) -> bool:
    """After a write, functionalizing makes a view again and puts it down to the op that uses it."""
    function = called_function(view).strip("_")
    return any(aten_name(user) == function or user.op == "output" for user in view.users)


def behaviour(graph: Graph, operands: Sequence[Any]) -> list[Any] | None:
    """What each hazard of a direct module's graph does, or None if that cannot be found."""
    mode = mode_for(ShapeEnv())
    seen: list[Any] = []
    sources: dict[Node, Any] = {}

    def fake(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return fake_like(value, mode)
        return value if isinstance(value, int | float | str) else None  # An object could change.

    def run(graph: Graph, operands: Sequence[Any], whole: bool) -> Any:
        given = dict(zip(placeholders(graph), operands, strict=True))
        ends = [n for n in graph.nodes if _has_hazard(n) or (whole and n.op == "output")]
        needed = sorted(ancestors(ends))
        values = dict(run_nodes(needed, lambda n, live: given[n] if n in given else step(n, live)))
        return values.get(graph.output_node())

    def step(node: Node, values: Mapping[Node, Any]) -> Any:
        if bodies := _followed_bodies(node):
            with _autocast_of(node):
                for body in bodies:
                    feeds = map_arg(body.operands or (), values.__getitem__)
                    result = run(body.module.graph, feeds, True)
            return result
        if node.op == "call_function":
            return _call(node, values, sources, seen)
        value = call_node(node, values.__getitem__)
        return fake(value) if isinstance(value, torch.Tensor) and node.op == "get_attr" else value

    try:
        fakes = [*map(fake, operands)]
        with mode, torch.no_grad():
            run(graph, fakes, False)
    except Exception:  # An op may lack a fake kernel, and raise anything.
        return None
    return seen


def _has_hazard(node: Node) -> bool:
    inner = (each for body in bodies_of(node) for each in body.module.graph.nodes)
    return HAZARD in node.meta or any(map(_has_hazard, inner))


def _followed_bodies(node: Node) -> tuple[Body, ...]:
    """The bodies to run in place of the node. The last one gives results like the node's own."""
    bodies = bodies_of(node)
    if higher_order_name(node.target) == "while_loop" or not any(body.loop for body in bodies):
        return bodies
    if _has_hazard(node):
        raise NotImplementedError("a hazard inside a map or a scan")
    return ()


def _autocast_of(node: Node) -> contextlib.AbstractContextManager[Any]:
    settings: Any = node.args[:4]
    is_block = higher_order_name(node.target) == "wrap_with_autocast"
    return torch.autocast(*settings) if is_block else contextlib.nullcontext()


def _call(node: Node, values: Mapping[Node, Any], sources: dict[Node, Any], seen: list[Any]) -> Any:
    """Run an op, and add to `seen` what it does if it is a hazard.

    Args:
        sources: What each `clone` has copied. A `COPIED` hazard is run on that instead.
    """
    args: Any
    args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
    if aten_name(node) == "clone":
        sources[node] = args[0]
    if node.meta.get(HAZARD) == COPIED:
        args = sources[node.all_input_nodes[0]], *args[1:]
    if node.meta.get(HAZARD) == READS:
        strides = [
            int(n) for n, size in zip(args[0].stride(), args[0].shape, strict=True) if size != 1
        ]
        offset_matters = aten_name(node) == "sym_storage_offset" or _names_an_offset(node)
        seen.append((strides, args[0].storage_offset() if offset_matters else None))
    # Where a view fails, the model either called `reshape`, or `contiguous`, which is not recorded.
    function: Any = node.target
    if aten_name(node) in _VIEWS and isinstance(args[1], list | tuple):
        function = torch.reshape
    result = function(*args, **kwargs)
    if node.meta.get(HAZARD) in (SHARES, COPIED):
        seen.append(storage_key(result) == storage_key(args[0]))
    return result


def _names_an_offset(node: Node) -> bool:
    return arguments_of(node).get("storage_offset") is not None
