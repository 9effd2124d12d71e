"""Making calls at any sizes, with values like those of the program's example."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch.export import ExportedProgram

from exportkit._contract.check.spelling import Call
from exportkit._contract.contract import InputContract, checker_of, plan_of
from exportkit._contract.sample.assemble import assemble
from exportkit._contract.sample.calls import arranged, random_leaf, shape_at
from exportkit._contract.sample.indices import within_limits
from exportkit._contract.spec import Leaf, NumberLeaf, TensorLeaf, argument_path
from exportkit._errors import GraphError
from exportkit._symbolic.search import Sizes
from exportkit._symbolic.solve import candidate
from exportkit._torch.shapes.fake import fake_mode_of

# An additive mask blocks a position with -inf, or with a number at least this far below 0.
_BLOCKED = -1e4
# The violations which show that a contract was made for another program.
_MISFIT_CODES = ("type", "rank", "dtype")


class CallMaker:
    """Makes calls. Without an example, their values are those of `InputContract.sample`."""

    def __init__(self, program: ExportedProgram | None, contract: InputContract) -> None:
        self._plan = plan_of(contract)
        self._example: dict[str, Any] = {}
        if program is not None and program.example_inputs is not None:
            explanation = checker_of(contract).explain(*program.example_inputs)
            self._example = {
                path: x for path, x in explanation.values.items() if path in self._plan.leaves
            }
            # A narrowed contract may refuse the example's sizes, which does no harm.
            if unfit := [each for each in explanation.found if each.code in _MISFIT_CODES]:
                raise GraphError(f"the contract does not fit the program's example: {unfit[0]}")

    def example_sizes(self) -> Sizes:
        """The value of each dim in the example, or a small one if there is no example."""
        sizes: Sizes = {}
        for dim, (source, *_) in self._plan.sources.items():
            value, axis = self._example.get(source.site.path), source.site.axis
            if value is not None:
                size = value if axis is None else value.shape[axis]
                sizes[dim] = candidate(source.solution, size, sizes)
        return {dim.name: sizes.get(dim.name, dim.example or 2) for dim in self._plan.spec.dims}

    def values(self, sizes: Sizes, *, cautious: bool) -> dict[str, Any]:
        """A new value for each path; the same sizes give equal values.

        Args:
            cautious: Whether to keep close to the example, for a model that refuses random values.
                Floats then repeat the example too, and possible indices are kept in range.
                Otherwise an input with limits also gets their first and last values.
        """
        generator = torch.Generator().manual_seed(0)
        values = {
            path: self._value(path, leaf, sizes, generator, cautious)
            for path, leaf in self._plan.leaves.items()
        }
        for path, limits in self._plan.elements.items():
            values[path] = within_limits(
                values[path], limits, sizes, generator, redraw=False, with_ends=not cautious
            )
        return arranged(self._plan, sizes, values)

    def call(self, values: dict[str, Any]) -> Call:
        return assemble(self._plan.spec, values)

    def by_name(self, call: Call) -> dict[str, Any]:
        """The arguments of a call, under the names that paths begin with."""
        args, kwargs = call
        names = (each.name for each in self._plan.spec.arguments if not each.keyword)
        named = {**dict(zip(names, args, strict=True)), **kwargs}
        return {argument_path(name): value for name, value in named.items()}

    def _value(
        self, path: str, leaf: Leaf, sizes: Sizes, generator: torch.Generator, cautious: bool
    ) -> Any:
        example = self._example.get(path)
        if not isinstance(leaf, TensorLeaf):
            is_size = isinstance(leaf, NumberLeaf) and leaf.size is not None
            if example is None or is_size:
                return random_leaf(path, leaf, sizes, generator)
            return copy.deepcopy(example)
        if example is None or not _has_values(example):
            return random_leaf(path, leaf, sizes, generator)
        example, shape = example.detach().to_dense(), shape_at(leaf, sizes)
        if example.is_floating_point() or example.is_complex():
            if cautious or "mask" in path.lower() or _is_mask(example):
                return _repeated(example, shape)
            return _varied(example, shape, generator)
        if cautious and example.dtype in (torch.int32, torch.int64):
            example = self._wrapped_indices(example, sizes)
        return _repeated(example, shape)

    def _wrapped_indices(self, indices: torch.Tensor, sizes: Sizes) -> torch.Tensor:
        """Integers that fit an axis of the example, taken modulo its size if it is now smaller."""
        largest = int(indices.max())
        for path, leaf in self._plan.leaves.items():
            if isinstance(leaf, TensorLeaf) and path in self._example:
                for old, new in zip(self._example[path].shape, shape_at(leaf, sizes), strict=True):
                    if 0 < new <= largest < old:
                        indices = indices % new
        return indices


def _has_values(example: torch.Tensor) -> bool:
    return example.numel() > 0 and not example.is_meta and fake_mode_of(example) is None


def _is_mask(example: torch.Tensor) -> bool:
    """Whether a float tensor looks like a mask: it holds 0 and 1, or 0 and blocked positions."""
    if example.is_complex():
        return False
    values = example.float()
    others = values[values != 0]
    mixed = 0 < len(others) < values.numel()
    return mixed and bool((others == 1).all() or (others <= _BLOCKED).all())


def _repeated(example: torch.Tensor, shape: list[int]) -> torch.Tensor:
    """The example, cut or repeated along each axis."""
    cut = example[tuple(slice(size) for size in shape)]
    times = [-(-size // max(have, 1)) for size, have in zip(shape, cut.shape, strict=True)]
    whole = cut.repeat(times) if shape else cut
    return whole[tuple(slice(size) for size in shape)].clone(memory_format=torch.contiguous_format)


def _varied(example: torch.Tensor, shape: list[int], generator: torch.Generator) -> torch.Tensor:
    """Random values in the example's range, since repeated or constant ones would hide errors."""
    if example.is_complex():
        return torch.view_as_complex(_varied(torch.view_as_real(example), [*shape, 2], generator))
    values = example.cpu().double()
    finite = values[values.isfinite()]
    low, high = (finite.min().item(), finite.max().item()) if len(finite) else (0, 0)
    if low == high:
        low, high = (low / 2, high) if high else (0, 1)
    precision = torch.float64 if example.dtype is torch.float64 else torch.float32
    share = torch.rand(shape, generator=generator, dtype=precision, device="cpu")
    return (share * high + (1 - share) * low).to(example.dtype)
