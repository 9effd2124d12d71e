"""Tracing a replacement on the types of a match, and putting a copy of it in the match's place."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule, Node, map_arg
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from exportkit._errors import GraphError
from exportkit._graph.calls import is_size_formula, tensor_of
from exportkit._graph.edit.replace import provenance_of
from exportkit._graph.effects.memory import Memory
from exportkit._graph.stacks import module_name, stack_of
from exportkit._graph.types.recorded import example_strides
from exportkit._graph.walk import attribute_of, flatten, is_erased, outputs, placeholders
from exportkit._passes.framework.scope import Scope
from exportkit._passes.framework.sharing import Sharing
from exportkit._passes.patterns.hazards import attachments, is_incidental, place_for
from exportkit._passes.patterns.search import PatternMatch, fake_arguments
from exportkit._passes.patterns.sizes import SizeChecks
from exportkit._passes.patterns.templates import Setting, reads_a_dynamic_size
from exportkit._tensors.strides import axis_order
from exportkit._text import counted, error_summary, type_of
from exportkit._torch.fx.codegen import set_name_
from exportkit._torch.operators import switches_mode
from exportkit._torch.origins import INSIDE_REPLACEMENT
from exportkit._torch.shapes.assumptions import assuming
from exportkit._torch.tracing.options import RecordingContiguous, noting_size_tests

aten = torch.ops.aten


@dataclass(frozen=True)
class _TracedReplacement:
    """A replacement's graph, with a placeholder for each input of the match."""

    module: GraphModule
    memory: Memory


class Replacer:
    """Replaces the matches of one graph, which were all found before the first was replaced."""

    def __init__(
        self,
        function: Callable[..., Any],
        checks: SizeChecks,
        scope: Scope,
        sharing: Sharing,
        setting: Setting,
    ) -> None:
        self._function, self._checks = function, checks
        self._scope, self._sharing, self._setting = scope, sharing, setting
        self._traced: dict[Hashable, _TracedReplacement] = {}
        self._constants: dict[torch.Tensor, Node] = {}
        self._successors: dict[Node, Node] = {}

    def replace_(self, match: PatternMatch) -> bool:
        """Replace the match and return True, unless a result is used before an input is made."""
        inputs = list(map(self._current, match.inputs))
        place, graph = place_for(match), self._scope.graph
        if any(node >= place for node in inputs):
            return False
        if match.types not in self._traced:
            self._traced[match.types] = _trace(self._function, match, self._setting, self._checks)
        traced = self._traced[match.types]
        old = [*match.nodes, *attachments(match)]
        values = dict(zip(placeholders(traced.module.graph), inputs, strict=True))
        for node in traced.module.graph.find_nodes(op="get_attr"):
            values[node] = self._constant(attribute_of(node), match)
        before = place.prev
        with graph.inserting_before(place):
            for node in traced.module.graph.nodes:
                if node.op == "call_function":
                    values[node] = graph.node_copy(node, values.__getitem__)
                    values[node].meta = {}
            results = [
                self._fitted(match, traced, index, values[result])
                for index, result in enumerate(outputs(traced.module.graph))
            ]
        new = []
        while (before := before.next) is not place:
            new.append(before)
        _pass_on_provenance_(match, new, results)
        for result, successor in zip(match.results, results, strict=True):
            result.replace_all_uses_with(successor)
            self._successors[result] = successor
        _erase_(old)
        for result, successor in zip(match.results, results, strict=True):
            if successor in new:
                set_name_(successor, result.name)
        return True

    def _current(self, node: Node) -> Node:
        """The node itself, or what stands for it since an earlier match was replaced."""
        while node in self._successors:
            node = self._successors[node]
        return node

    def _constant(self, value: torch.Tensor, match: PatternMatch) -> Node:
        """A tensor of the replacement's own becomes a constant of the program."""
        scope = self._scope
        if not scope.call_count:
            raise _refusal(
                match,
                "has a tensor of its own, which cannot be passed into this body. Make it with an "
                "op such as torch.full.",
            )
        if value not in self._constants:
            values = [value.detach()] * scope.call_count
            self._constants[value] = scope.add_constant_(values, "replacement_tensor")
        return self._constants[value]

    def _fitted(
        self, match: PatternMatch, traced: _TracedReplacement, index: int, node: Node
    ) -> Node:
        """A result, or a copy of it if its strides or the memory that it shares would matter."""
        results, old = outputs(traced.module.graph), match.results[index]
        new, value = results[index], old.meta["val"]
        shares = traced.memory.may_share
        own = (*traced.module.graph.find_nodes(op="get_attr"), *results[:index])
        pairs = zip(placeholders(traced.module.graph), match.inputs, strict=True)
        aliased = [source for placeholder, source in pairs if shares(new, placeholder)]
        if (
            example_strides(new.meta["val"]) == example_strides(value)
            and not any(shares(new, other) for other in own)
            and all(
                self._scope.memory.may_share(old, source) or self._sharing.try_merge(old, source)
                for source in aliased
            )
        ):
            return node
        call, order = self._scope.graph.call_function, axis_order(value)
        if order is not None:
            node = call(aten.permute.default, (node, list(order)))
        node = call(aten.clone.default, (node,), {"memory_format": torch.contiguous_format})
        if order is not None:
            node = call(aten.permute.default, (node, [order.index(n) for n in range(len(order))]))
        return node


