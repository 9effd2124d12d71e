"""Inlining calls of graph modules: choosing and checking the calls, and binding their arguments."""

from __future__ import annotations

from collections.abc import Callable
from inspect import Parameter, Signature
from types import NoneType
from typing import Any

from torch.fx import GraphModule, Node

from exportkit._errors import GraphError, require_type
from exportkit._graph.edit.replace import require_live
from exportkit._graph.edit.splice import Splicer
from exportkit._graph.walk import attribute_of, names_attribute, placeholders
from exportkit._torch.fx.codegen import has_custom_code, has_hooks, nested_call_of

_KIND_BY_STARS = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def inline_node_(node: Node) -> None:
    """Replace a call of a graph module with a copy of that module's graph.

    The callee is not changed, and its weights stay where they are, so `state_dict` keeps its keys.
    It is removed from the parent if it holds no state and no node refers to it any more.

    Examples:
        >>> graph = torch.fx.Graph()
        >>> call = graph.call_module("layer", (graph.placeholder("x"),))
        >>> _ = graph.output(call)
        >>> layer = torch.fx.symbolic_trace(torch.nn.Linear(2, 2, bias=False))
        >>> module = torch.fx.GraphModule({"layer": layer}, graph)
        >>> ek.inline_node_(call)
        >>> [node.name for node in graph.nodes], list(module.state_dict())
        (['x', 'weight', 'linear', 'output'], ['layer.weight'])

    Args:
        node: A `call_module` node. The parent's code is generated again each time, so use
            `inline_all_` to inline many nodes.

    Raises:
        GraphError: The node does not call a graph module, its arguments do not fit, or the callee
            has hooks or code that its graph does not show. Nothing was changed.
        TypeError: `node` is not a node.
    """
    require_live("node", node)
    owner = node.graph.owning_module
    if node.op != "call_module":
        raise GraphError(
            f"'{node.name}' is a {node.op} node, and only a call_module node can be inlined. For "
            "the invoke_subgraph calls of a program, use inline_subgraphs."
        )
    if owner is None:
        raise GraphError(f"the graph of '{node.name}' has no module. Put it in a GraphModule.")
    callee = _callee(node, owner)
    if not isinstance(callee, GraphModule):
        raise GraphError(
            f"'{node.name}' calls a {type(callee).__name__}, which has no graph. Replace that "
            "module with its torch.fx.symbolic_trace first."
        )
    _require_inlinable(node, callee)
    splicer = Splicer(owner)
    splicer.splice(node, str(node.target), _operands(node, callee))
    splicer.finish()


def inline_all_(graph_module: GraphModule, where: Callable[[Node], object] | None = None) -> None:
    """Inline every call of a graph module, and the calls inside those, as `inline_node_` does.

    Calls of other modules, such as `nn.Linear`, and the bodies of higher-order ops stay.

    Examples:
        >>> module = torch.fx.symbolic_trace(lambda x: x.sin().cos().tan())
        >>> split = ek.split_sequential(module, lambda node: node.name == "tan")
        >>> ek.inline_all_(split, where=lambda node: node.target == "submod_0")
        >>> [node.name for node in split.graph.nodes]
        ['x', 'sin', 'cos', 'submod_1', 'output']

    Args:
        graph_module: The module whose graph is edited.
        where: Whether to inline a call. It is called once for each call node, before anything is
            changed. For a nested call it therefore gets the node in the callee's own graph.

    Raises:
        GraphError: One of the calls cannot be inlined. Nothing was changed.
        TypeError: `graph_module` is not a graph module, or `where` is not callable.
    """
    require_type(
        "graph_module", graph_module, GraphModule, advice="inline_subgraphs takes a program"
    )
    require_type("where", where, Callable, NoneType)
    chosen: dict[GraphModule, dict[Node, GraphModule]] = {}
    _choose_calls(graph_module, where, chosen, callers=())
    splicer = Splicer(graph_module)
    pending = list(reversed(chosen[graph_module].items()))
    while pending:
        node, callee = pending.pop()
        copies = splicer.splice(node, str(node.target), _operands(node, callee))
        pending += [(copies[call], inner) for call, inner in reversed(chosen[callee].items())]
    splicer.restore_freed_names()
    splicer.finish()


def _choose_calls(
    module: GraphModule,
    where: Callable[[Node], object] | None,
    chosen: dict[GraphModule, dict[Node, GraphModule]],
    callers: tuple[GraphModule, ...],
) -> None:
    """Check the calls to inline at and under `module`, and record the callee of each."""
    calls = chosen[module] = {}
    for node in module.graph.find_nodes(op="call_module"):
        callee = _callee(node, module)
        if isinstance(callee, GraphModule) and (where is None or where(node)):
            if callee in (*callers, module):
                raise GraphError(f"'{node.name}' is a recursive call. Leave it out with `where`.")
            _require_inlinable(node, callee)
            calls[node] = callee
            if callee not in chosen:
                _choose_calls(callee, where, chosen, (*callers, module))


def _callee(node: Node, owner: GraphModule) -> object:
    try:
        return attribute_of(node, owner)
    except AttributeError:
        raise GraphError(f"'{node.name}' names '{node.target}', which its module lacks") from None


def _require_inlinable(node: Node, callee: GraphModule) -> None:
    if callee.graph is node.graph:
        raise GraphError(f"'{node.name}' is a recursive call, so it cannot be inlined")
    if has_hooks(callee):
        raise GraphError(
            f"'{node.name}' cannot be inlined, because the hooks of '{node.target}' would no "
            "longer run. Remove them first."
        )
    if has_custom_code(callee):
        raise GraphError(
            f"'{node.name}' cannot be inlined, because '{node.target}' runs code that is not in "
            "its graph: it has a code generator or a forward of its own."
        )
    seen: set[Node] = set()
    for inner in callee.graph.nodes:
        if not seen.issuperset(inner.all_input_nodes):
            raise GraphError(f"in '{node.target}', '{inner.name}' uses a value before it is made")
        if names_attribute(inner):
            _callee(inner, callee)
        seen.add(inner)
    _operands(node, callee)


def _operands(node: Node, callee: GraphModule) -> list[Any]:
    """The value of each of the callee's parameters in this call."""
    if (call := nested_call_of(callee.graph)) is not None:
        parameters = [_parameter(name) for name in call.parameters]
    else:
        parameters = [_parameter(str(p.target), *p.args) for p in placeholders(callee.graph)]
    try:
        bound = Signature(parameters).bind(*node.args, **node.kwargs)
    except (TypeError, ValueError) as error:
        raise GraphError(
            f"the arguments of '{node.name}' do not fit '{node.target}': {error}"
        ) from None
    bound.apply_defaults()
    return list(bound.arguments.values())


def _parameter(spelling: str, default: Any = Parameter.empty) -> Parameter:
    return Parameter(spelling.lstrip("*"), _KIND_BY_STARS[spelling.count("*")], default=default)
