"""A traced value in a few characters."""

from __future__ import annotations

import re
from typing import Any

import torch

from exportkit._torch.shapes.symbols import traced_dim_names
from exportkit._torch.tracing.real_values import SYMBOLIC, example_value, expression

_LONGEST_LIST = 4


def describe(value: Any) -> str | None:
    """`f32[batch=4, 8]` for a tensor, and its example value for a traced number."""
    if isinstance(value, torch.Tensor) and not value.is_nested:
        dtype = re.sub(r"(f|i|c)(?:loat|nt|omplex)", r"\1", str(value.dtype).removeprefix("torch."))
        return f"{dtype}[{', '.join(map(_number, value.shape))}]"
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
    expr = expression(number)
    value = example_value(number.node.shape_env, expr)
    text = "?" if value.free_symbols else str(number.node.pytype(value))
    name = traced_dim_names(number).get(str(expr)) if isinstance(number, torch.SymInt) else None
    return f"{name}={text}" if name else text
