"""Calls like the example, with other values and other sizes. They are the same on every run."""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.export import ExportedProgram

from exportkit._export.examples import resized
from exportkit._export.prepare import ExportRequest
from exportkit._program.rebuild import Example
from exportkit._program.state.lookup import user_inputs
from exportkit._symbolic.expressions import evaluate
from exportkit._symbolic.intervals import ASSUMED_MIN
from exportkit._torch.trees.pytree import pytree

_Change = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]

# Each takes a tensor, and normal noise of its shape that is as large as its values are.
_FLOATS: tuple[_Change, ...] = (
    lambda x, noise: -x,
    lambda x, noise: noise,
    lambda x, noise: x * 0,
    lambda x, noise: x * 10,
    lambda x, noise: x * 0.1,
    lambda x, noise: x.abs() + 1,
    lambda x, noise: -x.abs() - 1,
    lambda x, noise: x + noise * 0.3,
    lambda x, noise: x * 3,
    lambda x, noise: x * 0.5,
    lambda x, noise: noise * 3,
    lambda x, noise: x * 1000,
    lambda x, noise: x * 0.001,
    lambda x, noise: -x.abs() * 10 - 10,
    lambda x, noise: noise.abs(),
    lambda x, noise: x.masked_fill(noise == noise.max(), math.inf),
)
_ROUNDS = 4


def other_calls(request: ExportRequest, program: ExportedProgram | None) -> Iterator[Example]:
    """The calls. The first round has the example's sizes, and changes every tensor alike."""
    leaves, structure = pytree.tree_flatten((request.args, request.kwargs))
    choices, noise = random.Random(0), torch.Generator().manual_seed(0)
    for turn, change in itertools.product(range(_ROUNDS), _FLOATS):
        sizes = _other_sizes(request, program, choices) if turn else {}
        yield structure.unflatten(
            _changed(leaf, choices.choice(_FLOATS) if turn > 1 else change, choices, noise)
            for leaf in resized(leaves, sizes)
        )


def _other_sizes(
    request: ExportRequest, program: ExportedProgram | None, choices: random.Random
) -> dict[tuple[int, int | None], int]:
    declared = request.declared

    def near(size: int, low: int = 0, high: int | None = None) -> int:
        other = choices.choice((ASSUMED_MIN, size // 2, size - 1, size + 1, size + 3, 2 * size + 1))
        return min(
            max(other, low, ASSUMED_MIN), other + low + ASSUMED_MIN if high is None else high
        )

    values = {name: near(size, *declared.limits[name]) for name, size in declared.values.items()}
    # Nothing says which unnamed sizes must agree, so those that are equal stay equal.
    unnamed = _traced_sizes(request, program)
    unnamed |= {(each.leaf, each.axis): each.size for each in declared.sizes if each.expr is None}
    others = {size: near(size) for size in sorted(set(unnamed.values()))}
    sizes = {place: others[size] for place, size in unnamed.items()}
    named = (each for each in declared.sizes if each.expr is not None)
    return sizes | {(each.leaf, each.axis): _value(each.expr, values) for each in named}


def _value(expr: Any, values: Mapping[str, int]) -> int:
    return max(int(evaluate(expr, values)), 0)


def _traced_sizes(
    request: ExportRequest, program: ExportedProgram | None
) -> dict[tuple[int, int | None], int]:
    """The example's size at each axis that the draft left dynamic, as it may for `Dim.AUTO`."""
    if program is None:
        return {}
    traced = [node.meta.get("val") for node in user_inputs(program.graph, program.graph_signature)]
    pairs = zip(traced, pytree.tree_leaves((request.args, request.kwargs)), strict=False)
    return {
        (index, axis): leaf.shape[axis]
        for index, (fake, leaf) in enumerate(pairs)
        if isinstance(fake, torch.Tensor) and isinstance(leaf, torch.Tensor)
        for axis, size in enumerate(fake.shape[: leaf.dim()])
        if isinstance(size, torch.SymInt)
    }


def _changed(leaf: Any, change: _Change, choices: random.Random, noise: torch.Generator) -> Any:
    if not isinstance(leaf, torch.Tensor) or leaf.layout != torch.strided or not leaf.numel():
        return leaf
    leaf = leaf.detach()
    if leaf.is_floating_point():
        scale = leaf.double().nan_to_num(0, 0, 0).abs().mean().item() or 1
        return change(leaf, (torch.randn(leaf.shape, generator=noise) * scale).to(leaf))
    if leaf.is_complex() or leaf.is_quantized:
        return leaf
    # Integers are often indices or lengths, so they stay between 0 and the example's largest.
    low, high = int(leaf.min()), 1 if leaf.dtype is torch.bool else int(leaf.max())
    low = choices.choice((low, min(low, 1), min(low, 0)))
    middle = choices.randint(low, high)
    ranges = [(low, high), (low, high), (low, middle), (middle, middle), (high, high), None]
    if (limits := choices.choice(ranges)) is None:
        return leaf
    stop = min(limits[1] + 1, torch.iinfo(torch.int64).max)
    return torch.randint(min(limits[0], stop - 1), stop, leaf.shape, generator=noise).to(leaf)
