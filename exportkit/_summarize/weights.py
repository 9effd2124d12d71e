"""The bytes that weights take, where those that share memory count once."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import IO, NamedTuple
from zipfile import ZipFile

import torch

from exportkit._contract.read.archive import DTYPES, Archive
from exportkit._torch.storage import inner_tensors, storage_key

_NAME_FIELDS = {
    "parameter": "parameter_name",
    "buffer": "buffer_name",
    "tensor_constant": "tensor_constant_name",
}


class Span(NamedTuple):
    """Where a tensor lies in its storage, and how many of the bytes in between are its own."""

    storage: Hashable
    start: int
    stop: int
    size: int


def spans_of(value: object) -> list[Span]:
    """The memory of a weight. A quantized subclass or a sparse tensor has several parts."""
    if not isinstance(value, torch.Tensor):
        return []
    if parts := [inner for path, inner in inner_tensors(value) if len(path) == 1]:
        return [span for part in parts for span in spans_of(part)]
    if value.layout is torch.strided:
        layout = value.shape, value.stride(), int(value.storage_offset())
        return [_span(storage_key(value), value.element_size(), *layout)]
    size = sum(part.nbytes for part in _sparse_parts(value))
    return [Span(id(value), 0, size, size)]


def saved_spans(archive: Archive, file: IO[bytes]) -> dict[str, list[Span]]:
    """The memory of each weight of the saved program in an open file."""
    file_sizes = {member.filename: member.file_size for member in ZipFile(file).infolist()}
    module, spans = archive.model["graph_module"], {}
    for spec in module["signature"]["input_specs"]:
        for kind in spec.keys() & _NAME_FIELDS:
            name = spec[kind][_NAME_FIELDS[kind]]
            meta = module["graph"]["tensor_values"][spec[kind]["arg"]["name"]]
            shape, strides = ([x["as_int"] for x in meta[key]] for key in ("sizes", "strides"))
            itemsize = getattr(torch, DTYPES[meta["dtype"]]).itemsize
            # torch saves all meta tensors as one, so the file cannot tell which of them are tied.
            member = name if meta["device"]["type"] == "meta" else archive.member_of(name) or name
            span = _span(member, itemsize, shape, strides, meta["storage_offset"]["as_int"])
            # A quantized subclass has a wider type in the graph than the data that it stores.
            stored = file_sizes.get(member) or span.size
            spans[name] = [span if span.size <= stored else Span(member, 0, stored, stored)]
    return spans


def bytes_in(spans: Iterable[Span]) -> int:
    by_storage = defaultdict(list)
    for span in set(spans):
        by_storage[span.storage].append(span)
    return sum(map(_bytes_of_views, by_storage.values()))


def _bytes_of_views(spans: Sequence[Span]) -> int:
    """The bytes that the spans cover, or fewer if their tensors leave gaps."""
    covered = reached = 0
    for span in sorted(spans, key=lambda span: span.start):
        covered += max(span.stop - max(span.start, reached), 0)
        reached = max(reached, span.stop)
    return min(covered, sum(span.size for span in spans))


def _span(
    storage: Hashable, itemsize: int, shape: Sequence[int], strides: Sequence[int], offset: int
) -> Span:
    count, last = 1, 0
    for size, step in zip(shape, strides, strict=True):
        count *= size if step else min(size, 1)
        last += (size - 1) * step
    stop = offset + last + 1 if count else offset
    return Span(storage, offset * itemsize, stop * itemsize, count * itemsize)


def _sparse_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    if tensor.layout is torch.sparse_coo:
        tensor = tensor.detach().coalesce()
        return [tensor.values(), tensor.indices()]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.values(), tensor.crow_indices(), tensor.col_indices()]
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return [tensor.values(), tensor.ccol_indices(), tensor.row_indices()]
    return [tensor]
