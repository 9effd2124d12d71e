"""From the inputs on a command line to a value for each path."""

from __future__ import annotations

import ast
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from exportkit._cli.shapes import tensor_of
from exportkit._cli.tensor_files import SUFFIXES, read_tensors
from exportkit._contract.spec import ConstantLeaf, Leaf, NumberLeaf, TensorLeaf
from exportkit._errors import FormatError
from exportkit._text import listed

_WORDS = {"none": None, "null": None, "true": True, "false": False}


@dataclass
class Given:
    values: dict[str, Any] = field(default_factory=dict)
    shapes_only: set[str] = field(default_factory=set)
    """The paths whose tensors have a shape and a dtype, but no data."""


def read_inputs(words: Sequence[str], leaves: Mapping[str, Leaf]) -> Given:
    given, paths = Given(), _Paths(leaves)
    seen: set[str] = set()
    for name, value, typed in _entries(words):
        path = paths.find(name)
        if path in seen:
            raise FormatError(f"{path} is given twice")
        seen.add(path)
        leaf = leaves.get(path)
        if not typed:
            is_scalar = isinstance(leaf, NumberLeaf | ConstantLeaf) and value.ndim == 0
            given.values[path] = value.item() if is_scalar else value
        elif not (isinstance(leaf, ConstantLeaf) and value == str(leaf)):
            given.values[path] = _typed_value(name, value, leaf)
            given.shapes_only.add(path)
    return given


def _entries(words: Sequence[str]) -> Iterator[tuple[str, Any, bool]]:
    """Each name with its value, and whether that is text that was typed."""
    for word in _rejoined(words):
        name, equals, text = word.partition("=")
        path = Path(word)
        if equals and path.suffix.lower() not in SUFFIXES:
            yield name.strip(), text.strip(), True
        else:
            yield from ((name, value, False) for name, value in read_tensors(path).items())


def _rejoined(words: Sequence[str]) -> list[str]:
    """Without quotes, a shell splits `x=f32[4, 8]` and `x = 4x8` at the spaces."""
    joined: list[str] = []
    for word in words:
        last = joined[-1] if joined else ""
        is_open = last.endswith(("=", ",")) and "=" not in word
        if joined and (is_open or (word.startswith(("=", "[", "(")) and "=" not in word[1:])):
            joined[-1] += f" {word}"
        else:
            joined.append(word)
    return joined


class _Paths:
    """Finds `batch['image']` from `batch[image]`, as a shell leaves it, or from `batch.image`."""

    def __init__(self, leaves: Mapping[str, Leaf]) -> None:
        self._leaves = leaves
        self._by_steps: dict[tuple[str, ...], list[str]] = defaultdict(list)
        for path in leaves:
            self._by_steps[self._steps(path)].append(path)

    def find(self, name: str) -> str:
        if name in self._leaves:
            return name
        paths = self._by_steps.get(self._steps(name), [name])
        if len(paths) > 1:
            raise FormatError(f"{name} could be any of {listed(paths)}; write it as one of those")
        return paths[0]

    @staticmethod
    def _steps(path: str) -> tuple[str, ...]:
        return tuple(re.findall(r"""[^][./'"]+""", path))


def _typed_value(name: str, text: str, leaf: Leaf | None) -> Any:
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if isinstance(leaf, TensorLeaf):
        return tensor_of(name, text, leaf.dtype)
    try:
        return ast.literal_eval(text)
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        pass
    try:
        return tensor_of(name, text, str(torch.float32))
    except FormatError:
        return text
