"""Finding every way in which a call breaks a plan. It is slow, and runs only on a refusal."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from exportkit._errors import InputError, UnsupportedError, Violation
from exportkit._inputs import values
from exportkit._inputs.explain_sizes import explain_sizes
from exportkit._inputs.plan import Plan
from exportkit._inputs.spec import (
    MAX_VALUES,
    Alias,
    Constant,
    Container,
    Node,
    Number,
    Object,
    Tensor,
    argument_path,
    key_text,
)
from exportkit._inputs.spelling import bind_arguments, can_be_respelled, did_you_mean
from exportkit._inputs.text import clipped, counted, describe, listed, report, tensor_type
from exportkit._torch.nodes import has_type, is_node, open_node

_USE_BIND = "bind() and checked_module accept either"


class Explanation:
    """What is wrong with one call.

    Args:
        any_spelling: Whether to pass over what `respell` would mend.

    Attributes:
        found: Every violation, ignored or not, in the order of the inputs.
        leaves: The value at each path that the call reaches.
    """

    def __init__(
        self, plan: Plan, args: tuple[Any, ...], kwargs: dict[str, Any], *, any_spelling: bool
    ) -> None:
        self.found: list[Violation] = []
        self.leaves: dict[str, Any] = {}
        self._spec = plan.spec
        self._any_spelling = any_spelling
        self._order: dict[str, int] = {"": 0}
        self._headings: dict[str, str] = {}
        self._measurable: dict[str, Any] = {}
        self._arguments(args, kwargs)
        self.found += explain_sizes(plan, self._measurable)
        for alias in plan.spec.aliases:
            self._alias(alias)
        self.found.sort(key=lambda violation: self._order.get(violation.path, len(self._order)))

    @property
    def violations(self) -> tuple[Violation, ...]:
        return tuple(found for found in self.found if found.code not in self._spec.ignore)

    def error(self) -> InputError:
        """The error for the violations, or for the ignored ones if there are no others."""
        violations = self.violations or tuple(self.found)
        return InputError(report(violations, self._headings), violations)

    def _add(self, code: str, path: str, expected: object, actual: object, message: str) -> None:
        self._order.setdefault(path, len(self._order))
        self.found.append(Violation(code, path, None, expected, actual, message))

    def _arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        binding = bind_arguments(self._spec, args, kwargs)
        self.found += binding.problems
        by_position = list(binding.values)[: len(args)]
        for argument in self._spec.arguments:
            path = argument_path(argument.name)
            self._order[path] = len(self._order)
            if argument.name not in binding.values:
                continue
            keyword = argument.name in kwargs and argument.name not in by_position
            if keyword != argument.keyword and not self._any_spelling:
                wanted, got = ("position", "keyword") if keyword else ("keyword", "position")
                message = f"passed by {got}, but exported by {wanted}; {_USE_BIND}"
                self._add("signature", path, wanted, got, message)
            self._node(argument.value, binding.values[argument.name], path)

    def _node(self, node: Node, value: Any, path: str) -> None:
        self._order.setdefault(path, len(self._order))
        if isinstance(node, Container):
            children = self._open(node, value, path)
            for key, child in zip(node.keys, node.children, strict=True):
                if key in children:
                    self._node(child, children[key], node.path_to(path, key))
            return
        self.leaves[path] = value
        match node:
            case Constant() if not values.is_constant(value, node):
                self._constant(node, value, path)
            case Tensor() if isinstance(value, torch.Tensor):
                self._tensor(node, value, path)
            case Number() if type(value) in values.NUMBER_TYPES[node.type]:
                self._measurable[path] = value
            case Tensor() | Number():
                self._wrong_type("type", node, value, path)
            case Object() if not has_type(value, node.type):
                self._wrong_type("type", node, value, path)

    def _wrong_type(self, code: str, node: Node, value: Any, path: str, hint: str = "") -> None:
        expected, actual = describe(node), _describe_value(value)
        if isinstance(node, Tensor) and type(value).__module__ == "numpy":
            hint = "; convert it with torch.as_tensor"
        self._add(code, path, expected, actual, f"expected {expected}, got {actual}{hint}")

    def _constant(self, node: Constant, value: Any, path: str) -> None:
        actual = _describe_value(value)
        message = (
            f"got {actual}, but the program was exported with {describe(node)} and has that "
            "built in; export it again to use another value"
        )
        plain = value is None or type(value) in (bool, int, float, str)
        self._add("value", path, values.value_of(node), value if plain else actual, message)

    def _tensor(self, node: Tensor, value: torch.Tensor, path: str) -> None:
        self._headings[path] = f"expected {describe(node)}, got {_describe_value(value)}"
        for kind in ("dtype", "device", "layout"):
            expected, actual = values.torch_value(kind, getattr(node, kind)), getattr(value, kind)
            if actual != expected and not (expected == torch.device("cpu") and value.is_cpu):
                message = (
                    f"{kind} is {_name(actual)}, but the program was exported with "
                    f"{_name(expected)}"
                )
                self._add(kind, path, expected, actual, message)
        if value.is_nested:
            if value.layout is torch.strided:
                self._add("layout", path, torch.strided, "nested", "nested tensors have no shape")
        elif value.dim() != len(node.shape):
            message = (
                f"has {counted(value.dim(), 'axis', 'axes')}, but the program was exported with "
                f"{len(node.shape)}"
            )
            self._add("rank", path, len(node.shape), value.dim(), message)
        else:
            self._measurable[path] = value

    def _open(self, node: Container, value: Any, path: str) -> Mapping[Any, Any]:
        """The children of a container that can be matched with those of its spec, by key."""
        if not values.has_type_of(value, node):
            if not can_be_respelled(value, node):
                self._wrong_type("structure", node, value, path)
                return {}
            if not self._any_spelling:
                self._wrong_type("structure", node, value, path, f"; {_USE_BIND}")
        if node.kind == "custom":
            return self._open_custom(node, value, path)
        if node.kind == "record":
            fields = {
                key: getattr(value, str(key)) for key in node.keys if hasattr(value, str(key))
            }
            return self._match_keys(node, fields, path)
        if node.kind == "mapping" and len(value) <= MAX_VALUES:
            return self._match_keys(node, dict(value), path)
        if len(value) != len(node.keys):
            message = (
                f"has {counted(len(value), 'item')}, but the program was exported with "
                f"{len(node.keys):,}"
            )
            self._add("structure", path, len(node.keys), len(value), message)
        return dict(zip(node.keys, value, strict=False)) if node.kind == "sequence" else {}

    def _open_custom(self, node: Container, value: Any, path: str) -> Mapping[Any, Any]:
        children = values.open_custom(value, node)
        if children is not None:
            return dict(zip(node.keys, children, strict=True))
        count = len(open_node(value)[0])
        message = (
            f"holds {counted(count, 'value')}, but the program was exported with {len(node.keys)}"
            if count != len(node.keys)
            else f"its keys or settings differ from those of the {describe(node)} at export"
        )
        self._add("structure", path, len(node.keys), count, message)
        return {}

    def _match_keys(self, node: Container, given: dict[Any, Any], path: str) -> dict[Any, Any]:
        children = dict(zip(node.keys, node.children, strict=True))
        missing = [key for key in children if key not in given]
        for key in missing:
            message = f"missing; expected {describe(children[key])}"
            self._add("structure", node.path_to(path, key), key, None, message)
        unexpected = [key for key in given if key not in children]
        known = listed([clipped(key_text(key)) for key in node.keys]) or "no keys"
        choices = [*map(key_text, missing)]
        for key in unexpected:
            hint = did_you_mean(key_text(key), choices) if len(unexpected) < 100 else ""
            message = f"unexpected key; {hint or f'the program was exported with {known}'}"
            self._add("structure", clipped(node.path_to(path, key), 200), None, key, message)
        if self._spec.strict and not missing and not unexpected and tuple(given) != node.keys:
            message = f"keys are in another order than at export, which had {known}"
            self._add("structure", path, node.keys, tuple(given), message)
        return given

    def _alias(self, alias: Alias) -> None:
        paths = [path for path in alias.paths if isinstance(self.leaves.get(path), torch.Tensor)]
        for path in paths[1:]:
            if not values.can_stand_for(self.leaves[paths[0]], self.leaves[path], alias):
                need = "the same tensor as" if alias.mutated else "equal to"
                message = (
                    f"must be {need} {paths[0]}: they were one tensor at export, so the program "
                    "reads only one of them; export again with a clone for each, or with "
                    "exportkit.export"
                )
                self._add("aliased", path, paths[0], path, message)


class LeafExplanation(Explanation):
    """What is wrong with inputs that come by path, without their containers.

    A constant that is left out is taken to be as it was at export.
    """

    def __init__(self, plan: Plan, given: dict[str, Any]) -> None:
        self._expected = plan.leaves
        super().__init__(plan, (), given, any_spelling=True)

    def _arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        absent = [path for path in self._expected if path not in kwargs]
        known = listed(list(self._expected)) or "no inputs"
        for path in (path for path in kwargs if path not in self._expected):
            hint = did_you_mean(path, absent) if len(self.found) < 100 else ""
            message = f"unexpected argument; {hint or f'the program takes {known}'}"
            self._add("signature", clipped(path, 200), None, path, message)
        for path, leaf in self._expected.items():
            if path in kwargs:
                self._node(leaf, kwargs[path], path)
            elif isinstance(leaf, Tensor | Number):
                message = f"missing argument; expected {describe(leaf)}"
                self._add("signature", path, path, None, message)


def _name(value: object) -> str:
    return str(value).removeprefix("torch.")


def _describe_value(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        nested = "a nested tensor"
        return nested if value.is_nested else tensor_type(_name(value.dtype), value.shape)
    cls = type(value)
    if cls in (tuple, list, dict):
        return f"{cls.__name__} of {len(value):,}"
    if cls is int and value.bit_length() > 256:
        return "a huge int"
    try:
        return clipped(str(Constant.of(value)))
    except UnsupportedError:
        local = cls.__module__ in ("builtins", "__main__") or is_node(value)
        return cls.__name__ if local else f"{cls.__module__}.{cls.__name__}"
