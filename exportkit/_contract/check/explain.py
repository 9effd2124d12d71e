"""Finding every way in which a call breaks a plan. It is slow, and runs only on a refusal."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from exportkit._contract import steps
from exportkit._contract.check import classes, matching
from exportkit._contract.check.explain_sizes import explain_sizes
from exportkit._contract.check.library import ArrayLibrary
from exportkit._contract.check.shorthands import optional_names, written_out
from exportkit._contract.check.spelling import bind_arguments, can_be_respelled
from exportkit._contract.plan import Plan
from exportkit._contract.spec import (
    MAX_VALUES,
    Alias,
    ConstantLeaf,
    ContainerNode,
    Leaf,
    NumberLeaf,
    ObjectLeaf,
    SpecNode,
    TensorLeaf,
    argument_path,
    key_text,
)
from exportkit._contract.text import describe, report
from exportkit._errors import InputError, InputIndexError, UnsupportedError, Violation
from exportkit._pytree.binding import MAX_HINTS, Binding
from exportkit._text import (
    clipped,
    counted,
    did_you_mean,
    full_name,
    listed,
    tensor_type,
    torch_name,
)

_USE_BIND = "bind() and checked_module accept either"


class Explanation:
    """What is wrong with one call. It goes on past a failed step, with the values that it has.

    Args:
        any_spelling: Whether to accept a keyword for a position, a list for a tuple and the like.

    Attributes:
        found: Every violation, ignored or not, in the order of the inputs.
        values: The value at each path that the call reaches.
        headings: For each tensor, what was expected and what was given.
        measurable: The tensors of the right rank and the dynamic numbers, by path.
    """

    def __init__(
        self,
        plan: Plan,
        library: ArrayLibrary,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        *,
        any_spelling: bool,
    ) -> None:
        self.found: list[Violation] = []
        self.values: dict[str, Any] = {}
        self._plan, self._library = plan, library
        self._any_spelling = any_spelling
        self._order: dict[str, int] = {"": 0}
        self.headings: dict[str, str] = {}
        self._tensors: dict[str, Any] = {}
        self.measurable: dict[str, Any] = {}
        for step in plan.steps:
            if isinstance(step, steps.Bind):
                self._bind(args, kwargs)
            elif isinstance(step, steps.Open | steps.HasKind | steps.HasAttribute | steps.HasRank):
                self._order.setdefault(step.path, len(self._order))
                self._follow(step)
        by_size, self._is_bad_index = explain_sizes(plan, library, self.measurable)
        self.found += by_size
        for alias in plan.spec.aliases:
            self._alias(alias)
        self.found.sort(key=lambda violation: self._order.get(violation.path, len(self._order)))

    @property
    def violations(self) -> tuple[Violation, ...]:
        return tuple(found for found in self.found if found.code not in self._plan.spec.ignore)

    def error(self) -> InputError:
        """The error for the violations, or for the ignored ones if there are no others."""
        violations = self.violations or tuple(self.found)
        error = InputIndexError if self._is_bad_index else InputError
        return error(report(violations, self.headings), violations)

    def _add(self, code: str, path: str, expected: object, actual: object, message: str) -> None:
        self._order.setdefault(path, len(self._order))
        self.found.append(Violation(code, path, None, expected, actual, message))

    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        optional = optional_names(self._plan)
        binding = bind_arguments(self._plan.spec, args, kwargs, optional)
        if self._any_spelling:
            binding.values = written_out(self._plan, self._library, binding.values)
        for argument in self._plan.spec.arguments:
            if argument.name in optional and argument.name not in binding.values:
                way = "" if self._any_spelling else "; bind() and checked_module fill it in"
                message = f"missing argument; expected {describe(argument.value)}{way}"
                binding.add_problem(argument.name, argument.name, None, message)
        self.values = {argument_path(name): value for name, value in binding.values.items()}
        by_position = list(binding.values)[: len(args)]
        for argument in () if self._any_spelling else self._plan.spec.arguments:
            keyword = argument.name in kwargs and argument.name not in by_position
            if argument.name in binding.values and keyword != argument.keyword:
                wanted, got = ("position", "keyword") if keyword else ("keyword", "position")
                message = f"passed by {got}, but exported by {wanted}; {_USE_BIND}"
                binding.add_problem(argument.name, wanted, got, message)
        self.found += binding.problems

    def _follow(
        self, step: steps.Open | steps.HasKind | steps.HasAttribute | steps.HasRank
    ) -> None:
        match step:
            case steps.Open(path, node) if path in self.values:
                children = self._open(step, self.values[path])
                reached = (key for key in node.keys if key in children)
                self.values.update((node.path_to(path, key), children[key]) for key in reached)
            case steps.HasKind(path, leaf) if path in self.values:
                self._kind(leaf, self.values[path], path)
            case steps.HasAttribute(path, name) if path in self._tensors:
                if name in self._library.attributes:
                    self._attribute(step, self._tensors[path])
            case steps.HasRank(path, rank) if path in self._tensors:
                self._rank(rank, self._tensors[path], path)

    def _kind(self, leaf: Leaf, value: Any, path: str) -> None:
        match leaf:
            case ConstantLeaf() if not matching.is_constant(value, leaf):
                self._wrong_constant(leaf, value, path)
            case TensorLeaf() if isinstance(value, self._library.array):
                self._tensors[path] = value
                self.headings[path] = f"expected {describe(leaf)}, got {self._described(value)}"
            case NumberLeaf() if type(value) in self._library.number_types[leaf.type]:
                self.measurable[path] = value
            case TensorLeaf() | NumberLeaf():
                self._wrong_type("type", leaf, value, path)
            case ObjectLeaf() if not classes.has_type(value, leaf.type):
                self._wrong_type("type", leaf, value, path)

    def _described(self, value: Any) -> str:
        if not isinstance(value, self._library.array):
            return _describe_value(value)
        array: Any = value
        is_nested = getattr(array, "is_nested", False)
        return "a nested tensor" if is_nested else tensor_type(array.dtype, array.shape)

    def _wrong_type(self, code: str, node: SpecNode, value: Any, path: str, hint: str = "") -> None:
        expected, actual = describe(node), self._described(value)
        if isinstance(node, TensorLeaf) and type(value).__module__ in ("numpy", "torch"):
            hint = f"; convert it with {self._library.to_convert}"
        if isinstance(node, ContainerNode) and expected == actual:
            expected, actual = (
                f"the class that is registered as {node.type}",
                full_name(type(value)),
            )
        self._add(code, path, expected, actual, f"expected {expected}, got {actual}{hint}")

    def _wrong_constant(self, leaf: ConstantLeaf, value: Any, path: str) -> None:
        actual = self._described(value)
        message = (
            f"got {actual}, but the program was exported with {describe(leaf)} and has that "
            "built in; export it again to use another value"
        )
        plain = value is None or type(value) in (bool, int, float, str)
        self._add("value", path, matching.constant_value(leaf), value if plain else actual, message)

    def _attribute(self, step: steps.HasAttribute, tensor: Any) -> None:
        expected, actual = self._library.value_of(step.name, step.value), getattr(tensor, step.name)
        if actual != expected and not (str(expected) == "cpu" and tensor.is_cpu):
            message = _exported_with(f"{step.name} is {torch_name(actual)}", torch_name(expected))
            self._add(step.name, step.path, expected, actual, message)

    def _rank(self, rank: int, tensor: Any, path: str) -> None:
        if getattr(tensor, "is_nested", False):
            if torch_name(tensor.layout) == "strided":
                self._add("layout", path, tensor.layout, "nested", "nested tensors have no shape")
        elif tensor.ndim != rank:
            message = _exported_with(f"has {counted(tensor.ndim, 'axis', 'axes')}", rank)
            self._add("rank", path, rank, tensor.ndim, message)
        else:
            self.measurable[path] = tensor

    def _open(self, step: steps.Open, value: Any) -> Mapping[Any, Any]:
        """The children of a container that can be matched with those of its spec, by key."""
        node, path = step.container, step.path
        if not matching.has_type_of(value, node):
            if not can_be_respelled(value, node):
                self._wrong_type("structure", node, value, path)
                return {}
            if not self._any_spelling:
                self._wrong_type("structure", node, value, path, f"; {_USE_BIND}")
        if node.kind == "custom":
            return self._open_custom(node, value, path)
        if node.kind == "record":
            fields = matching.fields_of(value, node)
            is_reordered = fields.keys() == set(node.keys) and tuple(fields) != node.keys
            if is_reordered and matching.has_own_order(value) and not self._any_spelling:
                message = f"its fields were set in another order than at export; {_USE_BIND}"
                self._add("structure", path, node.keys, tuple(fields), message)
            return self._match_keys(replace(step, keys_in_order=False), fields)
        if node.kind == "mapping" and len(value) <= MAX_VALUES:
            return self._match_keys(step, dict(value))
        if len(value) != len(node.keys):
            message = _exported_with(f"has {counted(len(value), 'item')}", f"{len(node.keys):,}")
            self._add("structure", path, len(node.keys), len(value), message)
        return dict(zip(node.keys, value, strict=False)) if node.kind == "sequence" else {}

    def _open_custom(self, node: ContainerNode, value: Any, path: str) -> Mapping[Any, Any]:
        children = matching.open_custom(value, node)
        if children is not None:
            return dict(zip(node.keys, children, strict=True))
        count = len(classes.registry().open_node(value)[0])
        message = (
            _exported_with(f"holds {counted(count, 'value')}", len(node.keys))
            if count != len(node.keys)
            else f"its keys or settings differ from those of the {describe(node)} at export"
        )
        self._add("structure", path, len(node.keys), count, message)
        return {}

    def _match_keys(self, step: steps.Open, given: dict[Any, Any]) -> dict[Any, Any]:
        node, path = step.container, step.path
        children = dict(zip(node.keys, node.children, strict=True))
        missing = [key for key in children if key not in given]
        for key in missing:
            message = f"missing; expected {describe(children[key])}"
            self._add("structure", node.path_to(path, key), node.label(key), None, message)

        def text(key: Any) -> str:
            return key_text(node.label(key))

        unexpected = [key for key in given if key not in children]
        known = listed(clipped(text(key)) for key in node.keys) or "no keys"
        choices = [*map(text, missing[:MAX_HINTS])] if len(unexpected) < MAX_HINTS else []
        for key in unexpected:
            hint = did_you_mean(text(key), choices, f"the program was exported with {known}")
            place = clipped(node.path_to(path, key), 200)
            kind = "field" if node.kind == "record" else "key"
            self._add("structure", place, None, node.label(key), f"unexpected {kind}; {hint}")
        if step.keys_in_order and not missing and not unexpected and tuple(given) != node.keys:
            message = f"keys are in another order than at export, which had {known}"
            self._add("structure", path, node.keys, tuple(given), message)
        return given

    def _alias(self, alias: Alias) -> None:
        given = (path for path in alias.paths if path in self._tensors)
        paths = [path for path in given if not getattr(self._tensors[path], "is_nested", False)]
        for path in paths[1:]:
            if not self._library.can_stand_for(self._tensors[paths[0]], self._tensors[path], alias):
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

    def __init__(self, plan: Plan, library: ArrayLibrary, given: dict[str, Any]) -> None:
        super().__init__(plan, library, (), given, any_spelling=True)

    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        leaves = self._plan.leaves
        needed = [path for path, x in leaves.items() if isinstance(x, TensorLeaf | NumberLeaf)]
        binding = Binding()
        binding.match(kwargs.items(), leaves, needed, lambda path: describe(leaves[path]))
        self.values, self.found = binding.values, binding.problems
        unknown = (each.path for each in self.found if each.path not in leaves)
        self._order |= dict.fromkeys(unknown, 0)  # A misspelt name explains a missing one.


def _exported_with(fact: str, expected: object) -> str:
    return f"{fact}, but the program was exported with {expected}"


def _describe_value(value: Any) -> str:
    cls = type(value)
    if cls in (tuple, list, dict):
        return f"{cls.__name__} of {len(value):,}"
    if cls is int and value.bit_length() > 256:
        return "a huge int"
    try:
        return clipped(str(ConstantLeaf.of(value)))
    except UnsupportedError:
        local = cls.__module__ in ("builtins", "__main__") or classes.is_node(value)
        return cls.__name__ if local else f"{cls.__module__}.{cls.__name__}"
