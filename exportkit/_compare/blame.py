"""Deciding which op's own error is a fault, and which is rounding.

An own error *stands out* if it is several times the usual one, and well above what the op would
make of errors of the usual size in its operands. The second test clears an op that only magnifies
rounding, such as the difference of two close numbers.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache

import torch
from torch.fx import Node

from exportkit._compare.distance import EQUAL, Distance, distance, worst
from exportkit._compare.replay import Replay, Seen, Tensors

_TIMES_USUAL = 5
_TIMES_SENSITIVITY = 3
# Fewer errors than this may all be faults, so they cannot show that rounding is any coarser.
_ENOUGH_SAMPLES, _COARSE_ROUNDING = 4, Distance(0.02, 0.005)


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
    computing = [node for node in errors if not reference.is_view(node) and _floats(seen[node])]
    precision = _precision([tensor for node in computing for tensor in _floats(seen[node])])

    @cache
    def sensitivities(noise: float) -> dict[Node, Distance]:
        return _sensitivities(reference, seen, suspects, noise)

    def first_above(usual_for: Callable[[Node], Distance]) -> Node | None:
        for node in suspects:
            own, usual = errors[node].distance, worst([usual_for(node), precision])
            above = [mine > _TIMES_USUAL * most for mine, most in zip(own, usual, strict=True)]
            if any(above):
                # Rounded up, so that similar levels share one run.
                moved = sensitivities(2.0 ** math.ceil(math.log2(2 * usual.rms)))[node]
                triples = zip(above, own, moved, strict=True)
                if any(high and mine > _TIMES_SENSITIVITY * most for high, mine, most in triples):
                    return node
        return None

    # First, an op that is worse than the others that are off, such as one badly quantized layer.
    among_suspects = _median(errors[node].distance for node in suspects)
    if len(suspects) < _ENOUGH_SAMPLES:
        among_suspects = Distance(*map(min, among_suspects, _COARSE_ROUNDING))

    # Failing that, a kind of op that is wrong wherever it occurs, and so sets that median itself.
    @cache
    def among_other_kinds(target: object) -> Distance:
        usual = _median(errors[node].distance for node in computing if node.target != target)
        few = len(suspects) < _ENOUGH_SAMPLES
        return Distance(*map(min, usual, _COARSE_ROUNDING)) if few else usual

    return first_above(lambda _: among_suspects) or first_above(
        lambda node: among_other_kinds(node.target)
    )


def _floats(tensors: Tensors) -> list[torch.Tensor]:
    return [tensor for tensor in tensors.values() if tensor.is_floating_point()]


def _median(distances: Iterable[Distance]) -> Distance:
    finite = [each for each in distances if math.isfinite(each.peak)]
    return Distance(*map(statistics.median_low, zip(*finite, strict=True))) if finite else EQUAL


def _precision(tensors: Sequence[torch.Tensor]) -> Distance:
    """The error of rounding to the narrowest type that holds most of the other side's tensors."""

    def holds(dtype: torch.dtype, tensor: torch.Tensor) -> bool:
        if tensor.itemsize <= dtype.itemsize:
            return torch.finfo(tensor.dtype).eps >= torch.finfo(dtype).eps
        sample = tensor.to_dense().reshape(-1)[:: tensor.numel() // 1000 + 1].nan_to_num(0, 0, 0)
        return torch.equal(sample.to(dtype).to(sample.dtype), sample)

    dtypes = (torch.bfloat16, torch.float16, torch.float32)
    fitting = (d for d in dtypes if 2 * sum(holds(d, each) for each in tensors) > len(tensors))
    eps = torch.finfo(next(fitting, torch.float64)).eps
    return Distance(eps / 2, eps / 8)


def _sensitivities(
    reference: Replay, seen: Seen, expected: Mapping[Node, Tensors], noise: float
) -> dict[Node, Distance]:
    """How far each of these ops' results move when its operands have this much relative noise."""
    generator = torch.Generator().manual_seed(0)
    moved = dict.fromkeys(expected, EQUAL)

    def disturb(tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_floating_point() or tensor.layout is not torch.strided:
            return tensor
        wide = tensor.double() if tensor.itemsize > 4 else tensor.float()
        # Small whole numbers, such as those of masks and positions, are never rounded.
        if torch.equal(wide, wide.round()) and (wide.abs() * noise < 0.25).all():
            return tensor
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
