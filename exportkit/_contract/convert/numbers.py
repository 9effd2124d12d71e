"""Making an array of one dtype from nested lists or another array, without losing a value."""

from __future__ import annotations

import numbers
import struct
import sys
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from exportkit._contract.check.arrays import IN_NUMPY
from exportkit._contract.convert.spelling import shown
from exportkit._contract.limits.ops import INTEGERS
from exportkit._errors import Violation
from exportkit._text import counted, torch_name

MAX_AXES = 32
_ROWS = {list, tuple}
_NUMBERS = {int, float, bool}
_NO_NUMBERS = {type(None), str, list, dict}


class Unconvertible(Exception):
    """A tensor of a request cannot be made. The converter adds its path."""

    def __init__(self, code: str, expected: object, actual: object, message: str) -> None:
        self._parts = code, expected, actual, message

    def at(self, path: str) -> Violation:
        code, expected, actual, message = self._parts
        return Violation(code, path, None, expected, actual, message)


def is_tensor(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def shape_of(value: Any) -> tuple[int, ...]:
    """The shape that the first item at each depth suggests. It reads no other item."""
    shape: list[int] = []
    while isinstance(value, list | tuple):
        if len(shape) == MAX_AXES:
            message = f"is nested more than {MAX_AXES} levels deep, which is the limit"
            raise Unconvertible("rank", MAX_AXES, None, message)
        shape.append(len(value))
        value = value[0] if value else 0
    if is_tensor(value) and not _is_array(value):
        message = "is a tensor whose elements cannot be read, such as a sparse or a meta one"
        raise Unconvertible("type", "a dense tensor", None, message)
    return (*shape, *(value.shape if isinstance(value, np.ndarray) or is_tensor(value) else ()))


def array_of(value: Any, shape: tuple[int, ...], dtype: str) -> NDArray[Any]:
    """A contiguous array. For a floating dtype that NumPy lacks, it is float64."""
    if is_tensor(value):
        value = value.detach()
        value = (value.double() if value.is_floating_point() else value).numpy(force=True)
    if isinstance(value, np.ma.MaskedArray) or (
        isinstance(value, np.ndarray) and value.dtype.kind == "O"
    ):
        value = value.tolist()  # A masked element becomes None.
    if not isinstance(value, np.ndarray):
        value = _from_items(_items(value, shape), shape, dtype)
    elif value.dtype.kind not in "biufc":
        raise Unconvertible("dtype", dtype, str(value.dtype), f"holds {value.dtype}, not numbers")
    return _cast(np.asarray(value), dtype)


def _items(value: Any, shape: tuple[int, ...]) -> Sequence[Any]:
    """The innermost items in order, once every row is seen to have its length."""
    rows = [value]
    for depth, size in enumerate(shape):
        if not set(map(type, rows)) <= _ROWS:
            rows = [x.tolist() if _is_array(x) and x.shape == shape[depth:] else x for x in rows]
        if not set(map(type, rows)) <= _ROWS or set(map(len, rows)) - {size}:
            _require_rows(rows, shape[:depth], size)
        rows = list(chain.from_iterable(rows))
    return rows


def _is_array(value: Any) -> bool:
    """Whether it is an array, a NumPy scalar or a tensor, with numbers that can be read."""
    if not is_tensor(value):
        return isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufcO"
    is_dense = torch_name(value.layout) == "strided" and not (value.is_nested or value.is_meta)
    dtype = torch_name(value.dtype)
    return is_dense and (dtype in IN_NUMPY or dtype.startswith(("bfloat16", "float8")))


def _require_rows(rows: list[Any], outer: tuple[int, ...], size: int) -> None:
    for index, row in enumerate(rows):
        if not isinstance(row, list | tuple) or len(row) != size:
            message = (
                f"row {_position(index, outer)} is {shown(row)}, but the first has "
                f"{counted(size, 'item')}; all rows must have one length"
            )
            raise Unconvertible("size", size, shown(row), message)


def _from_items(items: Sequence[Any], shape: tuple[int, ...], dtype: str) -> NDArray[Any]:
    is_whole = dtype == "bool" or dtype in INTEGERS
    code = "Q" if dtype == "uint64" else "q" if is_whole else "d"
    types = set(map(type, items))
    if not types.isdisjoint(_NO_NUMBERS):
        index = min(list(map(type, items)).index(each) for each in types & _NO_NUMBERS)
        raise _bad("type", _position(index, shape), items[index], "a number")
    if types <= _NUMBERS:
        with suppress(struct.error, OverflowError):
            packed_as = "d" if float in types else code
            array = np.frombuffer(
                bytearray(struct.pack(f"{len(items)}{packed_as}", *items)), packed_as
            )
            # Among floats, an int of more than 53 bits may have been rounded.
            if packed_as == code or int not in types or not (abs(array) >= 2**53).any():
                return array.reshape(shape)
    exact = [_number(item, dtype, index, shape) for index, item in enumerate(items)]
    return np.array(exact, complex if "complex" in dtype else code).reshape(shape)


def _number(item: Any, dtype: str, index: int, shape: tuple[int, ...]) -> complex:
    item = item.tolist() if _is_array(item) and not item.shape else item
    if isinstance(item, np.generic) or not isinstance(
        item, numbers.Complex if "complex" in dtype else numbers.Real
    ):
        raise _bad("type", _position(index, shape), item, "a number")
    number: Any = item
    with suppress(OverflowError, ValueError):
        if dtype != "bool" and dtype not in INTEGERS:
            return complex(number) if "complex" in dtype else float(number)
        least, most = INTEGERS.get(dtype, (0, 1))
        if int(number) == number and least <= number <= most:
            return int(number)
    raise _lossy(_position(index, shape), item, dtype)


def _cast(array: NDArray[Any], dtype: str) -> NDArray[Any]:
    target = np.dtype(dtype if dtype in IN_NUMPY else "float64")
    # An axis of size 1 may have a stride that torch refuses, even in a contiguous array.
    if array.dtype == target and not any(x < 0 or x % array.itemsize for x in array.strides):
        # NumPy has two equal dtypes for uint64, and torch takes only one of them.
        return np.require(array, requirements=["C", "A", "W"]).view(target)
    if array.dtype.kind == "c" and target.kind != "c":
        _refuse_where(array.imag != 0, array, dtype)
        array = array.real
    if target.kind in "biu" and array.dtype.kind != "b":
        _refuse_where(~_fits(array, *INTEGERS.get(dtype, (0, 1))), array, dtype)
    with np.errstate(over="ignore"):
        result: NDArray[Any] = np.array(array, target, order="C")
    if target.kind in "fc":
        _refuse_where(np.isfinite(array) & ~np.isfinite(result), array, dtype)
    return result


def _fits(array: NDArray[Any], least: int, most: int) -> Any:
    if array.dtype.kind == "f":  # `most + 1` is a power of 2, so a float holds it exactly.
        wide = array.astype(np.promote_types(array.dtype, np.float64))
        return (wide >= float(least)) & (wide < float(most + 1)) & (wide == np.trunc(wide))
    ends = np.iinfo(array.dtype)
    return (array >= max(least, ends.min)) & (array <= min(most, ends.max))


def refuse_overflow(array: NDArray[Any], is_finite: NDArray[Any], dtype: str) -> None:
    _refuse_where(np.isfinite(array) & ~is_finite, array, dtype)


def _refuse_where(bad: Any, array: NDArray[Any], dtype: str) -> None:
    if bad.any():
        position = _position(int(np.argmax(bad)), array.shape)
        raise _lossy(position, array[tuple(position)].item(), dtype)


def _lossy(position: list[int], value: object, dtype: str) -> Unconvertible:
    if dtype == "bool":
        return _bad("dtype", position, value, "true, false, 0 or 1")
    kind = "a whole number" if dtype in INTEGERS else "a number"
    return _bad("dtype", position, value, f"{kind} that {dtype} can hold")


def _bad(code: str, position: list[int], value: object, expected: str) -> Unconvertible:
    subject = f"element {position} " if position else ""
    return Unconvertible(
        code, expected, shown(value), f"{subject}is {shown(value)}, but must be {expected}"
    )


def _position(index: int, shape: tuple[int, ...]) -> list[int]:
    return [int(each) for each in np.unravel_index(index, shape)] if shape else []
