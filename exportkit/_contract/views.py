"""What a contract shows of its inputs and outputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

from exportkit._contract.elements import shown_ends
from exportkit._contract.spec import (
    ConstantLeaf,
    ElementLimit,
    Leaf,
    NumberLeaf,
    ObjectLeaf,
    TensorLeaf,
)
from exportkit._stored import stored
from exportkit._symbolic.expressions import render
from exportkit._symbolic.intervals import Interval, bounds, finite
from exportkit._text import short_type, tensor_type

if TYPE_CHECKING:
    import torch


@stored
@dataclass(frozen=True)
class TensorSpec:
    """A tensor that a program takes or returns.

    Attributes:
        dtype: Its dtype.
        device: Its device.
        layout: Its layout, such as `torch.strided` or `torch.sparse_coo`.
        shape: For each axis, a fixed size, the name of a dim, or a formula such as `"2*d"`. An
            output has `"?"` for a size that depends on the values in tensors.
        min_shape: No accepted tensor is smaller on any axis. Conditions may rule out more.
        max_shape: No accepted tensor is larger. An axis with no bound is None.
        min_value: The least value that keeps every index in range, wherever it is in the tensor.
            It is a formula if it depends on a dim, and None if nothing limits it.
        max_value: The greatest such value.
        ignore_index: A value outside those that is allowed too, as -100 is for a loss.
    """

    dtype: torch.dtype
    device: torch.device
    layout: torch.layout
    shape: tuple[int | str, ...]
    min_shape: tuple[int, ...]
    max_shape: tuple[int | None, ...]
    min_value: int | str | None = None
    max_value: int | str | None = None
    ignore_index: int | None = None

    def __str__(self) -> str:
        return tensor_type(self.dtype, self.shape)


@stored
@dataclass(frozen=True)
class NumberSpec:
    """A Python number that may differ from call to call.

    Attributes:
        type: `int`, `float` or `bool`.
        value: For an int, the name of its dim or a formula. It is None for any other number, and
            for an output that depends on the values in tensors.
    """

    type: type
    value: str | None

    def __str__(self) -> str:
        return f"{self.type.__name__} {self.value or ''}".rstrip()


@stored
@dataclass(frozen=True)
class ConstantSpec:
    """An input or output whose value the program has built in.

    Attributes:
        value: The value. A member of an enum that is not imported is shown as text.
    """

    value: object

    def __str__(self) -> str:
        return repr(self.value)


@stored
@dataclass(frozen=True)
class ObjectSpec:
    """An instance of a custom class, which the graph takes whole.

    Attributes:
        type_name: The qualified name of the class.
    """

    type_name: str

    def __str__(self) -> str:
        return short_type(self.type_name)


InputView: TypeAlias = TensorSpec | NumberSpec | ConstantSpec | ObjectSpec


def input_spec(
    leaf: Leaf, ranges: Mapping[str, Interval], elements: Sequence[ElementLimit]
) -> InputView:
    from exportkit._contract.check.matching import constant_value
    from exportkit._contract.check.tensors import NUMBER_TYPES, torch_value

    match leaf:
        case TensorLeaf():
            limits = [bounds(size, ranges) for size in leaf.shape]
            least, most = shown_ends(elements, ranges)
            ignored = {limit.ignore_index for limit in elements}
            return TensorSpec(
                torch_value("dtype", leaf.dtype),
                torch_value("device", leaf.device),
                torch_value("layout", leaf.layout),
                shape=tuple(size if isinstance(size, int) else render(size) for size in leaf.shape),
                min_shape=tuple(int(max(low, 0)) for low, _ in limits),
                max_shape=tuple(finite(high) for _, high in limits),
                min_value=least,
                max_value=most,
                ignore_index=ignored.pop() if len(ignored) == 1 else None,
            )
        case NumberLeaf():
            formula = None if leaf.size is None else render(leaf.size)
            return NumberSpec(NUMBER_TYPES[leaf.type][0], formula)
        case ConstantLeaf():
            return ConstantSpec(constant_value(leaf))
        case ObjectLeaf():
            return ObjectSpec(leaf.type)
