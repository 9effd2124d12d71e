"""What a trace took to be true of the data, and the model's own names for its parts."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import CodeType
from typing import Any

import sympy
import torch

from exportkit._draft.stack import CodePlace
from exportkit._torch.shapes.symbols import (
    SYMBOLIC,
)
from exportkit._torch.tracing.real_values import as_sympy

Names = dict[sympy.Basic, str]


@dataclass(frozen=True)
class Origin:
    """The instruction that made a data-dependent symbol, and the axis it is the size of."""

    expr: sympy.Basic
    """The number that holds the symbol. For a bool it is `Eq(symbol, 1)`."""
    code: CodeType
    offset: int
    lineno: int
    axis: int | None

    def __str__(self) -> str:
        what = "value" if self.axis is None else f"size of axis {self.axis} of the tensor"
        return f"the {what} computed at {Path(self.code.co_filename).name}:{self.lineno}"


@dataclass(frozen=True)
class Assumption:
    condition: sympy.Basic
    site: CodePlace
    names: Names
    """How the user's code can spell the parts of the condition."""
    variables: dict[str, bool]
    """For each variable that was set, whether it held a tensor."""

    @property
    def fixes_a_symbol(self) -> bool:
        condition = self.condition
        return (
            isinstance(condition, sympy.Eq) and condition.lhs.is_Symbol and condition.rhs.is_number
        )


def assumption(condition: sympy.Basic, site: CodePlace, variables: Mapping[str, Any]) -> Assumption:
    on_the_line_first = sorted(variables, key=lambda name: name not in site.shapes)
    names: Names = {}
    for variable in filter(str.isidentifier, on_the_line_first):
        for text, value in _numbers(variable, variables[variable]):
            if isinstance(value, SYMBOLIC) and as_sympy(value).free_symbols:
                names.setdefault(as_sympy(value), text)
    is_tensor = {name: isinstance(value, torch.Tensor) for name, value in variables.items()}
    return Assumption(condition, site, names, is_tensor)


def _numbers(text: str, value: Any, depth: int = 2) -> Iterator[tuple[str, Any]]:
    if isinstance(value, torch.Tensor) and not value.is_nested:
        yield from ((f"{text}.shape[{axis}]", size) for axis, size in enumerate(value.shape))
    elif isinstance(value, list | tuple) and depth:
        for index, item in enumerate(value):
            yield from _numbers(f"{text}[{index}]", item, depth - 1)
    else:
        yield text, value
