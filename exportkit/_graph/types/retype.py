"""Bringing the types that nodes record in `meta["val"]` up to date after an edit."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch.fx import GraphModule, Node

from exportkit._errors import GraphError
from exportkit._graph.bodies import Body, bodies_of
from exportkit._graph.effects.memory import effects_of
from exportkit._graph.types.data_sizes import with_known_sizes
from exportkit._graph.types.fake import detect_fake_mode
from exportkit._graph.types.fake_calls import LOW_PRECISION, FakeResult, autocast_to, fake_call
from exportkit._graph.types.holds import CallChecks
from exportkit._graph.types.recorded import exact_type, example_strides, rough_type
from exportkit._graph.walk import all_nodes, arguments_of, flatten, outputs
from exportkit._torch.operators import higher_order_name, schema_of, switches_mode
from exportkit._torch.shapes.assumptions import NEEDS_REAL_VALUES
from exportkit._torch.shapes.fake import FakeTensorMode, fake_like
from exportkit._torch.transforms import is_type_assertion, nodes_in_transforms, without_autocast


@contextmanager
def retyped(
    root: GraphModule, *, recheck: bool, inputs: Mapping[Node, torch.Tensor] | None = None
) -> Iterator[list[Node]]:
    """Give new calls their types and update the types after them. Undo that if the block fails.

    Args:
        root: The edited module. Its bodies are updated too.
        recheck: Whether to check the other calls as well, because their ops or arguments may have
            been edited.
        inputs: A real tensor of the new type, for each placeholder whose type is to change.

    Yields:
        The nodes whose type is new or has changed.

    Raises:
        GraphError: A call cannot be run on its inputs, or would make a dynamic size static.
    """
    with ExitStack() as undo:
        updated: list[Node] = []
        if recheck or inputs or any(map(_lacks_value, all_nodes(root))):
            mode = detect_fake_mode(root) or FakeTensorMode()
            retyper = _Retyper(mode, undo, recheck)
            with without_autocast(), autocast_of_trace(root, mode):
                retyper.change_inputs_(inputs or {})
                retyper.visit_(root)
            updated = list(retyper.updated)
        yield updated
        undo.pop_all()


class _Retyper:
    """Visits the nodes of a graph in order, and each body just before the node that calls it.

    Attributes:
        updated: The nodes that got a type, with True if it replaced an old type and False if the
            node is new. The users of a changed node must be run again. A new node often has the
            type of the node that it replaces, so a user that cannot be run on fakes keeps its type.
    """

    def __init__(self, mode: FakeTensorMode, undo: ExitStack, recheck: bool) -> None:
        self._mode = mode
        self._undo = undo
        self._recheck = recheck
        self._visited: set[GraphModule] = set()
        self._checks = CallChecks(mode, dtypes=False, shapes=False)
        self.updated: dict[Node, bool] = {}

    def change_inputs_(self, inputs: Mapping[Node, torch.Tensor]) -> None:
        pairs = [(node.meta["val"], tensor) for node, tensor in inputs.items()]
        self._checks = CallChecks(
            self._mode,
            dtypes=any(old.dtype != new.dtype for old, new in pairs),
            shapes=any(old.shape != new.shape for old, new in pairs),
        )
        for node, tensor in inputs.items():
            self._update_(node, FakeResult(fake_like(tensor, self._mode)))

    def visit_(self, module: GraphModule) -> None:
        self._visited.add(module)
        inside = nodes_in_transforms(module.graph)
        for node in module.graph.nodes:
            if is_type_assertion(node):
                self._update_assertion_(node)
            elif node.op == "call_function":
                self._visit_call_(node, transformed=node in inside or switches_mode(node.target))

    def _visit_call_(self, node: Node, *, transformed: bool) -> None:
        sources = node.all_input_nodes
        bodies = bodies_of(node)
        for body in bodies:
            self._visit_body_(node, body)
            sources += [result for result in outputs(body.module.graph) if isinstance(result, Node)]
        updates = [self.updated[source] for source in sources if source in self.updated]
        input_changed = any(updates)
        if updates and not transformed:
            self._checks.require_dtypes(node)
        if _lacks_value(node):
            self._update_(node, self._run(node))
        elif node.meta.get("val") is None:
            return
        elif transformed:
            if input_changed:
                raise GraphError(
                    f"the edit changes the inputs of '{node.name}', whose type cannot be worked "
                    "out inside vmap or jvp. Cast them back, or export the model again."
                )
        elif input_changed:
            self._update_(node, self._run(node))
        elif updates or (self._recheck and not bodies and not effects_of(node).effectful):
            self._recheck_(node, reads_new_node=bool(updates))

    def _recheck_(self, node: Node, *, reads_new_node: bool) -> None:
        """Update a call whose type may still be right. If a fake run cannot tell, keep the type.

        Args:
            node: A call that has a type.
            reads_new_node: Whether one of its inputs is new. If none is, a type that differs only
                in how a size is written is kept.
        """
        run = _general_fake_call if reads_new_node else fake_call
        try:
            result = run(node, self._mode)
        except Exception as error:
            if _is_real_failure(node, error):
                raise _cannot_run(node, error) from error
            return
        if result.required:
            self._update_(node, self._run(node))
        elif not result.read and (reads_new_node or _is_outdated(node, result.value)):
            self._update_(node, result if reads_new_node else self._run(node))

    def _run(self, node: Node) -> FakeResult:
        """Run a call on fake values. It is an error if that fails or makes a size static."""
        try:
            result = _general_fake_call(node, self._mode)
        except Exception as error:
            raise _cannot_run(node, error) from error
        if equations := (*result.required, *result.read):
            size, value = equations[0].args
            way_out = "If the op works for other sizes too, set the node's meta['val'] yourself."
            raise GraphError(
                f"node '{node.name}' would make a dynamic size static: it needs {size} == {value}. "
                + ("Read the size with aten.sym_size." if result.required else way_out)
            )
        self._checks.require_sizes(node, result)
        return result

    def _update_(self, node: Node, result: FakeResult) -> None:
        value, bindings = with_known_sizes(node, result, self._mode)
        had_value = "val" in node.meta
        if had_value and exact_type(value) == exact_type(node.meta["val"]):
            return
        self._undo.callback(setattr, node, "meta", node.meta)
        outdated = ("tensor_meta", "unbacked_bindings")
        node.meta = {key: entry for key, entry in node.meta.items() if key not in outdated}
        node.meta |= {"val": value, "unbacked_bindings": bindings} if bindings else {"val": value}
        self.updated[node] = had_value

    def _visit_body_(self, call: Node, body: Body) -> None:
        shared = body.module in self._visited
        for position, (placeholder, operand) in enumerate(body.feeds.items()):
            old = placeholder.meta.get("val")
            new = self._value_passed_for(operand, position in body.sliced)
            if new is None or (operand not in self.updated and rough_type(new) == rough_type(old)):
                continue
            if not shared:
                self._update_(placeholder, FakeResult(new))
            elif rough_type(new) != rough_type(old):
                raise GraphError(
                    f"the edit gives '{call.name}' an operand of another type than the other "
                    "calls of its body have. Call inline_subgraphs before you edit."
                )
        if not shared:
            with autocast_of_body(call):
                self.visit_(body.module)
            if any(node in self.updated for node in body.module.graph.nodes):
                body.module.recompile()  # The type of the call is found by running this code.

    def _value_passed_for(self, operand: Any, sliced: bool) -> torch.Tensor | None:
        """The tensor that a body gets for an operand, or None if that is no tensor."""
        value = operand.meta.get("val") if isinstance(operand, Node) else None
        if not isinstance(value, torch.Tensor):
            return None
        with self._mode:
            return value.new_empty(value.shape[1:]) if sliced else value

    def _update_assertion_(self, node: Node) -> None:
        """Update the assertion of dtype and device that export puts before each cast."""
        value = node.all_input_nodes[0].meta.get("val")
        if not isinstance(value, torch.Tensor):
            return
        old = {key: fact for key, fact in arguments_of(node).items() if fact is not None}
        new = {key: getattr(value, key) for key in ("dtype", "device") if key in old}
        if not new.items() <= old.items():
            self._undo.callback(setattr, node, "args", node.args)
            self._undo.callback(setattr, node, "kwargs", node.kwargs)
            subject, *others = (old | new).items()
            node.args, node.kwargs = (subject[1],), dict(others)


def _lacks_value(node: Node) -> bool:
    if node.op != "call_function" or "val" in node.meta:
        return False
    schema = schema_of(node.target)
    return schema is None or not schema.returns_nothing


def _general_fake_call(node: Node, mode: FakeTensorMode) -> FakeResult:
    try:
        return fake_call(node, mode, general=True)
    except RuntimeError:  # Some ops need the example's sizes, such as to decide on a broadcast.
        return fake_call(node, mode)


def _is_outdated(node: Node, value: Any) -> bool:
    """Whether a value shows that the node's recorded one is out of date."""
    old = node.meta["val"]
    if _has_default_dtype(node) and isinstance(value, torch.Tensor) and value.is_floating_point():
        value = value.to(old.dtype)  # The default dtype may have changed since the trace.
    return rough_type(value) != rough_type(old) or example_strides(value) != example_strides(old)


