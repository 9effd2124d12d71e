"""Deciding whether it is safe to run a graph on a copy of an input that has other strides.

Most ops give the same result for any strides. A *hazard* is a node that does not. There are three
kinds:

- `SHARES`: a `reshape` or similar op, which returns a view for some strides and a copy for others,
  where a later write makes the difference visible.
- `COPIED`: such an op that copied the example input, and was then decomposed into `clone` and
  `view`. For the caller's strides, the model might not have copied.
- `READS`: an op whose result depends on the strides themselves, such as `as_strided`.

Hazards are found once for each program. When a call needs a copy, the ops that lead to them run
twice on fake tensors, with the caller's strides and with the copy's. The copy is safe if each
hazard behaves the same in both runs.

`run_decompositions` *functionalizes* a graph: it replaces each in-place op with one that returns a
new value. A write through a view then appears as three steps: view the tensor, compute the new
value, and view that back to the tensor's shape.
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
from exportkit._graph.walk import ancestors, arguments_of, flatten, placeholders
from exportkit._torch.operators import higher_order_name
from exportkit._torch.origins import (
    called_function,
    comes_from_a_write,
    from_one_call,
    is_from_a_block,
)
from exportkit._torch.shapes.fake import fake_like, mode_for
from exportkit._torch.spellings import BY_ADDRESS, VIEW_OR_COPY
from exportkit._torch.storage import storage_key

HAZARD = "hazard"
"""The key in `node.meta` under which the runner's graph stores the kind of a hazard."""

SHARES, COPIED, READS = "shares", "copied", "reads"

_VIEWS = {"view", "_unsafe_view"}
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
        if aten_name(node) in BY_ADDRESS:
            operands.append(node.all_input_nodes[0])
        for body in bodies_of(node):
            inner = Memory(body.module.graph)
            blocks = addressed_memory(body.module.graph, inner)
            operands += [value for key, value in body.feeds.items() if blocks & inner.blocks(key)]
    return {block for node in operands if isinstance(node, Node) for block in memory.blocks(node)}


def _hazards(
    graph: Graph, memory: Memory, inputs: set[Node], written_later: bool
) -> Iterator[tuple[Node, str]]:
    """Each hazard with its kind. `written_later` says that the graph's results may be written."""
    reached = set(inputs)  # The values whose strides may depend on those of the inputs.
    same_as_input = set(inputs)
    for node in graph.nodes:
        if reached.isdisjoint(node.all_input_nodes) or node.target in _ALWAYS_CONTIGUOUS:
            continue
        reached.add(node)
        name = aten_name(node)
        if name.endswith("_") and node.all_input_nodes[0] in same_as_input:
            same_as_input.add(node)  # An in-place op returns the tensor that it was given.
        if _reads_strides(node) or (name in _RESHAPES_IN_PLACE and node in same_as_input):
            yield node, READS
        elif _may_copy(node) and _carries_a_write(node, memory, written_later):
            yield node, SHARES
        elif name in _VIEWS and _is_a_written_copy(node, memory):
            yield node, COPIED
        elif name in _VIEWS and comes_from_a_write(node):
            yield from ((view, SHARES) for view in _written_views(node, memory))
        for body in bodies_of(node):
            later = written_later or any(writer > node for writer in memory.writers(node))
            inner = body.module.graph
            yield from _hazards(inner, Memory(inner), set(placeholders(inner)), later)


def _may_copy(node: Node) -> bool:
    """Whether the op returns a view for some strides and a copy for others."""
    if aten_name(node) == "to":
        return any(isinstance(a, torch.memory_format) for a in flatten((node.args, node.kwargs)))
    return aten_name(node) in VIEW_OR_COPY


def _reads_strides(node: Node) -> bool:
    """Whether this op depends on strides or addresses in a way that the model can see.

    Decomposing an op such as `diagonal` also gives an `as_strided`. That one is right for the copy,
    and is a hazard only if it takes part in a write.
    """
    if aten_name(node) not in {*BY_ADDRESS, "sym_stride", "sym_storage_offset"}:
        return False
    function = called_function(node)
    origin_is_unknown = not function or is_from_a_block(node)
    if origin_is_unknown or "stride" in function or function == "storage_offset":
        return True
    follows_a_write = _is_remade(node) and any(map(comes_from_a_write, node.all_input_nodes))
    return comes_from_a_write(node) or follows_a_write


