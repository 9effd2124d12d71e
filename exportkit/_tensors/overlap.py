"""Whether real tensors share bytes of memory, with each other or within themselves."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping

import torch

from exportkit._tensors.strides import may_overlap_itself


def overlapping(
    tensors: Mapping[int, torch.Tensor], written: Collection[int]
) -> Iterator[tuple[int, int]]:
    """The keys of each pair of tensors that share a byte, where the first key is in `written`."""
    if not torch.compiler.is_dynamo_compiling():  # Under `vmap`, only a whole batch has an address.
        tensors = {key: torch.func.debug_unwrap(tensor) for key, tensor in tensors.items()}
    spans = sorted((*_span(tensor), key) for key, tensor in tensors.items())
    # The loop goes by address. These are the earlier tensors that reach past the current start.
    unfinished: list[tuple[int, int]] = []
    for start, end, key in spans:
        unfinished = [(other_end, other) for other_end, other in unfinished if other_end > start]
        for _, other in unfinished:
            pair = (other, key) if other in written else (key, other)
            if pair[0] in written and _overlap(tensors[key], tensors[other]):
                yield pair
        unfinished.append((end, key))


def overlaps_itself(tensor: torch.Tensor) -> bool:
    """Whether two elements have one address, as in the result of `expand` or `unfold`."""
    axes = list(zip(tensor.stride(), tensor.shape, strict=True))
    if tensor.numel() == 0 or not may_overlap_itself(axes):
        return False
    last = sum(step * (size - 1) for step, size in axes)
    used = torch.zeros(last + 1, dtype=torch.bool, device="cpu")
    used.as_strided(tensor.shape, tensor.stride()).fill_(True)
    return int(used.sum()) < tensor.numel()


def is_plain_memory(tensor: torch.Tensor) -> bool:
    """Whether a tensor's address and strides tell where its elements are.

    They do not for a sparse, meta or fake tensor, nor for a subclass that runs ops in its own way.
    """
    has_own_ops = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return not has_own_ops and tensor.layout is torch.strided and not tensor.is_meta


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    """The addresses of a tensor's first byte and of the one after its last, or (0, 0)."""
    if not is_plain_memory(tensor) or tensor.numel() == 0:
        return 0, 0
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()


def _overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether two tensors with intersecting spans share a byte. Interleaved slices do not."""
    (first_start, first_end), (second_start, second_end) = _span(first), _span(second)
    start = min(first_start, second_start)
    used = torch.zeros(max(first_end, second_end) - start, dtype=torch.bool, device="cpu")

    def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
        width = tensor.element_size()
        strides = [step * width for step in tensor.stride()]
        return used.as_strided((*tensor.shape, width), (*strides, 1), tensor.data_ptr() - start)

    bytes_of(first).fill_(True)
    return first.device == second.device and bool(bytes_of(second).any())
