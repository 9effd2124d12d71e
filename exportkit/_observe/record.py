"""Keeping copies of the calls of a model, within limits."""

from __future__ import annotations

import threading
from collections.abc import Hashable
from dataclasses import dataclass
from inspect import Signature
from typing import Any

import torch

from exportkit._errors import InputError
from exportkit._export.examples import foreign_objects, independent_copy
from exportkit._program.rebuild import Example
from exportkit._pytree.signatures import names_by_position
from exportkit._tensors.compare import leaves_of_all
from exportkit._torch.trees.pytree import pytree

MAX_SHAPES = 1000
"""The most calls of distinct shapes that are remembered without their values."""


@dataclass(frozen=True)
class SeenCall:
    """One call, as it was before the model ran.

    Attributes:
        number: It was the model's call with this number, counting from 1.
        call: `(args, kwargs)`. Without `has_values` the tensors are on the meta device.
        arguments: The same values by name.
        leaves: The same values by path, with the static fields of registered classes.
        devices: The device of each tensor, by path.
        size: The bytes that its tensors took.
        label: What messages call it.
    """

    number: int
    call: Example
    has_values: bool
    arguments: dict[str, Any]
    leaves: dict[str, Any]
    devices: dict[str, torch.device]
    size: int
    label: str


class Recorder:
    """Keeps calls from any thread. It never raises into the call that it sees.

    Attributes:
        seen: The calls that are kept. Each change replaces the tuple.
        problems: Why some calls could not be kept, by their numbers.
    """

    def __init__(self, signature: Signature, max_calls: int, max_bytes: int) -> None:
        self.seen: tuple[SeenCall, ...] = ()
        self.count = 0
        self.problems: dict[int, Exception] = {}
        self._signature = signature
        self._max_calls, self._max_bytes = max_calls, max_bytes
        self._shapes: set[Hashable] = set()
        self._lock = threading.Lock()

    def add(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
        """Keep a call that is about to run, and return its number."""
        with self._lock:
            self.count += 1
            try:
                if not self.problems and len(self._shapes) < MAX_SHAPES:
                    self._keep((args, kwargs))
            except Exception as error:
                self.problems[self.count] = error
            return self.count

    def forget(self, number: int) -> None:
        """Drop a call that the model itself refused."""
        with self._lock:
            self.problems.pop(number, None)
            self.seen = tuple(each for each in self.seen if each.number != number)
            self._shapes = {_key(each.leaves) for each in self.seen}

    def _keep(self, call: Example) -> None:
        arguments = by_name(self._signature, *call)
        for _, problem in foreign_objects(arguments):
            raise InputError(f"{problem}, and then observe the model again")
        leaves = leaves_of_all(arguments)
        tensors = {path: x for path, x in leaves.items() if isinstance(x, torch.Tensor)}
        size = sum(x.numel() * x.element_size() for x in tensors.values())
        copied = [each.size for each in self.seen if each.has_values]
        shapes = _key(leaves)
        has_values = len(copied) < self._max_calls and sum(copied) + size <= self._max_bytes
        if not has_values and shapes in self._shapes:
            return
        if has_values:
            with torch.inference_mode(False):
                call = independent_copy(call)
        else:
            call = pytree.tree_map_only(torch.Tensor, lambda x: x.detach().to("meta"), call)
        self._shapes.add(shapes)
        arguments = by_name(self._signature, *call)
        devices = {path: x.device for path, x in tensors.items()}
        parts = (call, has_values, arguments, leaves_of_all(arguments), devices, size)
        self.seen += (SeenCall(self.count, *parts, label=f"call {self.count}"),)


def by_name(signature: Signature, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments under the names that the program will have."""
    names = names_by_position(signature, len(args))
    return {**dict(zip(names, args, strict=False)), **kwargs}


def _key(leaves: dict[str, Any]) -> Hashable:
    return frozenset(
        (path, (x.dtype, x.shape) if isinstance(x, torch.Tensor) else repr(x))
        for path, x in leaves.items()
    )
