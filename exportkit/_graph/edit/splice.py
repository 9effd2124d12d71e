"""Splicing: putting a copy of a callee's graph in the place of the node that calls it.

The callee is the graph module that is called, and the owner is the module that has the call.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from itertools import chain
from typing import Any

from torch import nn
from torch.fx import GraphModule, Node, map_arg

from exportkit._graph.copy import copy_meta
from exportkit._graph.edit.substitute import as_argument, has_item, substitute_
from exportkit._graph.names import identifier, numbered_names
from exportkit._graph.walk import (
    attribute_of,
    find_attribute,
    is_erased,
    names_attribute,
    placeholders,
    used_children,
)
from exportkit._torch.fx.codegen import nested_call_of, set_name_, tree_flatten_spec
from exportkit._torch.spellings import IN_SPEC, OUT_SPEC
from exportkit._torch.trees.pytree import pytree

# The metadata that says where a node came from. A copy that lacks a key takes it from the call.
_ORIGIN_KEYS = ("nn_module_stack", "stack_trace", "source_fn_stack", "custom")
_BUILTIN_CONTAINERS = (tuple, list, dict)


class Splicer:
    """Splices calls in one module's graph, each in time that depends on the callee alone.

    Call `finish` after the last `splice`. Neither checks anything, and neither changes a callee.
    """

    def __init__(self, owner: GraphModule) -> None:
        self._owner = owner
        self._graph = owner.graph
        # fx never reuses the name of an erased node, so we keep track of the names in use. That
        # lets a copy take its name back from the `getitem` that stood for it in the owner.
        self._names = {node.name for node in self._graph.nodes}
        self._callees: set[str] = set()
        self._waiting: dict[str, Node] = {}  # Renamed copies, by the name of their original.

    def splice(self, node: Node, target: str, operands: Sequence[Any]) -> dict[Node, Any]:
        """Replace `node` with the graph of the module at `target`.

        The callee's results take the place of `node` and of the `getitem`s that index it. A
        `get_attr` of the callee that only `node` used is erased too.

        Args:
            node: A call that returns what the callee does.
            target: The callee's qualified name in the owner.
            operands: A node, literal or container of them for each parameter of the callee.

        Returns:
            The node or literal in the owner for each node of the callee. For a call, it is a copy.
        """
        callee = self._owner.get_submodule(target)
        assert isinstance(callee, GraphModule)
        self._callees.add(target.partition(".")[0])
        attributes = [
            used for used in node.all_input_nodes if _reads_graph_module(used, self._owner)
        ]
        previous = node.prev
        with self._graph.inserting_before(node):
            values = self._bind_placeholders(callee, target, operands)
            result, copies = self._copy_body(callee, target, values)
            result = self._unflatten_result(result, callee, target)
        self._inherit_meta(node, result, copies)
        new = previous.next
        while new is not node:
            self._names.add(new.name)
            new = new.next
        erased = list(substitute_(node, result))
        for attribute in attributes:
            if not attribute.users:
                self._callees.add(str(attribute.target).partition(".")[0])
                self._graph.erase_node(attribute)
                erased.append(attribute)
        self._names.difference_update(gone.name for gone in erased)
        renamed = {old.name: copy for old, copy in copies.items() if copy.name != old.name}
        self._restore_names(renamed)
        self._waiting |= renamed
        return values

    def restore_freed_names(self) -> None:
        """Give each copy the name of its original, if a later splice has freed that name."""
        self._restore_names({n: copy for n, copy in self._waiting.items() if not is_erased(copy)})
        self._waiting.clear()

    def finish(self) -> None:
        """Drop the callees that no node names and that hold no state, and generate the code."""
        for name in self._callees - used_children(self._graph):
            if not holds_state(self._owner.get_submodule(name)):
                delattr(self._owner, name)
        self._callees.clear()
        self._owner.recompile()

    def _bind_placeholders(
        self, callee: GraphModule, target: str, operands: Sequence[Any]
    ) -> dict[Node, Any]:
        """The value for each of the callee's placeholders, flattened as its `forward` would."""
        inputs = placeholders(callee.graph)
        if (call := nested_call_of(callee.graph)) is not None:
            packed = call.pack(list(operands))
            leaves = _flatten_now(packed, call.in_spec)
            if leaves is None:
                spec = self._graph.create_node("get_attr", f"{target}.{IN_SPEC}")
                flat = self._graph.call_function(tree_flatten_spec, (packed, spec))
                indices = range(len(inputs))
                leaves = [self._graph.call_function(operator.getitem, (flat, i)) for i in indices]
            operands = leaves
        pairs = zip(inputs, operands, strict=True)
        return {node: as_argument(value, node, self._graph) for node, value in pairs}

    def _copy_body(
        self, callee: GraphModule, target: str, values: dict[Node, Any]
    ) -> tuple[Any, dict[Node, Node]]:
        """The callee's result and the copy of each node. It adds every node to `values`."""
        copies: dict[Node, Node] = {}
        for node in callee.graph.nodes:
            if node.op == "placeholder":
                continue
            args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
            if node.op == "output":
                return args[0], copies
            if node.target is operator.getitem and has_item(*args):
                values[node] = as_argument(args[0][args[1]], node, self._graph)
                continue
            named = names_attribute(node)
            function = self._path_to(node, callee, target) if named else node.target
            copy = self._graph.create_node(node.op, function, args, kwargs, node.name, node.type)
            copy.meta = copy_meta(node.meta)
            values[node] = copies[node] = copy
        return None, copies

    def _unflatten_result(self, result: Any, callee: GraphModule, target: str) -> Any:
        """The flat result in the structure in which the callee's `forward` returns it."""
        call = nested_call_of(callee.graph)
        if call is None or call.out_spec is None:
            return result
        if isinstance(result, tuple | list) and _has_builtin_containers(call.out_spec):
            return pytree.tree_unflatten(result, call.out_spec)
        spec = self._graph.create_node("get_attr", f"{target}.{OUT_SPEC}")
        return self._graph.call_function(pytree.tree_unflatten, (result, spec))

    def _path_to(self, node: Node, callee: GraphModule, target: str) -> str:
        """The qualified name in the owner of the attribute that a node of the callee names."""
        value, name = attribute_of(node, callee), str(node.target)
        if isinstance(value, nn.Module):
            steps = target.split(".")
            for depth in range(len(steps)):
                path = ".".join((*steps[:depth], name))
                if find_attribute(self._owner, path) is value:
                    return path
            if node.op == "get_attr" and not holds_state(value):
                return self._add_body(value, name, target)
        return f"{target}.{name}"

    def _add_body(self, body: nn.Module, name: str, target: str) -> str:
        """Make a higher-order op's body a child of the owner, which is where torch looks."""
        names = chain([identifier(name)], numbered_names(f"{target}_{name}"))
        free = next(name for name in names if getattr(self._owner, name, body) is body)
        self._owner.add_module(free, body)
        return free

    @staticmethod
    def _inherit_meta(call: Node, result: Any, copies: dict[Node, Node]) -> None:
        origin = {key: call.meta[key] for key in _ORIGIN_KEYS if key in call.meta}
        for copy in copies.values():
            if origin and copy.op != "get_attr":
                copy.meta = {**copy_meta(origin), **copy.meta}
            if copy is result and "val" in call.meta:
                copy.meta.setdefault("val", call.meta["val"])

    def _restore_names(self, renamed: dict[str, Node]) -> None:
        """Give each node its key as its name if that is free, and remove it from `renamed`."""
        for name in list(renamed):
            # Giving a node its name frees the one that it had, which another may be waiting for.
            while name in renamed and name not in self._names:
                copy = renamed.pop(name)
                freed = copy.name
                set_name_(copy, name)
                self._names.add(name)
                self._names.discard(freed)
                name = freed


def holds_state(module: nn.Module) -> bool:
    """Whether a module has a parameter, a buffer or anything else in its `state_dict`."""
    return next(module.buffers(), None) is not None or bool(module.state_dict(keep_vars=True))


def _reads_graph_module(node: Node, owner: GraphModule) -> bool:
    return node.op == "get_attr" and isinstance(attribute_of(node, owner), GraphModule)


def _has_builtin_containers(spec: pytree.TreeSpec) -> bool:
    return spec.is_leaf() or (
        spec.type in _BUILTIN_CONTAINERS and all(map(_has_builtin_containers, spec.children()))
    )


def _flatten_now(value: Any, spec: pytree.TreeSpec) -> list[Any] | None:
    """`value` flattened by `spec`, or None if that has to wait until the graph runs."""
    if spec.is_leaf():
        return [value]
    keys = spec.context if spec.type is dict else range(spec.num_children)
    if spec.type not in _BUILTIN_CONTAINERS or not all(has_item(value, key) for key in keys):
        return None
    leaves = []
    for key, child in zip(keys, spec.children(), strict=True):
        if (found := _flatten_now(value[key], child)) is None:
            return None
        leaves += found
    return leaves