def _has_default_dtype(node: Node) -> bool:
    """Whether the node's floating dtype comes from neither an argument nor an input."""
    value, *inputs = (each.meta.get("val") for each in (node, *node.all_input_nodes))
    tensors = [leaf for leaf in flatten(inputs) if isinstance(leaf, torch.Tensor)]
    return (
        isinstance(value, torch.Tensor)
        and value.is_floating_point()
        and arguments_of(node).get("dtype") is None
        and not any(tensor.is_floating_point() or tensor.is_complex() for tensor in tensors)
    )


def _is_real_failure(node: Node, error: Exception) -> bool:
    """Whether a failed fake run means that the call is wrong, and not that fakes cannot run it."""
    schema = schema_of(node.target)
    has_kernel = bool(bodies_of(node)) or (schema is not None and schema.namespace == "aten")
    is_refusal = isinstance(error, RuntimeError | ValueError | IndexError | TypeError)
    return has_kernel and is_refusal and not isinstance(error, NEEDS_REAL_VALUES)


def _cannot_run(node: Node, error: Exception) -> GraphError:
    return GraphError(f"node '{node.name}' cannot be run on its inputs: {error}")


def autocast_of_trace(root: GraphModule, mode: FakeTensorMode) -> AbstractContextManager[Any]:
    """The autocast mode that was active around `export`, if there was one.

    The graph does not record it. It shows as a call that has a low-precision type, and that only
    gets this type from its float32 inputs under autocast.
    """

    def gives_recorded_dtype(node: Node) -> bool:
        try:
            return bool(fake_call(node, mode).value.dtype == node.meta["val"].dtype)
        except Exception:
            return False

    for node in root.graph.nodes:
        own, *inputs = (
            getattr(each.meta.get("val"), "dtype", None) for each in (node, *node.all_input_nodes)
        )
        if own in LOW_PRECISION and torch.float32 in inputs and not gives_recorded_dtype(node):
            with autocast_to(node.meta["val"]):
                explained = gives_recorded_dtype(node)
            if explained:
                return autocast_to(node.meta["val"])
    return nullcontext()


def autocast_of_body(call: Node) -> AbstractContextManager[Any]:
    """The autocast mode in which a call runs its body."""
    if higher_order_name(call.target) != "wrap_with_autocast":
        return nullcontext()
    device, dtype, enabled = call.args[:3]
    return torch.autocast(device, dtype, enabled, cache_enabled=False)  # type: ignore[arg-type]
