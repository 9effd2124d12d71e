"""Guessing the arguments with which one call of a pattern could have made a given node.

The guesses are the types of the tensors just before that node, and the constants that those nodes
were given. A guess is only where tracing starts, so a bad one costs time and never makes a match.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, combinations, islice, product
from typing import Any, Literal

import torch
from torch.fx import Node, map_arg

from exportkit._graph.calls import aten_name, is_number, tensor_of
from exportkit._graph.walk import arguments_of, flatten
from exportkit._passes.patterns.templates import is_idle
from exportkit._torch.origins import called_function, from_one_call
from exportkit._torch.shapes.symbols import example_of, typical_size

Role = Literal["tensor", "constant", "either"]
"""What an operand of a call can be. A parameter of the pattern can be either."""

_NEARBY_NODES = 48  # Decomposed, the largest ops have about 30 nodes.
_INDEXING = {"slice", "select", "unsqueeze", "index", "alias", "to"}
_TRIES = 700  # How many combinations of nearby values each round of guesses has at most.


@dataclass(frozen=True, eq=False)
class Guess:
    """A tensor type or a constant, with each dynamic size as it was in the example.

    Equal guesses are one object, so that tuples of them hash quickly.

    Attributes:
        value: The constant, or a meta tensor with the sizes and strides.
        dtype: The dtype of a tensor, or None for a constant.
        device: The device of a tensor.
        argument: The constant as the graph has it, with a node for each dynamic size.
    """

    value: Any
    dtype: torch.dtype | None = None
    device: torch.device | None = None
    argument: Any = None

    @cached_property
    def kind(self) -> str:
        """All that torch looks at when it picks an overload, or raises `TypeError` for none."""
        if self.dtype is not None:
            return f"{self.dtype} {self.value.dim() == 0}"
        return f"{type(self.value)} {list(map(type, flatten(self.value)))}"


@dataclass(frozen=True)
class Surroundings:
    """The types and constants near one node. They are equal in each copy of a repeated layer.

    Attributes:
        result: The node's own type.
        own: The arguments of its op, in order.
        spread: The same, with the items of each list in its place.
        tensors: The types of the nodes before it, nearest first.
        constants: The other arguments of those nodes, nearest first.
    """

    result: Guess
    own: tuple[Guess, ...]
    spread: tuple[Guess, ...]
    tensors: tuple[Guess, ...]
    constants: tuple[Guess, ...]

    def guesses(self, roles: Sequence[Role]) -> Iterator[tuple[Guess, ...]]:
        """Tuples with a guess for each operand, of which some may be repeated."""
        for arguments in (self.own, self.spread):
            chosen = islice(combinations(arguments, len(roles)), _TRIES)
            yield from (each for each in chosen if all(map(_suits, each, roles)))
        pools = {"tensor": self.tensors, "constant": self.constants, "either": self.tensors}
        yield from islice(_nearest_first([pools[role] for role in roles]), _TRIES)
        if "either" in roles:
            pairs = zip(self.tensors, self.constants, strict=False)
            mixed = chain(*pairs, self.tensors, self.constants)
            pools["either"] = tuple(dict.fromkeys(mixed))
            yield from islice(_nearest_first([pools[role] for role in roles]), 2 * _TRIES)


class Guesser:
    """Finds the surroundings of the nodes of one graph."""

    def __init__(self) -> None:
        self._guesses: dict[Any, Guess] = {}
        self._arguments: dict[Node, tuple[tuple[Guess, ...], tuple[Guess, ...]]] = {}
        self._types: dict[Node, Guess] = {}

    def surroundings(self, node: Node) -> Surroundings:
        """The surroundings of a node that gives a tensor."""
        nearby = list(islice(_backward(node), _NEARBY_NODES))
        result = self._guess(node)
        found = chain.from_iterable(chain(*self._arguments_of(each)) for each in nearby)
        unique = dict.fromkeys((self._guess(None), *found, result, self._guess(result.dtype)))
        call = node.all_input_nodes[0] if node.target is operator.getitem else node
        return Surroundings(
            result,
            *self._arguments_of(call),
            tensors=tuple(guess for guess in unique if guess.dtype is not None),
            constants=tuple(guess for guess in unique if guess.dtype is None),
        )

    def _arguments_of(self, node: Node) -> tuple[tuple[Guess, ...], tuple[Guess, ...]]:
        if node not in self._arguments:
            given = list(arguments_of(node).values())
            whole = (flatten(x) if any(map(_is_tensor, flatten(x))) else [x] for x in given)
            own, spread = (
                tuple(self._guess(x) for x in arguments if _can_guess(x))
                for arguments in (chain.from_iterable(whole), flatten(given))
            )
            self._arguments[node] = own, spread
        return self._arguments[node]

    def _guess(self, argument: Any) -> Guess:
        if (value := tensor_of(argument)) is None:
            key: Any = repr(argument)
            if key not in self._guesses:
                self._guesses[key] = Guess(map_arg(argument, example_number), argument=argument)
            return self._guesses[key]
        if argument not in self._types:
            layout = tuple(tuple(map(typical_size, each)) for each in (value.shape, value.stride()))
            if (key := (layout, value.dtype, value.device)) not in self._guesses:
                # Under autocast, an op takes a mix of floating dtypes that it would refuse here.
                dtype = torch.float32 if value.is_floating_point() else value.dtype
                meta = torch.empty_strided(*layout, dtype=dtype, device="meta")
                self._guesses[key] = Guess(meta, value.dtype, value.device)
            self._types[argument] = self._guesses[key]
        return self._types[argument]


def _is_tensor(argument: Any) -> bool:
    return tensor_of(argument) is not None


def example_number(node: Node) -> Any:
    """A number as it was in the example, or a plausible one if it is read from data."""
    value = node.meta["val"]
    return typical_size(value) if example_of(value) is None else example_of(value)


def _can_guess(argument: Any) -> bool:
    nodes = (each for each in flatten(argument) if isinstance(each, Node))
    return tensor_of(argument) is not None or all(map(is_number, nodes))


def _suits(guess: Guess, role: Role) -> bool:
    return role == "either" or (role == "constant") == (guess.dtype is None)


def _backward(start: Node) -> Iterator[Node]:
    """The node and those before it that may come from the same Python call, nearest first."""
    found = [start]
    for node in found:
        yield node
        sources = (each for each in node.all_input_nodes if each not in found)
        found += [each for each in sources if not is_number(each) and _may_join(each, node)]


def _may_join(source: Node, user: Node) -> bool:
    """Whether two nodes may come from one Python call, as the ops of `x[0, None]` do.

    They may unless export has recorded that they come from two different calls.
    """
    if source.op != "call_function":
        return False
    is_index = {aten_name(source), aten_name(user)} <= _INDEXING
    is_unknown = not (called_function(source) and called_function(user))
    return is_index or is_unknown or is_idle(source) or from_one_call(source, user)


def _nearest_first(pools: Sequence[Sequence[Guess]]) -> Iterator[tuple[Guess, ...]]:
    """The product of the pools. All the tuples of their first n items come before any other."""
    for depth in range(max(map(len, pools), default=0)):
        for at in range(len(pools)):
            before = (pool[:depth] for pool in pools[:at])
            after = (pool[: depth + 1] for pool in pools[at + 1 :])
            yield from product(*before, pools[at][depth : depth + 1], *after)
