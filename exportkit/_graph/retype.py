"""Bringing the types that nodes record in `meta["val"]` up to date after an edit."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from exportkit._errors import GraphError
from exportkit._graph.effects import effects_of
from exportkit._graph.fake import detect_fake_mode
from exportkit._graph.fake_calls import FakeResult, fake_call
from exportkit._graph.values import exact_type, rough_type
from exportkit._graph.walk import Body, all_nodes, bodies_of, outputs
from exportkit._torch.fake import FakeTensorMode
from exportkit._torch.operators import higher_order_name, schema_of, switches_mode
from exportkit._torch.pytree import pytree
from exportkit._torch.shape_envs import moved_to
from exportkit._torch.transforms import is_type_assertion, nesting_change, without_autocast


@contextmanager
def retyped(root: GraphModule, *, recheck: bool) -> Iterator[list[Node]]:
    """Give new calls their types and update the types after them. Undo that if the block fails.

    Args:
        root: The edited module. Its bodies are updated too.
        recheck: Whether to check the other calls as well, because their ops or arguments may have
            been edited.

    Yields:
        The nodes whose type is new or has changed.

    Raises:
        GraphError: A call cannot be run on its inputs, or would make a dynamic size static.
    """
    with ExitStack() as undo:
        updated: list[Node] = []
        if recheck or any(map(_lacks_value, all_nodes(root))):
            retyper = _Retyper(detect_fake_mode(root) or FakeTensorMode(), undo, recheck)
            with without_autocast():
                retyper.visit_(root)
            updated = list(retyper.updated)
        yield updated
        undo.pop_all()


class _Retyper:
    """Walks a graph in order, and each body at its call.

    Attributes:
        updated: For each node that got a type, whether it is known to have had another one.
            What a new node stands in for is not known, so the nodes after it may be unaffected.
    """

    def __init__(self, mode: FakeTensorMode, undo: ExitStack, recheck: bool) -> None:
        self._mode = mode
        self._undo = undo
        self._recheck = recheck
        self._visited: set[GraphModule] = set()
        self.updated: dict[Node, bool] = {}

    def visit_(self, module: GraphModule) -> None:
        self._visited.add(module)
        depth = 0
        for node in module.graph.nodes:
            depth += nesting_change(node.target)
            if is_type_assertion(node):
                self._update_assertion_(node)
            elif node.op == "call_function":
                self._visit_call_(node, transformed=depth > 0 or switches_mode(node.target))

    def _visit_call_(self, node: Node, *, transformed: bool) -> None:
        sources = node.all_input_nodes
        bodies = bodies_of(node)
        for body in bodies:
            self._visit_body_(node, body)
            sources += [result for result in outputs(body.module.graph) if isinstance(result, Node)]
        causes = [self.updated[source] for source in sources if source in self.updated]
        if _lacks_value(node):
            self._update_(node, self._run(node))
        elif node.meta.get("val") is None:
            return
        elif transformed:
            if any(causes):
                raise GraphError(
                    f"the edit changes the inputs of '{node.name}', whose type cannot be worked "
                    "out inside vmap or jvp. Cast them back, or export the model again."
                )
        elif causes:
            self._follow_(node, certain=any(causes))
        elif self._recheck and not bodies and self._is_stale(node):
            self._update_(node, self._run(node))

    def _follow_(self, node: Node, *, certain: bool) -> None:
        """Update a call that has a type, and whose inputs have changed or may have."""
        try:
            self._update_(node, self._run(node))
        except GraphError as error:
            if certain or not _lacks_knowledge(node, error):
                raise

    def _is_stale(self, node: Node) -> bool:
        if effects_of(node).effectful:
            return False
        try:
            value = fake_call(node, self._mode).value
        except Exception:  # Nothing shows that it was edited, so torch's own record stands.
            return False
        return rough_type(value) != rough_type(node.meta["val"])

    def _run(self, node: Node) -> FakeResult:
        try:
            result = _most_general(node, self._mode)
        except Exception as error:
            raise GraphError(f"node '{node.name}' cannot be run on its inputs: {error}") from error
        if result.fixed:
            size, value = result.fixed[0].args
            raise GraphError(
                f"node '{node.name}' would make a dynamic size static: it needs {size} == {value}. "
                "Read the size with aten.sym_size. If the op does work for other sizes, set "
                "meta['val'] yourself, on it and on the new nodes that it reads."
            )
        return result

    def _update_(self, node: Node, result: FakeResult) -> None:
        value, bindings = _with_old_symbols(node, result, self._mode)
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
        for placeholder, operand in body.feeds.items():
            old, new = placeholder.meta.get("val"), self._fed(placeholder, operand, body)
            if new is None or (operand not in self.updated and rough_type(new) == rough_type(old)):
                continue
            if not shared:
                self._update_(placeholder, FakeResult(new, {}, []))
            elif rough_type(new) != rough_type(old):
                raise GraphError(
                    f"the edit gives '{call.name}' an operand of another type than the other "
                    "calls of its body have. Call inline_subgraphs before you edit."
                )
        if not shared:
            with _mode_of(call):
                self.visit_(body.module)
            if any(node in self.updated for node in body.module.graph.nodes):
                body.module.recompile()  # The call's own type comes from running this code.

    def _fed(self, placeholder: Node, operand: Any, body: Body) -> torch.Tensor | None:
        """The tensor that a placeholder gets, which in a loop may be a slice of its operand."""
        old = placeholder.meta.get("val")
        value = operand.meta.get("val") if isinstance(operand, Node) else None
        if not (isinstance(old, torch.Tensor) and isinstance(value, torch.Tensor)):
            return None
        if not body.loop or value.ndim != old.ndim + 1:
            return value
        with self._mode:
            return value.new_empty(value.shape[1:])

    def _update_assertion_(self, node: Node) -> None:
        """Export puts an assertion of its type before each cast. That is a recorded type too."""
        value = node.all_input_nodes[0].meta.get("val")
        schema = schema_of(node.target)
        if not isinstance(value, torch.Tensor) or schema is None:
            return
        old = {**dict(zip(schema.defaults, node.args, strict=False)), **node.kwargs}
        new = {key: getattr(value, key) for key in ("dtype", "device") if old.get(key) is not None}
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


def _most_general(node: Node, mode: FakeTensorMode) -> FakeResult:
    try:
        return fake_call(node, mode, general=True)
    except RuntimeError:  # Some ops only run if they may look at the example, as to broadcast.
        return fake_call(node, mode)


def _lacks_knowledge(node: Node, error: GraphError) -> bool:
    """Whether a call may have failed for want of a fake kernel or of data, and not by a fault."""
    schema = schema_of(node.target)
    custom = schema is None or schema.namespace != "aten"
    return custom or isinstance(error.__cause__, GuardOnDataDependentSymNode)


def _with_old_symbols(
    node: Node, result: FakeResult, mode: FakeTensorMode
) -> tuple[Any, dict[Any, Any]]:
    """The value and its bindings, with the symbols that later nodes know the node's sizes by."""
    old = {path: symbol for symbol, path in (node.meta.get("unbacked_bindings") or {}).items()}
    renames = {
        symbol: old[path]
        for symbol, path in result.bindings.items()
        if path in old and old[path].is_integer == symbol.is_integer
    }
    if not renames:
        return result.value, result.bindings
    value = pytree.tree_map(lambda leaf: moved_to(mode, leaf, renames), result.value)
    return value, {renames.get(symbol, symbol): path for symbol, path in result.bindings.items()}


def _mode_of(call: Node) -> AbstractContextManager[Any]:
    """The autocast mode in which a call runs its body."""
    if higher_order_name(call.target) != "wrap_with_autocast":
        return nullcontext()
    device, dtype, enabled = call.args[:3]
    return torch.autocast(device, dtype, enabled, cache_enabled=False)  # type: ignore[arg-type]
