"""The steps of `convert`: walk the request, check its sizes, make the tensors, check the call."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

from exportkit._contract.check.arrays import ARRAYS, IN_NUMPY, numpy_dtype
from exportkit._contract.check.checker import Checker
from exportkit._contract.check.explain_sizes import explain_sizes, read_dims
from exportkit._contract.check.generate import generate_check
from exportkit._contract.check.spelling import Call
from exportkit._contract.convert.numbers import (
    Unconvertible,
    array_of,
    is_tensor,
    refuse_overflow,
    shape_of,
)
from exportkit._contract.convert.spelling import shown
from exportkit._contract.convert.walk import RequestWalk
from exportkit._contract.plan import Plan
from exportkit._contract.sample.assemble import assemble
from exportkit._contract.spec import ConstantLeaf, NamedArgument, NumberLeaf, TensorLeaf
from exportkit._contract.text import describe, report
from exportkit._errors import FormatError, InputError, UnsupportedError, Violation
from exportkit._formats import constants
from exportkit._symbolic.expressions import UNDEFINED, Expr, evaluate
from exportkit._text import counted, error_summary

MAX_ELEMENTS = 2**26
"""The most elements in all the tensors of one request. Empty rows count as one each."""

_SMALL = 2**16
"""If the sizes are refused, only a tensor of at most this many elements is searched for more."""


class _Shaped(NamedTuple):
    """Stands for a tensor that has not been made."""

    shape: tuple[int, ...]


def _violation(array: Any, *limit: Any) -> Violation | None:
    if isinstance(array, _Shaped):
        return None
    return ARRAYS.violation(array.numpy(force=True) if is_tensor(array) else array, *limit)


_SHAPES = replace(ARRAYS, array=_Shaped, attributes=(), violation=_violation)


class Converter:
    """Converts requests for one contract, with `values=True`."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan = Plan(replace(plan.spec, values=True))
        for path, leaf in plan.leaves.items():
            try:
                constants.decode(json.loads(leaf.text) if isinstance(leaf, ConstantLeaf) else None)
            except FormatError as error:
                raise UnsupportedError(f"cannot make {path}: {error}") from None
        self._sized = {
            x: y for x, y in plan.leaves.items() if isinstance(y, TensorLeaf | NumberLeaf)
        }
        self._tensors = {x: leaf for x, leaf in self._sized.items() if isinstance(leaf, TensorLeaf)}
        flat = (NamedArgument(f"a{i}", False, leaf) for i, leaf in enumerate(self._sized.values()))
        sizes_only = replace(plan.held, arguments=tuple(flat), elements=(), aliases=())
        self._accept_sizes = generate_check(Plan(sizes_only), _SHAPES)

    def convert(self, request: object, drops_extra: bool, to_torch: bool) -> Call:
        checker = self._for_tensors if to_torch else self._for_arrays
        walk = RequestWalk(self._plan.spec, request, drops_extra)
        values, found = walk.values, walk.violations
        sized = self._shapes(values, found)
        complete = len(sized) == len(self._sized)
        fits = complete and self._accept_sizes(tuple(sized.values()), {}) is not None
        fits = self._is_within_limit(sized, found) and (fits or not self._explained(sized))
        for path, leaf in self._tensors.items():
            if path in sized and (fits or _count(sized[path].shape) <= _SMALL):
                try:
                    made = self._made(values[path], sized[path].shape, leaf, to_torch)
                except Unconvertible as error:
                    found.append(error.at(path))
                else:
                    values[path] = sized[path] = made
        if found or not fits:
            order = {path: place for place, path in enumerate(self._plan.leaves)}
            found += self._explained(sized)
            found.sort(key=lambda violation: order.get(violation.path, -1))
            raise InputError(report(found, {}), found)
        if to_torch:
            values |= {x: values[x].to(to) for x, to in self._devices if values[x].device != to}
            if self._plan.spec.strict:
                self._give_strides_(values, read_dims(self._plan, sized))
        call = assemble(self._plan.spec, values)
        return call if checker.accept(*call) is not None else checker.bind(*call)

    def _shapes(self, values: Mapping[str, Any], found: list[Violation]) -> dict[str, Any]:
        """Each dynamic number, and a stand-in for each tensor of the right rank."""
        sized = {}
        for path, leaf in self._sized.items():
            if path in values:
                try:
                    is_number = isinstance(leaf, NumberLeaf)
                    sized[path] = values[path] if is_number else self._shape(values[path], path)
                except Unconvertible as error:
                    found.append(error.at(path))
        if empty := [
            x for x in self._tensors if x in sized and self._is_cut_short(x, sized[x].shape)
        ]:
            self._complete_(empty, sized)
        return sized

    def _is_cut_short(self, path: str, shape: tuple[int, ...]) -> bool:
        """An empty list has no row that shows the later sizes."""
        return shape[-1:] == (0,) and len(shape) < len(self._tensors[path].shape)

    def _complete_(self, paths: list[str], sized: dict[str, Any]) -> None:
        """Give these tensors later sizes that fit the rest of the request."""
        known: dict[str, int] = {}
        for site in self._plan.sites:
            if isinstance(site.size, str) and site.path in sized:
                given = (
                    [sized[site.path]] if site.axis is None else sized[site.path].shape[site.axis :]
                )
                known = dict(zip([site.size], given, strict=False)) | known
        try:
            sizes = self._plan.search.pick(known, lambda: 0, start=1)
        except InputError:  # The check of the sizes will say why.
            sizes = self._plan.search.pick({}, lambda: 0, start=1) | known
        for path in paths:
            later = self._tensors[path].shape[len(sized[path].shape) :]
            sized[path] = _Shaped((*sized[path].shape, *(_size_at(x, sizes) for x in later)))

    def _shape(self, value: Any, path: str) -> _Shaped:
        leaf, shape = self._tensors[path], shape_of(value)
        is_empty_list = isinstance(value, list | tuple) and self._is_cut_short(path, shape)
        if len(shape) != len(leaf.shape) and not is_empty_list:
            got = counted(len(shape), "axis", "axes") if shape else shown(value)
            message = f"expected {describe(leaf)}, got {got}"
            raise Unconvertible("rank", len(leaf.shape), len(shape), message)
        return _Shaped(shape)

    def _is_within_limit(self, sized: Mapping[str, Any], found: list[Violation]) -> bool:
        counts = {path: _count(x.shape) for path, x in sized.items() if path in self._tensors}
        if (total := sum(counts.values())) > MAX_ELEMENTS:
            message = f"the request has {total:,} elements, but the limit is {MAX_ELEMENTS:,}"
            largest = max(counts, key=counts.__getitem__)
            found.append(Violation("size", largest, None, MAX_ELEMENTS, total, message))
        return total <= MAX_ELEMENTS

    def _explained(self, sized: Mapping[str, Any]) -> list[Violation]:
        found, _ = explain_sizes(self._plan, _SHAPES, sized)
        return [each for each in found if each.code not in self._plan.spec.ignore]

    def _made(self, value: Any, shape: tuple[int, ...], leaf: TensorLeaf, to_torch: bool) -> Any:
        if not to_torch:
            numpy_dtype(leaf.dtype)
            return array_of(value, shape, leaf.dtype)
        import torch

        dtype = self._dtypes[leaf.dtype]
        if not (is_tensor(value) and value.dtype is dtype):
            array = array_of(value, shape, leaf.dtype)
            if leaf.dtype not in (*IN_NUMPY, "bfloat16"):  # A cast to float8 may saturate.
                message = f"must be a tensor of {leaf.dtype}, since no other is converted to that"
                raise Unconvertible("dtype", leaf.dtype, None, message)
            value = torch.from_numpy(array)
            if value.dtype is not dtype:
                value = value.to(dtype)
                refuse_overflow(array, value.double().isfinite().numpy(), leaf.dtype)
        return value

    def _give_strides_(self, values: dict[str, Any], sizes: Mapping[str, int]) -> None:
        """The order of the example's axes in memory, which a strict contract asks for."""
        from exportkit._tensors.strides import in_order

        for path, leaf in self._tensors.items():
            strides = [math.inf if x is None else evaluate(x, sizes) for x in leaf.strides]
            order = sorted(range(len(strides)), key=strides.__getitem__, reverse=True)
            values[path] = in_order(values[path], tuple(order))

    @cached_property
    def _dtypes(self) -> dict[str, Any]:
        from exportkit._contract.check.tensors import torch_value

        return {x.dtype: torch_value("dtype", x.dtype) for x in self._tensors.values()}

    @cached_property
    def _devices(self) -> list[tuple[str, Any]]:
        """The path and the device of each tensor. If the contract ignores devices, none moves."""
        if "device" in self._plan.spec.ignore:
            return []
        return [(path, _usable_device(leaf.device)) for path, leaf in self._tensors.items()]

    @cached_property
    def _for_arrays(self) -> Checker:
        return Checker(self._plan, ARRAYS)

    @cached_property
    def _for_tensors(self) -> Checker:
        from exportkit._contract.check.tensors import TENSORS

        return Checker(self._plan, TENSORS)


def _size_at(formula: Expr, sizes: Mapping[str, int]) -> int:
    try:
        return max(int(evaluate(formula, sizes)), 0)
    except UNDEFINED:  # The check of the sizes will refuse the request.
        return 0


def _usable_device(name: str) -> Any:
    import torch

    try:
        return torch.empty(0, device=name).device
    except (AssertionError, ImportError, RuntimeError) as error:
        raise UnsupportedError(
            f"cannot make tensors on {name} here ({error_summary(error)}); convert with "
            'to="numpy", or make the contract with ignore=["device"]'
        ) from None


def _count(shape: tuple[int, ...]) -> int:
    return math.prod(size or 1 for size in shape)
