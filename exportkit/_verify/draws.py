"""Steering the random numbers of a run, so that a random model can be compared exactly.

A draw is one call of an op that moves a default generator. One seed gives a model and its program
the same draws, until a pass drops an unused draw, changes a memory layout or swaps one kernel for
another. Runs whose draws are aligned get the same numbers even then.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary

import torch

from exportkit._torch.generators import generator_states, has_drawn_since, seed_generators
from exportkit._torch.operators import Schema, schema_of
from exportkit._torch.tracing.real_values import storages_of
from exportkit._torch.trees.pytree import pytree

_aten = torch.ops.aten
# The most draws of a run that get seeds which no other run has.
_SEEDS_PER_RUN = 2**20


@dataclass(frozen=True)
class Steering:
    """What to do to the draws of a run.

    Attributes:
        align: Give the n-th draw a seed of its own, and fill its result in the order of indices.
        keep_all: Make every dropout keep all its elements. It can happen by chance, and it is the
            outcome that hides the least.
        unused: The numbers of the draws that are not counted when aligning.
    """

    align: bool = False
    keep_all: bool = False
    unused: frozenset[int] = frozenset()


class Draws:
    """Runs the ops of one run, and follows which draws each tensor depends on.

    Every draw has its own seed whatever is counted, so a wrong count can make two runs differ, but
    cannot make them agree. Make it just before the run, once the generators are seeded.

    Attributes:
        masks: The numbers of the draws that were dropout masks.
    """

    def __init__(self, steering: Steering, seed: int) -> None:
        self.masks: set[int] = set()
        self._steering = steering
        self._first_seed = seed * _SEEDS_PER_RUN
        self._made = 0
        self._counted = 0
        # A set of draws is an int with a bit for each.
        self._sources: WeakKeyDictionary[torch.UntypedStorage, int] = WeakKeyDictionary()
        self._in_python = 0
        self._left = generator_states()

    def __call__(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        schema, sources, number = schema_of(op), self._sources_of((args, kwargs)), self._made
        if schema and schema.namespace == "aten" and not schema.seeded:
            result = op(*args, **kwargs)
        else:
            if has_drawn_since(self._left):
                # The model has set a generator itself. Aligning would hide that no program does.
                self._steering = replace(self._steering, align=False)
            result = self._draw(op, schema, args, kwargs)
            self._left = generator_states()
        if self._made > number:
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
        return frozenset(number for number in range(self._made) if not used >> number & 1)

    def _sources_of(self, values: Any) -> int:
        sources = 0
        for storage in _storages(values) if self._made else ():
            sources |= self._sources.get(storage, 0)
        return sources

    def _draw(
        self, op: Any, schema: Schema | None, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        """Run an op that may draw. Its own result is overwritten, and so keeps its layout."""
        steering, given = self._steering, _by_name(schema, args, kwargs)
        is_plain = schema is not None and schema.namespace == "aten"
        dense = _dense_copies((args, kwargs)) if steering.align and is_plain else None
        self._seed()
        before = generator_states()
        result = op(*args, **kwargs)
        kept = _share_kept(op, given)
        if kept in (0, 1) or not has_drawn_since(before):
            return result
        self._seed()
        if kept is not None:
            self.masks.add(self._made)
            self._set_mask(result, given, kept)
        elif dense is not None:
            _overwrite(result, op(*dense[0], **dense[1]))
        self._counted += self._made not in steering.unused
        self._made += 1
        return result

    def _seed(self) -> None:
        if self._steering.align:
            is_unused = self._made in self._steering.unused
            place = _SEEDS_PER_RUN - 1 - self._made if is_unused else self._counted
            seed_generators(self._first_seed + place)

    def _set_mask(self, result: Any, given: Mapping[str, Any], kept: float) -> None:
        mask = result if isinstance(result, torch.Tensor) else result[1]
        if self._steering.keep_all:
            mask.fill_(1)
        elif self._steering.align:
            # The rule of torch's decomposition of dropout into `rand_like`.
            mask.copy_(torch.rand(mask.shape, dtype=torch.float32, device=mask.device) > 1 - kept)
        if mask is not result:
            result[0].copy_(given["input"] * mask / kept)


def _by_name(
    schema: Schema | None, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    defaults = schema.defaults if schema else {}
    return {**defaults, **dict(zip(defaults, args, strict=False)), **kwargs}


def _share_kept(op: Any, given: Mapping[str, Any]) -> float | None:
    """For the ops that dropout runs as, the chance that an element is kept."""
    if op is _aten.native_dropout.default:
        return 1 - float(given["p"])
    return float(given["p"]) if op in (_aten.bernoulli_.float, _aten.bernoulli.p) else None


def _tensors(values: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def _storages(values: Any) -> Iterator[torch.UntypedStorage]:
    for tensor in _tensors(values):
        yield from storages_of(tensor)


def _dense_copies(arguments: Any) -> Any:
    """The arguments with contiguous tensors, or None if they have no others."""
    if all(t.layout is not torch.strided or t.is_contiguous() for t in _tensors(arguments)):
        return None
    return pytree.tree_map_only(
        torch.Tensor, lambda t: t.clone(memory_format=torch.contiguous_format), arguments
    )


def _overwrite(result: Any, values: Any) -> None:
    for target, value in zip(_tensors(result), _tensors(values), strict=True):
        target.copy_(value)
