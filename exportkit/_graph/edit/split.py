"""Splitting a graph module into parts that run one after another."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from typing import Any

from torch.fx import Graph, GraphModule, Node, map_arg

from exportkit import _stored
from exportkit._errors import require_type
from exportkit._graph.copy import copy_graph, copy_meta
from exportkit._graph.edit.splice import holds_state
from exportkit._graph.names import Namespace
from exportkit._graph.types.fake import VALUE_KEYS
from exportkit._graph.walk import attribute_of, attributes_of
from exportkit._torch.fx.codegen import copy_convention_, keep_calls_, module_like, set_name_


def split_sequential(
    graph_module: GraphModule, is_boundary: Callable[[Node], object]
) -> GraphModule:
    """Return a module that computes the same by calling parts of the graph in order.

    The part `submod_k` starts at the `k`-th boundary, and `submod_0` holds what comes before the
    first. A part with nothing to compute is left out. Nodes keep their order, names and metadata.
    The result is called like the argument, shares its weights and submodules, and has the same
    `state_dict` keys. `inline_all_` undoes the split.

    Examples:
        >>> module = torch.fx.symbolic_trace(lambda x: x.sin().cos() + x)
        >>> split = ek.split_sequential(module, lambda node: node.name == "cos")
        >>> [node.name for node in split.graph.nodes]
        ['x', 'submod_0', 'submod_1', 'output']
        >>> [node.name for node in split.submod_1.graph.nodes]
        ['sin', 'x', 'cos', 'add', 'output']

    Args:
        graph_module: The module to split. It is not changed.
        is_boundary: Whether a node starts a new part. It is called once for each node, in order.

    Returns:
        The new module. It reads the inputs and weights itself, and hands them to the parts.

    Raises:
        TypeError: `graph_module` is not a graph module, or `is_boundary` is not callable.
    """
    advice = "for a program, pass its module() or use split_program"
    require_type("graph_module", graph_module, GraphModule, advice=advice)
    require_type("is_boundary", is_boundary, Callable)
    runs: list[list[Node]] = [[]]
    for node in graph_module.graph.nodes:
        if is_boundary(node):
            runs.append([])
        runs[-1].append(node)

    names = Namespace([*dir(graph_module), *(node.name for run in runs for node in run)])
    graph = Graph()
    copy_convention_(graph, graph_module.graph)
    values: dict[Node, Node] = {}
    parts: dict[str, GraphModule] = {}
    for index, run in enumerate(runs):
        body = []
        for node in run:
            if _belongs_in_part(node, graph_module):
                body.append(node)
            elif node.op != "output":
                values[node] = copy_node(graph, node, values)
        if body:
            name = names.claim(f"submod_{index}")
            parts[name], inputs, results = _make_part(body, graph_module)
            values |= _call_part(graph, name, [values[node] for node in inputs], results)
    for output in graph_module.graph.find_nodes(op="output"):
        copy_node(graph, output, values)

    result = module_like(graph_module, graph)
    result.meta = copy_meta(graph_module.meta)
    for name, part in parts.items():  # Added last, or their code would be generated again.
        result.add_module(name, part)
    return result


def copy_node(graph: Graph, node: Node, values: Mapping[Node, Any]) -> Node:
    """Add a copy of `node` to `graph`, under the same name, with `values` for its inputs."""
    args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
    copy = graph.create_node(node.op, node.target, args, kwargs, node.name, node.type)
    set_name_(copy, node.name)
    copy.meta = copy_meta(node.meta)
    return copy


def _belongs_in_part(node: Node, root: GraphModule) -> bool:
    if node.op == "get_attr":  # A higher-order op must find its body in its own graph.
        return isinstance(attribute_of(node, root), GraphModule)
    return node.op not in ("placeholder", "output")


def _make_part(body: list[Node], root: GraphModule) -> tuple[GraphModule, list[Node], list[Node]]:
    """A module for these nodes, with the nodes whose values it takes and returns."""
    inside = set(body)
    used = dict.fromkeys(parent for node in body for parent in node.all_input_nodes)
    inputs = [node for node in used if node not in inside]
    results = [node for node in body if not inside.issuperset(node.users)]

    graph = Graph()
    parameters = Namespace(node.name for node in body).claim_all({n: n.name for n in inputs})
    values = {node: _typed_like(node, graph.placeholder(parameters[node])) for node in inputs}
    for node in body:
        values[node] = copy_node(graph, node, values)
    graph.output(values[results[0]] if len(results) == 1 else tuple(values[n] for n in results))

    part = _hide_state(_Part(attributes_of(body, root), graph))
    part.training = root.training
    if any(node.is_impure() for node in graph.nodes if node.op.startswith("call_")):
        keep_calls_(part)
    return part, inputs, results


class _Part(GraphModule):
    """A part that stays out of the `state_dict` when copied or pickled. See `_hide_state`."""

    def __deepcopy__(self, memo: dict[int, Any]) -> GraphModule:
        return _hide_state(super().__deepcopy__(memo))

    def __reduce__(self) -> tuple[Any, ...]:
        return _stored.call, ("_unpickle_part", GraphModule(self, copy_graph(self.graph)))


def unpickle_part(module: GraphModule) -> GraphModule:
    """Rebuild a pickled part. Pickles refer to this function through `_stored`."""
    return _hide_state(_Part(module, module.graph))


def _hide_state(part: GraphModule) -> GraphModule:
    """Turn the part's submodules that hold state into plain attributes.

    The part can still call them, but their weights are listed only once, under the root's keys.
    """
    for name, child in list(part.named_modules(remove_duplicate=False)):
        if name and "." not in name and holds_state(child):
            delattr(part, name)
            vars(part)[name] = child
    return part


def _call_part(
    graph: Graph, name: str, operands: list[Node], results: list[Node]
) -> dict[Node, Node]:
    """Add a call of a part, and return the node that holds each of its results."""
    call = graph.create_node("call_module", name, tuple(operands), name=name)
    if len(results) == 1:
        return {results[0]: _typed_like(results[0], call)}
    for key in VALUE_KEYS:
        if all(key in node.meta for node in results) and (results or key == "val"):
            call.meta[key] = tuple(node.meta[key] for node in results)
    return {
        node: _typed_like(
            node, graph.create_node("call_function", operator.getitem, (call, i), name=node.name)
        )
        for i, node in enumerate(results)
    }


def _typed_like(original: Node, node: Node) -> Node:
    """Give `node` the recorded type of `original`, and return it."""
    keys = (*VALUE_KEYS, "tensor_meta")
    node.meta = {key: original.meta[key] for key in keys if key in original.meta}
    return node
