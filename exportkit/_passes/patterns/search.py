"""Finding the places where a graph computes what a pattern does."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from torch.fx import Node, map_arg

from exportkit._graph.calls import op_name, tensor_of
from exportkit._graph.types.recorded import exact_type
from exportkit._graph.walk import flatten
from exportkit._passes.patterns.guesses import Guess, Guesser, Role, Surroundings, example_number
from exportkit._passes.patterns.sketch import Excerpt, Sketch
from exportkit._passes.patterns.templates import (
    Overlay,
    Setting,
    Template,
    is_idle,
    templates,
)
from exportkit._torch.shapes.environments import moved_to_mode

Bindings = dict[Node, Any]
"""The node or constant of the graph for some nodes of a sketch."""

_NODES_TO_A_SIBLING = 256  # How far a pattern's other results may lie from its inputs.


@dataclass(frozen=True)
class PatternMatch:
    """One place where a graph computes the pattern.

    Attributes:
        arguments: The node or constant for each parameter. A constant may hold nodes for sizes.
        calls: The node for each op of the pattern, in the order in which the pattern runs them.
            One node can stand for two equal ops.
        results: The node for each result.
    """

    arguments: Sequence[Any]
    calls: Sequence[Node]
    results: Sequence[Node]

    @property
    def nodes(self) -> tuple[Node, ...]:
        """The matched nodes, in the order of the graph."""
        return tuple(sorted(set(self.calls)))

    @property
    def inputs(self) -> list[Node]:
        """The nodes in the arguments, in order."""
        return [each for each in flatten(self.arguments) if isinstance(each, Node)]

    @property
    def types(self) -> Hashable:
        """A key that is equal for matches on which a function runs the same ops."""
        return _types_of(self.arguments)


class Finder:
    """Finds one pattern in one graph, which must not be edited meanwhile."""

    def __init__(self, sketch: Sketch, setting: Setting) -> None:
        self._sketch, self._setting = sketch, setting
        self._guesser = Guesser()
        # Layers repeat, so most of the work is looked up here.
        self._shapes: dict[Hashable, torch.Size | None] = {}
        self._refused_kinds: set[Hashable] = set()
        self._templates: dict[Hashable, list[Template]] = {}
        self._options: dict[Hashable, list[tuple[tuple[Guess, ...], Template]]] = {}
        self._operands: dict[Hashable, list[Bindings]] = {}

    def matches(self, node: Node) -> Iterator[PatternMatch]:
        """The matches in which `node` is the result that the pattern computes last."""
        whole = self._sketch.whole
        if is_idle(node):
            return
        last, *others = sorted(whole.results, reverse=True)
        for partial in self._solve([(last, node)], {}):
            for bound in self._with_results(others, partial):
                if all(parameter in bound for parameter in whole.operands):
                    arguments = [bound[parameter] for parameter in whole.operands]
                    yield from self._confirmed(arguments, [bound[each] for each in whole.results])

    def _solve(self, goals: list[tuple[Node, Any]], bound: Bindings) -> Iterator[Bindings]:
        """The ways to extend `bound` so that in each goal, the sketch's node is the graph's."""
        if not goals:
            yield bound
            return
        (wanted, found), *rest = goals
        if wanted in bound:
            if bound[wanted] == found:
                yield from self._solve(rest, bound)
        elif wanted not in self._sketch.steps:
            yield from self._solve(rest, {**bound, wanted: found})
        else:
            for operands in self._operands_at(self._sketch.steps[wanted], found):
                yield from self._solve([*operands.items(), *rest], {**bound, wanted: found})

    def _with_results(self, results: Sequence[Node], bound: Bindings) -> Iterator[Bindings]:
        """Find the results that the last is not computed from, such as the keys for a query."""
        missing = next((result for result in results if result not in bound), None)
        if missing is None:
            yield bound
            return
        starts = [found for found in bound.values() if tensor_of(found) is not None]
        for node in islice(_forward(starts), _NODES_TO_A_SIBLING):
            if not is_idle(node) and node not in map(bound.get, self._sketch.whole.results):
                for extended in self._solve([(missing, node)], bound):
                    yield from self._with_results(results, extended)

    def _operands_at(self, step: Excerpt, node: Node) -> list[Bindings]:
        """The operands for which the step gives `node`, as far as the example's sizes can tell."""
        if (step, node) not in self._operands:
            found = self._operands[step, node] = []
            options = [] if tensor_of(node) is None else self._options_for(step, node)
            for guesses, template in options:
                overlay = Overlay(example_number)
                if overlay.fits(template, [node]):
                    operands = self._bindings(step, guesses, overlay.slots)
                    found += [] if operands in found else [operands]
        return self._operands[step, node]

    def _bindings(
        self, step: Excerpt, guesses: Sequence[Guess], slots: dict[int, Node]
    ) -> Bindings:
        """The graph's node or constant for each operand of a step.

        An operand that is computed from types, such as `x.shape[0]`, is left out. So is a tensor
        that no op reads, as `y` is in `x.view_as(y)`.
        """
        pairs = zip(step.operands, guesses, strict=True)
        constants = {
            operand: guess.argument
            for operand, guess in pairs
            if guess.dtype is None and operand not in self._sketch.facts
        }
        return constants | {step.operands[index]: node for index, node in slots.items()}

    def _options_for(self, step: Excerpt, node: Node) -> list[tuple[tuple[Guess, ...], Template]]:
        around = self._guesser.surroundings(node)
        if (step, around) not in self._options:
            self._options[step, around] = [
                (guesses, template)
                for guesses in self._promising(step, around)
                for template in self._templates_for(step, guesses)
            ]
        return self._options[step, around]

    def _promising(self, step: Excerpt, around: Surroundings) -> Iterator[tuple[Guess, ...]]:
        """The guesses for which the step has a result of the right shape."""
        roles = list(map(self._role_of, step.operands))
        for guesses in dict.fromkeys(around.guesses(roles)):
            if all(guess.dtype is None for guess in guesses):
                # Only a factory such as `arange` is tried, as Python would compute `2 ** huge`.
                is_in_python = getattr(step.calls[0].target, "__module__", None) == "_operator"
                yield from [] if is_in_python else [guesses]
                continue
            if (step, guesses) not in self._shapes:
                self._shapes[step, guesses] = self._shape_of(step, guesses)
            if self._shapes[step, guesses] == around.result.value.shape:
                yield guesses

    def _role_of(self, operand: Node) -> Role:
        if operand in self._sketch.steps:
            return "tensor"
        return "constant" if operand in self._sketch.facts else "either"

    def _shape_of(self, step: Excerpt, guesses: Sequence[Guess]) -> torch.Size | None:
        """The shape of a step's result, or None if it fails. Meta tensors are the quickest way."""
        kinds = (step, *(guess.kind for guess in guesses))
        if kinds in self._refused_kinds:
            return None
        try:
            (result,) = step(*(_on_meta(guess.value) for guess in guesses))
        except Exception as error:
            if isinstance(error, TypeError):
                self._refused_kinds.add(kinds)
            return None
        if isinstance(result, tuple | list) and step.results[0] in self._sketch.whole.results:
            raise ValueError(
                f"pattern returns all the results of {op_name(step.calls[0])} as one. Pick each "
                "that it is to return, as in `values, indices = x.sort()`."
            )
        return result.shape if isinstance(result, torch.Tensor) else None

    def _templates_for(self, step: Excerpt, guesses: tuple[Guess, ...]) -> list[Template]:
        def fake(guess: Guess) -> Any:
            if guess.dtype is None:
                return guess.value
            layout = guess.value.shape, guess.value.stride()
            with self._setting.mode:
                return torch.empty_strided(*layout, dtype=guess.dtype, device=guess.device)

        if (step, guesses) not in self._templates:
            found = templates(step, lambda: list(map(fake, guesses)), self._setting)
            self._templates[step, guesses] = found
        return self._templates[step, guesses]

    def _confirmed(self, arguments: list[Any], results: list[Node]) -> Iterator[PatternMatch]:
        """The match, if the whole pattern gives these results for all sizes of these arguments."""
        if (key := _types_of(arguments)) not in self._templates:
            self._templates[key] = templates(
                self._sketch.whole, lambda: fake_arguments(arguments, self._setting), self._setting
            )
        slots = {index: each for index, each in enumerate(arguments) if tensor_of(each) is not None}
        for template in self._templates[key]:
            overlay = Overlay(lambda node: node.meta["val"], dict(slots))
            if overlay.fits(template, results):
                in_order = sorted(overlay.calls, key=lambda call: call.position)
                calls = [overlay.calls[call] for call in in_order]
                if set(results) <= set(calls):  # Not so for a pattern that does nothing here.
                    yield PatternMatch(arguments, calls, results)


def fake_arguments(arguments: Sequence[Any], setting: Setting) -> list[Any]:
    """The arguments, with a new fake value in the place of each node."""
    return list(map_arg(tuple(arguments), lambda n: moved_to_mode(setting.mode, n.meta["val"])))


def _types_of(arguments: Sequence[Any]) -> Hashable:
    return repr(map_arg(tuple(arguments), lambda node: {"type": exact_type(node.meta["val"])}))


def _on_meta(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.detach()  # An op such as `t_` would change the guess itself.
    return torch.device("meta") if isinstance(value, torch.device) else value


def _forward(starts: Sequence[Node]) -> Iterator[Node]:
    """These nodes and those that are computed from them, nearest first."""
    found, seen = list(starts), set(starts)
    for node in found:
        yield node
        new = [user for user in node.users if user not in seen]
        seen.update(new)
        found += new
