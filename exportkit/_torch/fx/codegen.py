"""The private parts of fx that turn a graph into a callable module: names and generated code."""

from __future__ import annotations

import copy
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.fx import Graph, GraphModule, Node
from torch.fx import graph as fx_graph

from exportkit._torch import private_names
from exportkit._torch.modules import hooks_of
from exportkit._torch.trees.pytree import pytree

with private_names():
    from torch.fx._pytree import tree_flatten_spec as tree_flatten_spec
    from torch.fx.graph import CodeGen, _PyTreeCodeGen


# The attributes of a graph module that belong to its graph, and must not be copied to another.
_GRAPH_ATTRIBUTES = {
    "_graph",
    "_compiled_call_impl",
    "_create_node_hooks",
    "_erase_node_hooks",
    "_replace_hooks",
}


@dataclass(frozen=True)
class NestedCall:
    """How generated code flattens nested arguments for a graph, and nests the graph's results.

    Attributes:
        parameters: The names of the parameters of `forward`, without `self`.
    """

    parameters: list[str]
    in_spec: pytree.TreeSpec
    out_spec: pytree.TreeSpec | None

    def pack(self, arguments: list[Any]) -> Any:
        """Arrange the parameters' values as `in_spec` expects: a list, or `(args, kwargs)`."""
        types = [self.in_spec.type, *(child.type for child in self.in_spec.children())]
        if types != [tuple, tuple, dict]:
            return arguments
        positional, keywords = self.in_spec.children()
        count = positional.num_children
        return arguments[:count], dict(zip(keywords.context, arguments[count:], strict=False))


def nested_call_of(graph: Graph) -> NestedCall | None:
    """How a graph like that of `program.module()` is called, or None if its inputs are flat."""
    if not isinstance(graph._codegen, _PyTreeCodeGen):
        return None
    names, in_spec, out_spec = graph._codegen.pytree_info
    return NestedCall([name for name in names if name != "self"], in_spec, out_spec)


def copy_convention_(graph: Graph, source: Graph) -> None:
    """Make `graph` take its arguments and return its results as `source` does."""
    graph.set_codegen(copy.copy(source._codegen))


def has_custom_code(module: GraphModule) -> bool:
    """Whether the module's `forward` may do something that its graph does not show."""
    codegen = module.graph._codegen
    return (
        type(codegen) not in (CodeGen, _PyTreeCodeGen)
        or codegen._body_transformer is not None
        or "forward" in vars(module)
    )


def has_hooks(module: nn.Module) -> bool:
    """Whether a call runs hooks, other than the input checks that `program.module()` adds."""
    modules = (getattr(hook, "__module__", None) for hook in hooks_of(module))
    return any(name != "torch.export._unlift" for name in modules)


def module_like(source: GraphModule, graph: Graph) -> GraphModule:
    """A module for `graph` with every attribute and hook of `source`.

    Adding or removing an attribute of the result does not affect `source`. This cannot be left to
    torch's constructor, which keeps only what the graph names and makes plain tensors buffers.
    """
    result = GraphModule({}, Graph(), type(source).__name__)
    for name, value in vars(source).items():
        if name not in _GRAPH_ATTRIBUTES:
            vars(result)[name] = copy.copy(value) if isinstance(value, dict | set) else value
    result.graph = graph
    return result


def keep_calls_(module: nn.Module) -> None:
    """Keep `eliminate_dead_code` from dropping a call of this module."""
    vars(module)["_is_impure"] = True


def set_name_(node: Node, name: str) -> None:
    """Give a node exactly this name, and keep later nodes from taking it."""
    if node.name != name:
        node.name = name
        node.graph._graph_namespace._rename_object(node, name)


def is_reserved(name: str) -> bool:
    """Whether this is a keyword, a builtin or a global of fx's generated code."""
    return name in fx_graph._illegal_names
