"""What one call of an op costs, found by running it on fake tensors."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Node, map_arg

from exportkit._graph.types.fake_calls import autocast_to
from exportkit._graph.walk import flatten, unwrap_call
from exportkit._summarize.sizes import ConcreteSizes
from exportkit._torch.interception import intercepting
from exportkit._torch.operators import flop_formula, higher_order_name, schema_of
from exportkit._torch.shapes.fake import FakeTensorMode
from exportkit._torch.spellings import CPU_ATTENTION
from exportkit._torch.storage import storage_key


@dataclass
class CallCost:
    """What a fake run of one call showed.

    Attributes:
        flops: The sum of torch's formulas over the kernels that it ran, or None if none has one.
        attention_flops: What its fused attention for the CPU would add, if that had a formula.
        views: For the position of each result that is no new memory, the input whose memory it is.
    """

    flops: int | None = None
    attention_flops: int = 0
    views: dict[int, Node] = field(default_factory=dict)


class FakeRuns:
    """Runs calls on fake tensors that have the recorded types of their inputs, at given sizes."""

    def __init__(self, sizes: ConcreteSizes) -> None:
        self._sizes = sizes
        self._mode = FakeTensorMode()

    def cost_of(self, node: Node) -> CallCost | None:
        """None if the op cannot run on fake tensors. Raises `UnknownSize`."""
        function, args = unwrap_call(node)
        if higher_order_name(function) == "flex_attention":
            query, key, value = (self._fake(each.meta["val"]) for each in args[:3])
            return CallCost(_attention_flops(query, key, value))
        if schema_of(function) is None:
            return None
        fakes = {each: self._fake(each.meta.get("val")) for each in node.all_input_nodes}
        operands = {
            storage_key(fake): each for each, fake in fakes.items() if torch.is_tensor(fake)
        }
        cost = CallCost()

        def count(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
            result = op(*args, **kwargs)
            if formula := flop_formula(op):
                cost.flops = (cost.flops or 0) + formula(*args, **kwargs, out_val=result)
            elif (schema := schema_of(op)) and schema.name == CPU_ATTENTION:
                cost.attention_flops += _attention_flops(*args[:3])
            return result

        args, kwargs = map_arg((args, node.kwargs), fakes.__getitem__)
        try:
            with self._mode, torch.no_grad(), _autocast_of(node), intercepting(count):
                results = flatten(function(*args, **kwargs))
        except Exception:  # A fake kernel may raise anything, such as when it needs real values.
            return None
        first = len(flatten(node.meta.get("val"))) - len(results)  # A token may come before them.
        for index, result in enumerate(results, max(first, 0)):
            if torch.is_tensor(result) and storage_key(result) in operands:
                cost.views[index] = operands[storage_key(result)]
        return cost

    def bytes_of(self, value: Any) -> int:
        """The memory of a new tensor of this recorded type. Raises `UnknownSize`."""
        if not isinstance(value, torch.Tensor):
            return 0
        return math.prod(self._sizes.numbers(value.shape)) * value.dtype.itemsize

    def _fake(self, value: Any) -> Any:
        if isinstance(value, tuple | list):
            return [self._fake(item) for item in value]
        if not isinstance(value, torch.Tensor):
            return self._sizes.number(value)
        shape = self._sizes.numbers(value.shape)
        with self._mode:
            if value.layout is not torch.strided:
                return torch.empty(shape, dtype=value.dtype, device=value.device)
            strides = self._sizes.strides(value, shape)
            return torch.empty_strided(shape, strides, dtype=value.dtype, device=value.device)


def _autocast_of(node: Node) -> Any:
    """The mode that a call needs if its operands have mixed precisions."""
    results = [value for value in flatten(node.meta.get("val")) if torch.is_tensor(value)]
    return autocast_to(results[0]) if results else nullcontext()


def _attention_flops(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> int:
    """Two matrix products: queries with keys, and the scores with values."""
    scores = math.prod(query.shape[:-1]) * key.shape[-2]
    return 2 * scores * (query.shape[-1] + value.shape[-1])
