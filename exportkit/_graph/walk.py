"""Walking subgraphs: the graphs nested under a module, and the bodies that a node calls."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

from torch import nn
from torch.fx import Graph, GraphModule, Node

from exportkit._torch.operators import higher_order_name, schema_of

# For each higher-order op, the positions of the arguments that make up its bodies' operands.
_OPERANDS = {
    "associative_scan": slice(1, 3),
    "cond": slice(3, 4),
    "hints_wrapper": slice(1, 2),
    "invoke_quant": slice(1, None),
    "invoke_quant_packed": slice(1, None),
    "invoke_subgraph": slice(2, None),
    "map_impl": slice(1, 3),
    "run_const_graph": slice(1, 2),
    "scan": slice(1, 4),
    "strict_mode": slice(1, 2),
    "switch": slice(2, 3),
    "tag_activation_checkpoint": slice(1, None),
    "while_loop": slice(2, 4),
    "while_loop_stack_output": slice(2, 4),
    "wrap": slice(1, None),
    "wrap_with_autocast": slice(5, None),
    "wrap_with_set_grad_enabled": slice(2, None),
}
_CARRYING_LOOPS = {"associative_scan", "scan", "while_loop", "while_loop_stack_output"}
_LOOPS = {"map_impl", *_CARRYING_LOOPS}


@dataclass(frozen=True)
class Body:
    """A graph that a node calls.

    Attributes:
        module: The graph's module. Several nodes may call the same one.
        operands: The caller's node or literal that feeds each placeholder, in the placeholders'
            order, or None when the op's convention is unknown.
        loop: Whether it runs many times. A placeholder then holds a slice of its operand or a
            value carried from the last round, and the node's results are not the body's own.
            Otherwise each placeholder is its operand, and the node returns what the body does.
        carried: How many leading operands a loop carries. It may return them untouched.
        sliced: The positions of the operands of which a loop passes one slice in each round.
    """

    module: GraphModule
    operands: tuple[Any, ...] | None
    loop: bool = False
    carried: int = 0
    sliced: range = range(0)

    @property
    def feeds(self) -> dict[Node, Any]:
        """Each placeholder's operand. Empty when the operands are unknown."""
        return dict(zip(placeholders(self.module.graph), self.operands or (), strict=False))


def graph_modules(root: nn.Module) -> list[GraphModule]:
    """Every graph module at or under `root`, once each, starting with the outermost."""
    return [module for module in root.modules() if isinstance(module, GraphModule)]


def all_nodes(root: nn.Module) -> Iterator[Node]:
    """The nodes of every graph at or under `root`."""
    for module in graph_modules(root):
        yield from module.graph.nodes


def placeholders(graph: Graph) -> list[Node]:
    """The graph's placeholders, in order."""
    return list(graph.find_nodes(op="placeholder"))


def outputs(graph: Graph) -> list[Any]:
    """The nodes and literals that the graph returns, as a flat list."""
    return flatten(graph.output_node().args)


def is_erased(node: Node) -> bool:
    """Whether the node has been taken out of its graph."""
    return node.prev.next is not node


def flatten(arguments: Any) -> list[Any]:
    """The nodes and literals in a nest of tuples, lists and dicts."""
    if isinstance(arguments, dict):
        arguments = list(arguments.values())
    if isinstance(arguments, tuple | list):
        return [leaf for item in arguments for leaf in flatten(item)]
    return [arguments]


def attribute_of(node: Node, root: nn.Module | None = None) -> Any:
    """What a `get_attr` or `call_module` node names in `root`, by default its graph's module."""
    owner = node.graph.owning_module if root is None else root
    return reduce(getattr, str(node.target).split("."), owner)


def unwrap_call(node: Node) -> tuple[Any, Sequence[Any]]:
    """The function that a node calls and its positional arguments, seen through `with_effects`."""
    if higher_order_name(node.target) == "with_effects":
        return node.args[1], node.args[2:]
    return node.target, node.args


def arguments_of(node: Node) -> dict[str, Any]:
    """Every argument of an op by name, in the order of its schema, with defaults filled in.

    A node that calls no op has none.
    """
    if (schema := schema_of(node.target)) is None:
        return {}
    return {**schema.defaults, **dict(zip(schema.defaults, node.args, strict=False)), **node.kwargs}


def bodies_of(node: Node) -> tuple[Body, ...]:
    """The graphs that a higher-order or `call_module` node calls, in argument order."""
    if node.op == "call_module":
        module = _graph_module_at(node)
        return () if module is None else (_body(module, None if node.kwargs else node.args),)
    if higher_order_name(node.target) is None:
        return ()
    function, args = unwrap_call(node)
    name = higher_order_name(function) or ""
    operands = _operands(name, args)
    carried = len(flatten(args[_OPERANDS[name].start])) if name in _CARRYING_LOOPS else 0
    attributes = [
        argument
        for argument in flatten((args, node.kwargs))
        if isinstance(argument, Node) and argument.op == "get_attr"
    ]
    return tuple(
        _body(module, operands, name in _LOOPS, carried, _sliced(name, args))
        for module in map(_graph_module_at, attributes)
        if module is not None
    )


def _operands(name: str, args: Sequence[Any]) -> list[Any] | None:
    if name not in _OPERANDS:
        return None
    if name == "associative_scan":  # Its body combines two slices of the same operands.
        return flatten((args[1], args[_OPERANDS[name]]))
    return flatten(args[_OPERANDS[name]])


def _sliced(name: str, args: Sequence[Any]) -> range:
    match name:
        case "map_impl":
            return range(len(args[1]))
        case "associative_scan":
            return range(2 * len(args[1]))
        case "scan":
            return range(len(args[1]), len(args[1]) + len(args[2]))
    return range(0)


def _body(
    module: GraphModule,
    operands: Sequence[Any] | None,
    loop: bool = False,
    carried: int = 0,
    sliced: range = range(0),
) -> Body:
    if operands is None or len(operands) != len(placeholders(module.graph)):
        return Body(module, None, loop)
    return Body(module, tuple(operands), loop, carried, sliced)


def _graph_module_at(node: Node) -> GraphModule | None:
    value = attribute_of(node) if node.graph.owning_module is not None else None
    return value if isinstance(value, GraphModule) else None
