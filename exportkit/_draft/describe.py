"""Short descriptions of traced values, for the list of locals in a finding."""

from __future__ import annotations

from typing import Any

import torch

from exportkit._text import tensor_type
from exportkit._torch.shapes.symbols import SYMBOLIC, traced_dim_names
from exportkit._torch.tracing.real_values import as_sympy, example_number

_LONGEST_LIST = 4


def describe(value: Any) -> str | None:
    """`f32[batch=4, 8]` for a tensor, the example's value for a traced number, or else None."""
    if isinstance(value, torch.Tensor) and not value.is_nested:
        return tensor_type(value.dtype, map(_number, value.shape))
    if isinstance(value, SYMBOLIC):
        return _number(value)
    if isinstance(value, list | tuple):
        parts = [describe(item) for item in value[:_LONGEST_LIST]]
        if any(parts):
            parts += ["..."] * (len(value) > _LONGEST_LIST)
            return f"[{', '.join(part or '_' for part in parts)}]"
    return None


def _number(number: Any) -> str:
    if not isinstance(number, SYMBOLIC):
        return str(number)
    expr = as_sympy(number)
    text = "?" if (value := example_number(number)) is None else str(value)
    name = traced_dim_names(number).get(str(expr)) if isinstance(number, torch.SymInt) else None
    return f"{name}={text}" if name else text
