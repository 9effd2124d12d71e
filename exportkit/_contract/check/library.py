"""What a check needs to know of the library that the arrays of a call come from."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from exportkit._contract.spec import Alias, ElementLimit, TensorLeaf
from exportkit._errors import Violation


@dataclass(frozen=True)
class ArrayLibrary:
    """There are two: `tensors.TENSORS`, and `arrays.ARRAYS`, which needs no torch.

    Attributes:
        array: The class of its arrays.
        number_types: The classes that count as an `int`, a `float` and a `bool`.
        attributes: Which of `dtype`, `device` and `layout` are checked.
        value_of: The value of such an attribute, from its name and the text in a spec.
        has_strides: None if strides are never checked.
        all_within: Whether each `(array, least, greatest, limit)` keeps to its limit.
        violation: The first element of one such array that does not.
        can_stand_for: Whether a graph that reads only one of two arrays is right for both.
        filled: Makes an array for a leaf, with this shape and this value in every element.
        is_traced: Whether `torch.compile` is reading the caller, and so cannot follow a call of C.
        to_convert: The function that makes one of its arrays from another library's.
    """

    array: type
    number_types: Mapping[str, tuple[type, ...]]
    attributes: tuple[str, ...]
    value_of: Callable[[str, str], Any]
    has_strides: Callable[[Any, Sequence[int | None]], bool] | None
    all_within: Callable[..., bool]
    violation: Callable[[Any, float, float, ElementLimit], Violation | None]
    can_stand_for: Callable[[Any, Any, Alias], bool]
    filled: Callable[[TensorLeaf, Sequence[int], int], Any]
    is_traced: Callable[[], bool]
    to_convert: str
