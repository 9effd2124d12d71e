"""The assumptions of a draft.

An *assumption* is a condition on the values in tensors that the trace took to be true because it is
true of the example. It is written in *data-dependent symbols*, which torch makes for the numbers
that are known only when the program runs, such as the result of `.item()`.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import sympy
import torch

from exportkit._draft.places import CodePlace
from exportkit._draft.source import Instruction
from exportkit._torch.shapes.symbols import SYMBOLIC
from exportkit._torch.tracing.real_values import as_sympy

Names = dict[sympy.Basic, str]
"""How the model's code can write each symbolic expression, such as `kept.shape[0]`."""


@dataclass(frozen=True)
class Origin:
    """Where a data-dependent symbol came from.

    Attributes:
        expr: The number that the op gave. It is the symbol, or `Eq(symbol, 1)` for a bool.
        instruction: The model's instruction that called the op.
        axis: The axis of the op's result that has this size, or None if the number is no size.
    """

    expr: sympy.Basic
    instruction: Instruction
    axis: int | None

    def __str__(self) -> str:
        what = "value" if self.axis is None else f"size of axis {self.axis} of the tensor"
        filename = Path(self.instruction.code.co_filename).name
        return f"the {what} computed at {filename}:{self.instruction.lineno}"


@dataclass(frozen=True)
class Assumption:
    condition: sympy.Basic
    place: CodePlace
    names: Names

    @property
    def is_named(self) -> bool:
        """Whether the model has a variable for some number in the condition."""
        return any(self.condition.has(expr) for expr in self.names)

    @property
    def fixes_a_symbol(self) -> bool:
        """Whether the condition is of the form `n == 4`."""
        condition = self.condition
        return (
            isinstance(condition, sympy.Eq) and condition.lhs.is_Symbol and condition.rhs.is_number
        )


def assumption(
    condition: sympy.Basic, place: CodePlace, variables: Mapping[str, Any]
) -> Assumption:
    """Record a condition, with the names that the local `variables` give to symbolic numbers."""
    on_the_line_first = sorted(variables, key=lambda name: name not in place.shapes)
    names: Names = {}
    for variable in filter(str.isidentifier, on_the_line_first):
        for text, value in _numbers(variable, variables[variable]):
            if isinstance(value, SYMBOLIC) and as_sympy(value).free_symbols:
                names.setdefault(as_sympy(value), text)
    return Assumption(condition, place, names)


def _numbers(text: str, value: Any, depth: int = 2) -> Iterator[tuple[str, Any]]:
    """The sizes or items in the value of the expression `text`, each with its own expression."""
    if isinstance(value, torch.Tensor) and not value.is_nested:
        yield from ((f"{text}.shape[{axis}]", size) for axis, size in enumerate(value.shape))
    elif isinstance(value, list | tuple) and depth:
        for index, item in enumerate(value):
            yield from _numbers(f"{text}[{index}]", item, depth - 1)
    else:
        yield text, value
