"""Deciding which op's own error is a fault, and which is rounding.

An own error *stands out* if it is several times the usual one, and well above what the op would
make of errors of the usual size in its operands. The second test clears an op that only magnifies
rounding, such as the difference of two close numbers.
"""

from __future__ import annotations

import itertools
import math
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from operator import attrgetter

import torch
from torch.fx import Node

from exportkit._compare.distance import EQUAL, Distance, distance, worst
from exportkit._compare.replay import Replay, Seen, Tensors
from exportkit._graph.walk import flatten
from exportkit._tensors.compare import with_arithmetic

_TIMES_USUAL = 5
_TIMES_SENSITIVITY = 3
# Every float type that a back end computes in holds the whole numbers up to this one exactly.
_EXACT_UP_TO = 128
# If fewer ops than this are out of tolerance, all of them may be wrong. The usual error is then
# taken to be no more than `_COARSE_ROUNDING`, which is about what bfloat16 leaves.
_ENOUGH_SAMPLES = 4
_COARSE_ROUNDING = Distance(0.02, 0.005)


@dataclass(frozen=True)
class OwnError:
    """How an op's tensors differ from what it should have made of the operands that it was given.

    Attributes:
        distance: How far they are off.
        expected: What it should have made. It is kept only if that is out of tolerance.
    """

    distance: Distance
    expected: Tensors | None


def find_culprit(reference: Replay, seen: Seen, errors: Mapping[Node, OwnError]) -> Node | None:
    """The first op whose own error stands out."""
    suspects = {node: e.expected for node, e in errors.items() if e.expected is not None}
    if not suspects:
        return None
    calls = (node for node in errors if not reference.is_view(node))
    floats = {node: list(filter(_may_round, seen[node].values())) for node in calls}
    computing = [node for node in floats if floats[node]]
    precision = _precision([tensor for node in computing for tensor in floats[node]])

    @cache
    def sensitivities(noise: float) -> dict[Node, Distance]:
        return _sensitivities(reference, seen, suspects, noise)

    def first_above(usual_for: Callable[[Node], Distance]) -> Node | None:
        # The peak is tried last, because one outlier among the operands is enough to raise it.
        measures: list[Callable[[Distance], float]] = [attrgetter("rms"), attrgetter("peak")]
        for measure, node in itertools.product(measures, suspects):
            if _is_exact(node):
                return node
            own, usual = measure(errors[node].distance), worst([usual_for(node), precision])
            if own > _TIMES_USUAL * measure(usual):
                noise = 2.0 ** math.ceil(math.log2(2 * usual.rms))  # Similar levels share a run.
                if own > _TIMES_SENSITIVITY * measure(sensitivities(noise)[node]):
                    return node
        return None

    def capped(usual: Distance) -> Distance:
        few = len(suspects) < _ENOUGH_SAMPLES
        return Distance(*map(min, usual, _COARSE_ROUNDING)) if few else usual

    @cache
    def among_other_kinds(target: object) -> Distance:
        others = (errors[node].distance for node in computing if node.target != target)
        return capped(_median(others, statistics.median_high))

    # First look for an op that is worse than the other suspects, such as one badly quantized layer.
    # A kind of op that is wrong everywhere sets that median itself, so then compare kinds of op.
    among_suspects = capped(_median((errors[n].distance for n in suspects), statistics.median_low))
    return first_above(lambda _: among_suspects) or first_above(
        lambda node: among_other_kinds(node.target)
    )


def _is_exact(node: Node) -> bool:
    """Whether a call reads and makes only integers and booleans, and so has nothing to round."""
    values = flatten([each.meta.get("val") for each in (node, *node.all_input_nodes)])
    tensors = filter(torch.is_tensor, values)
    return not any(each.is_floating_point() or each.is_complex() for each in tensors)


def _sample(tensor: torch.Tensor) -> torch.Tensor:
    """About a thousand of the elements, with 0 for those that are not finite."""
    step = tensor.numel() // 1000 | 1  # An odd step does not stay in one column.
    return tensor.to_dense().reshape(-1)[::step].cpu().double().nan_to_num(0, 0, 0)


def _may_round(tensor: torch.Tensor) -> bool:
    """False for small whole numbers, such as masks, which are exact in any precision."""
    if not with_arithmetic(tensor).is_floating_point():
        return False
    sample = _sample(tensor)
    return not torch.equal(sample, sample.round().clamp(-_EXACT_UP_TO, _EXACT_UP_TO))


def _median(distances: Iterable[Distance], pick: Callable[[Iterable[float]], float]) -> Distance:
    finite = [each for each in distances if math.isfinite(each.peak)]
    return Distance(*map(pick, zip(*finite, strict=True))) if finite else EQUAL


def _precision(tensors: Sequence[torch.Tensor]) -> Distance:
    """The error of rounding to the narrowest type that holds half of these tensors."""
    samples = [_sample(tensor) for tensor in tensors]

    def holds_half(dtype: torch.dtype) -> bool:
        held = sum(torch.equal(x.to(dtype).double(), x) for x in samples)
        return held > 0 and 2 * held >= len(samples)

    fitting = filter(holds_half, (torch.bfloat16, torch.float16, torch.float32))
    eps = torch.finfo(next(fitting, torch.float64)).eps
    return Distance(eps / 2, eps / 8)


def _sensitivities(
    reference: Replay, seen: Seen, expected: Mapping[Node, Tensors], noise: float
) -> dict[Node, Distance]:
    """How far each of these ops' results move when its operands have this much relative noise."""
    generator = torch.Generator().manual_seed(0)
    moved = dict.fromkeys(expected, EQUAL)

    def disturb(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.layout is not torch.strided or not _may_round(tensor):
            return tensor
        wide = tensor if tensor.itemsize >= 4 else tensor.float()
        draws = torch.randn(tensor.shape, generator=generator, device="cpu").to(tensor.device)
        return (wide + wide.nan_to_num(0, 0, 0) * draws * noise).to(tensor.dtype)

    def measure(node: Node, tensors: Tensors) -> None:
        wanted = expected.get(node, {})
        found = [distance(tensors[slot], wanted[slot], finite=True) for slot in wanted]
        if found:
            moved[node] = worst([moved[node], *(d for d in found if math.isfinite(d.peak))])

    for _ in range(2):  # One draw may happen to leave a small tensor as it was.
        reference.run_forced(measure, seen, disturb)
    return moved
