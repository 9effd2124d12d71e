"""Steering the random numbers of a run, so that a random model can be compared exactly.

A draw is one call of an op that advances a default generator. Under one seed, a model and its
program usually get the same numbers. That ends when a pass drops an unused draw, changes a memory
layout or swaps one kernel for another. To align two runs is to seed each draw by its position among
the draws that are used, which gives both runs the same numbers even then.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary

import torch

from exportkit._torch.generators import generator_states, has_drawn_since, seed_generators
from exportkit._torch.operators import Schema, schema_of
from exportkit._torch.storage import storages_of
from exportkit._torch.trees.pytree import pytree

_aten = torch.ops.aten
# Each run has a block of this many seeds. Used draws take them from its start, others from its end.
_SEEDS_PER_RUN = 2**20


@dataclass(frozen=True)
class Steering:
    """What to do to the draws of a run.

    Attributes:
        align: Seed each draw by its position, and fill its result as if it were contiguous.
        keep_all: Make every dropout keep all its elements, so that it cannot hide a wrong one.
        unused: The indices of the draws that no result depends on. Aligning skips them.
    """

    align: bool = False
    keep_all: bool = False
    unused: frozenset[int] = frozenset()


class Draws:
    """Runs each op of one run, steers its draws, and tracks which draws each tensor depends on.

    No two draws of a run get the same seed. So a mistake about which are unused can make two runs
    differ, but cannot make them agree. Make this just before the run, after seeding the generators.

    Attributes:
        masks: The indices of the draws that were dropout masks.
    """

    def __init__(self, steering: Steering, seed: int) -> None:
        self.masks: set[int] = set()
        self._steering = steering
        self._first_seed = seed * _SEEDS_PER_RUN
        self._draw_count = 0
        self._used_count = 0
        # The draws that each storage depends on, as an int with a bit for each draw.
        self._sources: WeakKeyDictionary[torch.UntypedStorage, int] = WeakKeyDictionary()
        self._in_python = 0  # The draws behind the numbers that Python has read from tensors.
        self._states_after_last_draw = generator_states()

    def __call__(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        schema, sources, number = schema_of(op), self._sources_of((args, kwargs)), self._draw_count
        if schema and schema.namespace == "aten" and not schema.seeded:
            result = op(*args, **kwargs)
        else:
            if has_drawn_since(self._states_after_last_draw):
                # The model has set a generator, which no program does. Aligning would hide that.
                self._steering = replace(self._steering, align=False)
            result = self._draw(op, schema, args, kwargs)
            self._states_after_last_draw = generator_states()
        if self._draw_count > number:
            sources |= 1 << number
        if isinstance(result, bool | int | float):
            self._in_python |= sources
        if sources:
            given = _by_name(schema, args, kwargs)
            for storage in _storages((result, schema and [given[name] for name in schema.written])):
                self._sources[storage] = self._sources.get(storage, 0) | sources
        return result

    def unused_by(self, results: Any) -> frozenset[int]:
        """The draws that neither these values nor the Python code depend on."""
        used = self._sources_of(results) | self._in_python
        return frozenset(number for number in range(self._draw_count) if not used >> number & 1)

    def _sources_of(self, values: Any) -> int:
        sources = 0
        for storage in _storages(values) if self._draw_count else ():
            sources |= self._sources.get(storage, 0)
        return sources

    def _draw(
        self, op: Any, schema: Schema | None, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        """Run an op that may draw. Steered numbers go into the result, which keeps its layout."""
        steering, given = self._steering, _by_name(schema, args, kwargs)
        is_aten = schema is not None and schema.namespace == "aten"
        dense = _contiguous_copies((args, kwargs)) if steering.align and is_aten else None
        self._seed()
        before = generator_states()
        result = op(*args, **kwargs)
        kept = _keep_probability(op, given)
        if kept in (0, 1) or not has_drawn_since(before):
            return result
        self._seed()
        if kept is not None:
            self.masks.add(self._draw_count)
            self._set_mask(result, given, kept)
        elif dense is not None:
            redrawn = op(*dense[0], **dense[1])
            for target, value in zip(_tensors(result), _tensors(redrawn), strict=True):
                target.copy_(value)
        self._used_count += self._draw_count not in steering.unused
        self._draw_count += 1
        return result

    def _seed(self) -> None:
        if self._steering.align:
            is_unused = self._draw_count in self._steering.unused
            place = _SEEDS_PER_RUN - 1 - self._draw_count if is_unused else self._used_count
            seed_generators(self._first_seed + place)

    def _set_mask(self, result: Any, given: Mapping[str, Any], kept: float) -> None:
        mask = result if isinstance(result, torch.Tensor) else result[1]
        if self._steering.keep_all:
            mask.fill_(1)
        elif self._steering.align:
            # torch makes the mask in this way when it decomposes dropout into `rand_like`.
            mask.copy_(torch.rand(mask.shape, dtype=torch.float32, device=mask.device) > 1 - kept)
        if mask is not result:
            result[0].copy_(given["input"] * mask / kept)


def _by_name(
    schema: Schema | None, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    defaults = schema.defaults if schema else {}
    return {**defaults, **dict(zip(defaults, args, strict=False)), **kwargs}


def _keep_probability(op: Any, given: Mapping[str, Any]) -> float | None:
    """For the ops that dropout runs as, the chance that an element is kept."""
    if op is _aten.native_dropout.default:
        return 1 - float(given["p"])
    return float(given["p"]) if op in (_aten.bernoulli_.float, _aten.bernoulli.p) else None


def _tensors(values: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def _storages(values: Any) -> Iterator[torch.UntypedStorage]:
    for tensor in _tensors(values):
        yield from storages_of(tensor)


def _contiguous_copies(arguments: Any) -> Any:
    """The arguments with a contiguous copy of each tensor, or None if all are contiguous."""
    if all(t.layout is not torch.strided or t.is_contiguous() for t in _tensors(arguments)):
        return None
    return pytree.tree_map_only(
        torch.Tensor, lambda t: t.clone(memory_format=torch.contiguous_format), arguments
    )