def _trace(
    function: Callable[..., Any], match: PatternMatch, setting: Setting, checks: SizeChecks
) -> _TracedReplacement:
    def call(*inputs: Any) -> list[Any]:
        given = iter(inputs)
        with RecordingContiguous():
            return flatten(function(*(_filled(each, given) for each in match.arguments)))

    values = fake_arguments(match.inputs, setting)
    try:
        with (
            assuming(setting.mode, general=False) as assumed,
            noting_size_tests(True) as tests,
            setting.autocast(),
        ):
            module = make_fx(call, pre_dispatch=True)(*values)
    except Exception as error:
        types = ", ".join(map(_described, match.arguments))
        raise _refusal(match, f"fails on ({types}): {error_summary(error)}") from error
    if reads_a_dynamic_size(assumed) or not all(checks.is_settled(t, setting) for t in tests):
        raise _refusal(
            match,
            "branches on a dynamic size or turns one into a Python number, so it would hold only "
            "for the example. Pass the size to ops as it is, or export with a range that decides "
            "the branch.",
        )
    for node in reversed(module.graph.nodes):
        if node.target is aten.detach_.default:  # It follows `torch.tensor`, and counts as a write.
            node.target = aten.detach.default
        elif is_size_formula(node) and not node.users:
            module.graph.erase_node(node)
    traced = _TracedReplacement(module, Memory(module.graph))
    _check_effects(traced, match)
    _check_types(outputs(module.graph), match, setting)
    if problem := checks.problem(module, match, setting):
        raise _refusal(
            match,
            f"{problem}. Make it work at those sizes, or export with a range that leaves them out.",
        )
    return traced


def _filled(argument: Any, given: Any) -> Any:
    """An argument as the replacement gets it: a plain list, and the next value for each node."""
    if isinstance(argument, tuple | list):
        return [_filled(item, given) for item in argument]
    return next(given) if isinstance(argument, Node) else argument


def _check_effects(traced: _TracedReplacement, match: PatternMatch) -> None:
    for node in traced.module.graph.nodes:
        if node.op == "get_attr" and not isinstance(attribute_of(node), torch.Tensor):
            raise _refusal(match, "has control flow or a custom object. Put it in a custom op.")
        if switches_mode(node.target) or _is_from_a_transform(node):
            raise _refusal(
                match,
                "has a no_grad, autocast or vmap block. Put it in a custom op, or use detach() and "
                "casts in its place.",
            )
    for node in traced.module.graph.nodes:
        if node.op in ("placeholder", "get_attr") and traced.memory.is_written(node):
            writer = traced.memory.writers(node)[0]
            raise _refusal(
                match,
                f"may write to a tensor that it did not make, with {writer.target}. Have it write "
                "to a copy.",
            )


def _is_from_a_transform(node: Node) -> bool:
    """The trace does not follow `vmap`, and takes a tensor inside it for a constant."""
    value = attribute_of(node) if node.op == "get_attr" else None
    return value is not None and torch.func.debug_unwrap(value) is not value


def _check_types(results: Sequence[Any], match: PatternMatch, setting: Setting) -> None:
    if len(results) != len(match.results):
        raise _refusal(
            match,
            f"returns {counted(len(results), 'value')}, but the pattern returns "
            f"{len(match.results)}.",
        )
    for result, old, wanted in zip(
        results, match.results, fake_arguments(match.results, setting), strict=True
    ):
        value = tensor_of(result)
        if (
            value is None
            or (value.dtype, value.device, value.dim())
            != (wanted.dtype, wanted.device, wanted.dim())
            or not all(
                statically_known_true(a == b)
                for a, b in zip(value.shape, wanted.shape, strict=True)
            )
        ):
            raise _refusal(
                match,
                f"returns {_described(result)}, but the pattern returns {_described(old)}. Convert "
                "its result, or decline such matches with `where`.",
            )


def _described(argument: Any) -> str:
    if (value := tensor_of(argument)) is None:
        return repr(map_arg(argument, lambda node: node.meta.get("val")))
    return type_of(value) + ("" if value.device.type == "cpu" else f" on {value.device}")


def _refusal(match: PatternMatch, problem: str) -> GraphError:
    last = match.nodes[-1]
    module = f" in {module_name(last)}" if module_name(last) else ""
    return GraphError(f"at '{last.name}'{module}, the replacement {problem}")


def _pass_on_provenance_(match: PatternMatch, new: Sequence[Node], results: Sequence[Node]) -> None:
    """Give each new node the provenance of the result that it stands for, or else of the last.

    The nodes that lead up to the results get the module in which the match began, and so does a
    lone op. A cut at that module then still falls just before the work that it did.
    """
    sources = dict(zip(results, match.results, strict=True))
    work = [node for node in new if not is_size_formula(node)]
    start = next(filter(None, map(stack_of, match.nodes)), None)
    for node in new:
        node.meta = provenance_of(sources.get(node, match.nodes[-1]))
        if node not in sources:
            node.meta["torch_fn"] = INSIDE_REPLACEMENT
        if start and (node not in sources or node is work[0]):
            node.meta["nn_module_stack"] = dict(start)


def _erase_(nodes: Sequence[Node]) -> None:
    """Erase the nodes, and the size formulas and idle views that only they used."""
    pending = []
    for node in sorted(nodes, reverse=True):
        pending += node.all_input_nodes
        node.graph.erase_node(node)
    for node in pending:
        if not is_erased(node) and not node.users and is_incidental(node):
            pending += node.all_input_nodes
            node.graph.erase_node(node)
