"""What a contract shows of its inputs and dims."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

from exportkit._inputs.expressions import render
from exportkit._inputs.intervals import Interval, bounds, finite
from exportkit._inputs.spec import Constant, Leaf, Number, Object, Tensor
from exportkit._inputs.text import describe_range, short_type, tensor_type

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class DimRange:
    """The values that a dynamic dim may take, both ends included.

    Attributes:
        name: The name of the `Dim`, or torch's symbol (`s77`) for one that has none.
        min: None only for a dynamic int that has no lower bound.
        max: None when there is no upper bound.
    """

    name: str
    min: int | None
    max: int | None

    def __str__(self) -> str:
        low = -math.inf if self.min is None else self.min
        return f"{self.name}: {describe_range((low, math.inf if self.max is None else self.max))}"


@dataclass(frozen=True)
class TensorSpec:
    """A tensor input.

    Attributes:
        dtype: Its dtype.
        device: Its device.
        layout: Its layout, such as `torch.strided` or `torch.sparse_coo`.
        shape: For each axis, a fixed size, the name of a dim, or a formula such as `"2*d"`.
        min_shape: No accepted tensor is smaller on any axis. Conditions may rule out more.
        max_shape: No accepted tensor is larger. An axis with no bound is None.
    """

    dtype: torch.dtype
    device: torch.device
    layout: torch.layout
    shape: tuple[int | str, ...]
    min_shape: tuple[int, ...]
    max_shape: tuple[int | None, ...]

    def __str__(self) -> str:
        return tensor_type(str(self.dtype).removeprefix("torch."), self.shape)


@dataclass(frozen=True)
class NumberSpec:
    """A Python number that may differ from call to call.

    Attributes:
        type: `int`, `float` or `bool`.
        value: For an int, the name of its dim or a formula; otherwise None.
    """

    type: type
    value: str | None

    def __str__(self) -> str:
        return f"{self.type.__name__} {self.value or ''}".rstrip()


@dataclass(frozen=True)
class ConstantSpec:
    """An input whose value the program has built in.

    Attributes:
        value: The value. A member of an enum that is not imported is shown as text.
    """

    value: object

    def __str__(self) -> str:
        return repr(self.value)


@dataclass(frozen=True)
class ObjectSpec:
    """An instance of a custom class, which the graph takes whole.

    Attributes:
        type_name: The qualified name of the class.
    """

    type_name: str

    def __str__(self) -> str:
        return short_type(self.type_name)


InputSpec: TypeAlias = TensorSpec | NumberSpec | ConstantSpec | ObjectSpec


def dim_range(name: str, limits: Interval) -> DimRange:
    return DimRange(name, *map(finite, limits))


def input_spec(leaf: Leaf, ranges: Mapping[str, Interval]) -> InputSpec:
    from exportkit._inputs.values import NUMBER_TYPES, torch_value, value_of  # These need torch.

    match leaf:
        case Tensor():
            limits = [bounds(size, ranges) for size in leaf.shape]
            return TensorSpec(
                torch_value("dtype", leaf.dtype),
                torch_value("device", leaf.device),
                torch_value("layout", leaf.layout),
                shape=tuple(size if isinstance(size, int) else render(size) for size in leaf.shape),
                min_shape=tuple(int(max(low, 0)) for low, _ in limits),
                max_shape=tuple(finite(high) for _, high in limits),
            )
        case Number():
            formula = None if leaf.size is None else render(leaf.size)
            return NumberSpec(NUMBER_TYPES[leaf.type][0], formula)
        case Constant():
            return ConstantSpec(value_of(leaf))
        case Object():
            return ObjectSpec(leaf.type)
