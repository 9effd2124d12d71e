"""Keeping the length of a recurrent layer's input dynamic.

torch (2.10 to 2.16) works out the result of `aten.lstm` and its relatives by unrolling the steps,
which fixes their number. For a dynamic length we give it the shapes alone, so the graph keeps the
one fast op. When that op is decomposed, it becomes a `scan`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.nn import functional as F

from exportkit._torch import private_names

with private_names():
    from torch._C import DispatchKey
    from torch._decomp import decomposition_table

_Cell = Callable[..., list[Tensor]]
"""From the projected input, the projected hidden state and the states, to the new states."""


def _lstm(given: Tensor, held: Tensor, hidden: Tensor, cell: Tensor) -> list[Tensor]:
    admit, keep, new, emit = (given + held).chunk(4, dim=-1)
    cell = keep.sigmoid() * cell + admit.sigmoid() * new.tanh()
    return [emit.sigmoid() * cell.tanh(), cell]


def _gru(given: Tensor, held: Tensor, hidden: Tensor) -> list[Tensor]:
    (x_reset, x_keep, x_new), (reset, keep, new) = given.chunk(3, dim=-1), held.chunk(3, dim=-1)
    new = (x_new + (x_reset + reset).sigmoid() * new).tanh()
    return [new + (x_keep + keep).sigmoid() * (hidden - new)]


_CELLS: dict[str, _Cell] = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": lambda given, held, hidden: [(given + held).tanh()],
    "rnn_relu": lambda given, held, hidden: [(given + held).relu()],
}


def keep_lengths_dynamic(model: torch.nn.Module) -> None:
    """If the model has a recurrent layer, change how the process traces one of dynamic length."""
    if any(isinstance(module, torch.nn.RNNBase) for module in model.modules()):
        _wrap_kernels()


@functools.cache
def _wrap_kernels() -> None:
    for name, cell in _CELLS.items():
        op = getattr(torch.ops.aten, name).input
        for key in (DispatchKey.CompositeImplicitAutograd, DispatchKey.Autograd):
            op.py_kernels[key] = functools.partial(_kernel, op.py_kernels[key], cell)
        op._dispatch_cache.clear()
        # Fake tensors look here when a decomposition keeps the op.
        decomposition_table[op] = functools.partial(_kernel, decomposition_table[op], cell)


def _kernel(unrolled: Callable[..., Any], cell: _Cell, *args: Any) -> Any:
    x, first, weights, has_biases, layers, dropout, train, bidirectional, batch_first = args
    length = x.shape[1 if batch_first else 0]
    if isinstance(length, int) or length.node.expr.is_number:
        return unrolled(*args)
    states, directions = [first] if isinstance(first, Tensor) else list(first), 1 + bidirectional
    x = x.transpose(0, 1) if batch_first else x
    mode: Any = get_proxy_mode()
    if mode is None or mode.pre_dispatch:
        x = x.new_empty(*x.shape[:2], directions * states[0].shape[-1])
        last = [x.new_empty(state.shape) for state in states]
    else:
        size, ends = len(weights) // (layers * directions), []
        for layer in range(layers):
            x = F.dropout(x, dropout) if train and dropout and layer else x
            results = []
            for backward in range(directions):
                at = layer * directions + backward
                own, start = weights[at * size : (at + 1) * size], [each[at] for each in states]
                *end, steps = _scan(cell, x.flip(0) if backward else x, start, own, has_biases)
                results.append(steps.flip(0) if backward else steps)
                ends.append(end)
            x = torch.cat(results, dim=-1)
        last = [torch.stack(each) for each in zip(*ends, strict=True)]
    return x.transpose(0, 1) if batch_first else x, *last


def _scan(
    cell: _Cell, x: Tensor, states: list[Tensor], weights: Sequence[Tensor], has_biases: bool
) -> Sequence[Tensor]:
    """One layer in one direction. It gives the last states, and then every hidden state."""
    count = len(states)

    def step(*operands: Tensor) -> list[Tensor]:
        old, (given, weight, *others) = operands[:count], operands[count:]
        new = cell(given, F.linear(old[0], weight, others.pop(0) if has_biases else None), *old)
        new[0] = F.linear(new[0], others[0]) if others else new[0]  # An LSTM with `proj_size`.
        return [*new, new[0].clone()]

    given = F.linear(x, weights[0], weights[2] if has_biases else None)
    # No two operands of a scan may share memory, as the weights do on a GPU.
    others = tuple(each.clone() for each in (weights[1], *weights[3 if has_biases else 2 :]))
    start = [each.clone(memory_format=torch.contiguous_format) for each in states]
    results: Sequence[Tensor] = torch.ops.higher_order.scan(step, start, [given], others)
    return results
