"""How a call is checked whose arrays are NumPy's. Nothing here imports torch."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from exportkit._contract.check.library import ArrayLibrary
from exportkit._contract.elements import bad_element, stretch_of
from exportkit._contract.limits.ops import INTEGERS
from exportkit._contract.spec import Alias, ElementLimit
from exportkit._errors import UnsupportedError, Violation

IN_NUMPY = {*INTEGERS, "bool", "float16", "float32", "float64", "complex64", "complex128"}
"""The dtypes that both libraries have. Others, such as ml_dtypes, add more names to NumPy."""


def numpy_dtype(name: str) -> np.dtype[Any]:
    if name not in IN_NUMPY:
        raise UnsupportedError(f"NumPy has no {name}; export with another dtype")
    return np.dtype(name)


def _all_within(*tests: tuple[NDArray[Any], float, float, ElementLimit]) -> bool:
    for given, low, high, limit in tests:
        array = np.asarray(given)  # A masked array would hide elements that a runtime reads.
        if not limit.is_plain:
            if _violation(array, low, high, limit):
                return False
        elif _is_readable(array) and (int(array.min()) < low or int(array.max()) > high):
            return False
    return True


def _violation(
    array: NDArray[Any], low: float, high: float, limit: ElementLimit
) -> Violation | None:
    if not _is_readable(array):
        return None
    array = np.asarray(array)
    part, ends = stretch_of(array, limit), np.iinfo(array.dtype)
    bad = np.zeros(array.shape, dtype=bool)
    outside = (part < max(low, ends.min)) | (part > min(high, ends.max))
    if limit.ignore_index is not None:
        outside &= part != limit.ignore_index
    stretch_of(bad, limit)[...] = outside
    if not (is_outside := bool(bad.any())) and limit.offsets:
        flat = array.ravel()
        bad = np.concatenate([flat[:1] != 0, flat[1:] < flat[:-1]]).reshape(array.shape)
    if not bad.any():
        return None
    position = np.argwhere(bad)[0].tolist()
    return bad_element(limit, (low, high), position, int(array[tuple(position)]), is_outside)


def _is_readable(array: NDArray[Any]) -> bool:
    """An array of another dtype than the contract's is reported for that instead."""
    return array.dtype.kind in "iu" and array.size > 0


def _can_stand_for(first: NDArray[Any], second: NDArray[Any], alias: Alias) -> bool:
    if first is second or alias.mutated or first.dtype != second.dtype:
        return first is second
    return np.array_equal(first, second, equal_nan=first.dtype.kind in "fc")


ARRAYS = ArrayLibrary(
    array=np.ndarray,
    number_types={"int": (int,), "float": (float,), "bool": (bool,)},
    attributes=("dtype",),
    value_of=lambda _, name: numpy_dtype(name),
    has_strides=None,
    all_within=_all_within,
    violation=_violation,
    can_stand_for=_can_stand_for,
    filled=lambda leaf, shape, value: np.full(shape, value, leaf.dtype),
    is_traced=bool,
    to_convert="numpy.asarray",
)
