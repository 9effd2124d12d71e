"""What stages and parts have in common: they are programs that take another's inner values."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import chain
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from exportkit._graph.calls import is_number
from exportkit._graph.types.recorded import symbolic_values
from exportkit._tensors.strides import axis_order
from exportkit._torch.shapes.fake import FakeTensorMode, fake_mode_of, unset_fake_temporarily
from exportkit._torch.shapes.symbols import expression, typical_size
from exportkit._torch.trees.pytree import pytree

Sizes = dict[Any, int | torch.SymInt]
"""Sizes by their sympy expressions."""


def sizes_in(node: Node) -> Sizes:
    """The symbolic sizes of a node's tensor, or its own value if that is a symbolic int."""
    values = (value for value in symbolic_values(node) if isinstance(value, torch.SymInt))
    return {expression(value): value for value in values if expression(value).free_symbols}


def constant_of(node: Node) -> Any:
    """The value of a node if it is the same in every call, or else the node itself."""
    value = node.meta.get("val", node)
    if isinstance(value, torch.SymInt) and not sizes_in(node):
        return int(expression(value))
    return value if isinstance(value, int | float | str | None) else node


def adding_no_guards(mode: FakeTensorMode) -> AbstractContextManager[Any]:
    """Keep new nodes from adding guards to the shape environment of the user's program."""
    return nullcontext() if mode.shape_env is None else mode.shape_env.suppress_guards()


def example_like(value: torch.Tensor, program: ExportedProgram) -> torch.Tensor:
    """An example input of this type, filled with zeros.

    On an accelerator it is fake, unless a real tensor of the program shows that the device exists.
    """
    with _mode_for(value.device, program) or unset_fake_temporarily():
        return dense_like(value, list(map(typical_size, value.shape))).zero_()


def dense_like(value: torch.Tensor, shape: Sequence[int | torch.SymInt]) -> torch.Tensor:
    """A new tensor without gaps, whose axes lie in memory in the same order as those of `value`."""
    order = axis_order(value) or tuple(range(value.dim()))
    return torch.empty_permuted(kept_sizes(shape), order, dtype=value.dtype, device=value.device)


def kept_sizes(shape: Sequence[int | torch.SymInt]) -> list[int | torch.SymInt]:
    """The sizes for a new tensor, each with the one of two equal symbols that torch has kept.

    Arithmetic picks that symbol, so the new strides have it. If a size had the other one, a later
    trace would read that size with `sym_stride`, which ONNX lacks.
    """
    return [size * 1 for size in shape]


def widen_new_ranges_(
    piece: ExportedProgram, source: ExportedProgram, inputs: Sequence[Node]
) -> None:
    """Drop the lower bound of each size of the inputs that `source` has no range for.

    torch derives bounds as if no size could be 1, such as `a*b >= 4`. They would refuse calls that
    the whole program takes.
    """
    ranges = piece.range_constraints
    axes = {size for node in inputs if not is_number(node) for size in sizes_in(node)}
    for size in {size for node in inputs for size in sizes_in(node)}:
        if size not in source.range_constraints:
            kind = type(ranges[size])
            ranges[size] = kind(0, ranges[size].upper) if size in axes else kind.unknown_int()


def _mode_for(device: torch.device, program: ExportedProgram) -> FakeTensorMode | None:
    """The mode in which to make a tensor on this device, or None if it can be a real one."""
    if device.type in ("cpu", "meta"):
        return None
    held = program.state_dict.values(), program.constants.values()
    mode = None
    for value in chain(pytree.tree_leaves(program.example_inputs), *held):
        if isinstance(value, torch.Tensor) and value.device == device:
            if fake_mode_of(value) is None:
                return None
            mode = mode or fake_mode_of(value)
    return mode or FakeTensorMode()