def _carries_a_write(view: Node, memory: Memory, written_later: bool) -> bool:
    """Whether a later write to the view or to its source is seen through the other."""
    writers = [writer for writer in memory.writers(view) if writer > view]
    if not writers and not written_later:
        return False
    sharing = [node for node in view.graph.nodes if memory.may_share(node, view)]
    results = {view}  # The view and its own views. The rest of that memory is its source.
    for node in sharing:
        if node > view and not results.isdisjoint(memory.effects[node].aliases):
            results.add(node)
    sources = set(sharing) - results
    outlives_graph = any(node.op in ("placeholder", "get_attr") for node in sources)
    if written_later and memory.is_returned(view):
        return True

    def is_read(nodes: set[Node], start: Node) -> bool:
        return any(user >= start and reads_data(user) for node in nodes for user in node.users)

    return any(
        outlives_graph or is_read(sources, writer)
        if memory.effects[writer].mutates & results
        else is_read(results, writer)
        for writer in writers
    )


def _written_views(view: Node, memory: Memory) -> Iterator[Node]:
    """The views that the model wrote through, if `view` is the last step of a functionalized write.

    If the new value is only viewed again in the shape that was written, nothing reads the tensor
    behind it, so it does not matter whether the write reached that tensor.
    """
    again = (u for u in view.users if aten_name(u) in _VIEWS and from_one_call(u, view))
    if sum(_shape(user) == _shape(view.args[0]) for user in again) == len(view.users):
        return
    pending, seen = [view], {view}
    while pending:
        node = pending.pop()
        aliases = memory.effects[node].aliases
        is_first_step = aten_name(node) in _VIEWS and _shape(node.args[0]) == _shape(view)
        if is_first_step and node is not view:
            yield node
        operands = node.all_input_nodes if from_one_call(node, view) else aliases
        pending += [operand for operand in operands if operand not in seen]
        seen.update(operands)


def _is_a_written_copy(view: Node, memory: Memory) -> bool:
    """Whether this is a `COPIED` hazard.

    That is the `view` after the `clone` of a decomposed `reshape`, where the model wrote to the
    result, and the original is an input or is read afterwards.
    """
    copy = view.all_input_nodes[0]
    if aten_name(copy) != "clone" or called_function(copy) not in VIEW_OR_COPY - {"contiguous"}:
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
    """A node's shape as text, because comparing symbolic sizes would add guards."""
    return str(getattr(node.meta.get("val"), "shape", None))


def _is_remade(view: Node) -> bool:
    """Whether functionalizing added this view, to replace one whose source had been written.

    torch labels such a view with the function that uses it, not with the one that first made it.
    """
    function = called_function(view).strip("_")
    return any(aten_name(user) == function or user.op == "output" for user in view.users)


def hazard_outcomes(graph: Graph, operands: Sequence[Any]) -> list[Any] | None:
    """What each hazard of a runner's graph does on these operands, or None if that is not known.

    A `READS` hazard gives the strides and offset that it sees, and the others give whether their
    result is a view.
    """
    mode = mode_for(ShapeEnv())
    seen: list[Any] = []
    sources: dict[Node, Any] = {}

    def fake(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return fake_like(value, mode)
        # A custom object is left out, because an op could change its real state.
        return value if isinstance(value, int | float | str) else None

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
    """The bodies to run once each in place of the node. The last one supplies the results."""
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
        names_an_offset = arguments_of(node).get("storage_offset") is not None
        offset_matters = names_an_offset or aten_name(node) == "sym_storage_offset"
        seen.append((strides, args[0].storage_offset() if offset_matters else None))
    # `view` may fail for the caller's strides. The model did not, because it called `reshape`, or
    # a `contiguous` that did nothing to the example and so is not in the graph.
    function: Any = node.target
    if aten_name(node) in _VIEWS and isinstance(args[1], list | tuple):
        function = torch.reshape
    result = function(*args, **kwargs)
    if node.meta.get(HAZARD) in (SHARES, COPIED):
        seen.append(storage_key(result) == storage_key(args[0]))
    return result
