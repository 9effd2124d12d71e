"""Telling whether two wrong results, of different graphs, are wrong in the same way."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from exportkit._stored import stored
from exportkit._tensors.compare import Tolerance, compare, relative_error

# From the mildest to the worst.
_KINDS = ("value", "nan or infinity", "shape", "dtype or device", "structure")
# An error may shrink with the graph, but only to this share of what it was.
_LEAST_SHARE = 0.1
# The coarsest rounding in common use. An error of over twice this may not shrink below it.
_ROUNDING = torch.finfo(torch.bfloat16).eps


@stored
@dataclass(frozen=True)
class Symptom:
    """One way in which a result is wrong.

    Attributes:
        kind: One of `_KINDS`.
        size: For a wrong value, its error as a share of the values, from 0 to 1.
    """

    kind: str
    size: float = 0

    @property
    def least_size(self) -> float:
        """How large an error has to be to count as this one."""
        return max(self.size * _LEAST_SHARE, _ROUNDING if self.size > 2 * _ROUNDING else 0)

    def is_among(self, symptoms: Sequence[Symptom]) -> bool:
        return any(each.kind == self.kind and each.size >= self.least_size for each in symptoms)


def symptoms_of(
    actual: Sequence[Any], expected: Sequence[Any], tolerance: Tolerance
) -> list[Symptom]:
    """A symptom for each of these flat values that differs, the worst first."""
    if len(actual) != len(expected):
        return [Symptom("structure")]
    found = [
        _symptom(got, wanted, difference.error)
        for got, wanted in zip(actual, expected, strict=True)
        for difference in compare(got, wanted, tolerance)
    ]
    return sorted(found, key=lambda each: (_KINDS.index(each.kind), each.size), reverse=True)


def _symptom(got: Any, wanted: Any, error: float | None) -> Symptom:
    if error == torch.inf:
        return Symptom("nan or infinity")
    if error is not None:
        return Symptom("value", relative_error(got, wanted, error))
    if not (isinstance(got, torch.Tensor) and isinstance(wanted, torch.Tensor)):
        return Symptom("structure")
    same_type = (got.dtype, got.device) == (wanted.dtype, wanted.device)
    return Symptom("shape" if same_type else "dtype or device")
