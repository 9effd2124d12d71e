"""What each indexing op needs of its indices.

The analysis and the checks at run time share these rules. They read only `shape` and `dtype`, so an
argument may be a term or a real tensor.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from exportkit._symbolic.expressions import Expr, apply
from exportkit._symbolic.inequalities import subtract
from exportkit._text import torch_name

_BAGS = {"embedding_bag", "_embedding_bag", "_embedding_bag_forward_only"}
_BY_LIST = {"index", "index_put", "_unsafe_index", "_unsafe_index_put", "_index_put_impl"}
_ALONG_DIM = {
    *("index_select", "index_add", "index_copy", "index_reduce", "index_fill"),
    *("gather", "scatter", "scatter_add", "scatter_reduce", "select", "select_scatter"),
}
_FLAT = {"take", "put", "take_along_dim"}
LOSSES = {
    *("cross_entropy_loss", "nll_loss", "nll_loss_nd", "nll_loss_forward", "nll_loss2d"),
    *("nll_loss2d_forward",),
}
_MARGINS = {
    "multi_margin_loss": 0,
    "multilabel_margin_loss": -1,
    "multilabel_margin_loss_forward": -1,
}
_UNPOOLS = {"max_unpool2d", "max_unpool3d"}
_TAKE_NEGATIVES = {
    *_BY_LIST,
    *("index_fill", "select", "select_scatter", "take", "put", "embedding_renorm"),
}

_SAME_RANK = {"gather", "scatter", "scatter_add", "scatter_reduce"}
# Ops that index by rules which are not written here, each with the argument that makes it do so.
_WITHOUT_RULES = {
    **dict.fromkeys(("ctc_loss", "_ctc_loss", "segment_reduce", "masked_scatter"), ""),
    **dict.fromkeys(("sparse_coo_tensor", "_sparse_coo_tensor_with_dims_and_tensors"), ""),
    **{f"sparse_{layout}_tensor": "" for layout in ("compressed", "csr", "csc", "bsr", "bsc")},
    **dict.fromkeys(("lu_solve", "lu_unpack", "linalg_lu_solve", "linalg_ldl_solve"), ""),
    **dict.fromkeys(("_pack_padded_sequence", "_pad_packed_sequence"), ""),
    "quantized_embedding": "",
    "searchsorted": "sorter",
    "positions_to_repeat": "output_size",
    "repeat_interleave": "output_size",
}

ASSERTS_OF_ONE_HOT = {"ge", "lt"}
"""Decomposing `one_hot` leaves these comparisons of its classes, and asserts that they hold."""

INDEXING_OPS = {
    *(_BAGS | _BY_LIST | _ALONG_DIM | _FLAT | LOSSES | _MARGINS.keys() | _UNPOOLS),
    *("embedding", "embedding_renorm", "one_hot", "bincount", *_WITHOUT_RULES, *ASSERTS_OF_ONE_HOT),
}


@dataclass(frozen=True)
class Lookup:
    """One tensor of indices, whose elements must lie between `low` and `high`.

    Attributes:
        index: The tensor, or a number. A size that must not pass another is given as a formula.
        high: None if any index from `low` up will do.
        table: The tensor that is indexed, or None if the indices are classes.
        axis: Its axis, or None if it is indexed as if it were flat.
        ignore_index: A value that is allowed too.
        offsets: Whether the indices must also start at 0 and never decrease.
        always: Whether a bad index is a crash even if the op has no elements to work on.
    """

    index: Any
    low: Expr
    high: Expr | None
    table: Any = None
    axis: int | None = None
    ignore_index: int | None = None
    offsets: bool = False
    always: bool = False


def lacks_rule(op: str, arguments: Mapping[Any, Any]) -> bool:
    """Whether a call indexes in a way that is not analysed, and so is never proven."""
    if op == "repeat_interleave" and isinstance(number_of(arguments["repeats"]), int):
        return False
    name = _WITHOUT_RULES.get(op)
    return name == "" or (name is not None and arguments.get(name) is not None)


def lookups(op: str, arguments: Mapping[Any, Any]) -> list[Lookup]:
    """The lookups of one call. A mask makes none, and nor does a target of probabilities."""
    found = _lookups(op, arguments) if op not in _BY_LIST else _listed(op, arguments)
    return [each for each in found if "float" not in _dtype(each.index)]


def _lookups(op: str, arguments: Mapping[Any, Any]) -> Iterator[Lookup]:
    own: Any = arguments.get("self")
    if op == "embedding_renorm":
        yield _along(op, arguments["indices"], own, 0)
    elif op == "embedding":
        yield _along(op, arguments["indices"], arguments["weight"], 0)
    elif op in _BAGS:
        yield from _bags(op, arguments)
    elif op in _ALONG_DIM:
        lookup = _along(op, arguments["index"], own, arguments["dim"])
        yield replace(lookup, always=op in ("select", "select_scatter"))
        # Along its other axes, an element of the index stands for the same place in the table.
        pairs = zip(lookup.index.shape, own.shape, strict=False) if op in _SAME_RANK else ()
        for axis, (size, most) in enumerate(pairs):
            if axis != lookup.axis:
                yield Lookup(subtract(size, 1), -1, subtract(most, 1), own, axis)
    elif op in _FLAT and arguments.get("dim") is None:  # With a `dim`, any index wraps around.
        yield _along(op, arguments["indices" if op == "take_along_dim" else "index"], own, None)
    elif op in _UNPOOLS:
        count = apply("*", *map(number_of, arguments["output_size"]))
        yield Lookup(arguments["indices"], 0, subtract(count, 1))
    else:
        yield from _classes(op, own, arguments)


def _bags(op: str, arguments: Mapping[Any, Any]) -> Iterator[Lookup]:
    indices, offsets = arguments["indices"], arguments["offsets"]
    yield _along(op, indices, arguments["weight"], 0)
    yield Lookup(offsets, 0, element_count(indices), indices, offsets=True)
    # Indices without any bag are written past the end of the result, which can kill the process.
    bags = subtract(element_count(offsets), int(bool(arguments.get("include_last_offset"))))
    yield Lookup(bags, apply("min", element_count(indices), 1), None, offsets, always=True)


def _classes(op: str, own: Any, arguments: Mapping[Any, Any]) -> Iterator[Lookup]:
    if op in LOSSES or op in _MARGINS:
        count = own.shape[min(1, len(own.shape) - 1)] if own.shape else 1
        ignored = arguments.get("ignore_index", -100) if op in LOSSES else None
        ignored = ignored if isinstance(ignored, int) else None
        low = _MARGINS.get(op, 0)
        yield Lookup(arguments["target"], low, subtract(count, 1), ignore_index=ignored)
    elif op in ("ge", "bincount"):
        yield Lookup(own, 0, None)
    elif op in ("one_hot", "lt"):
        count = number_of(arguments.get("num_classes", arguments.get("other", -1)))
        yield Lookup(own, 0, None if count == -1 else subtract(count, 1))


def _listed(op: str, arguments: Mapping[Any, Any]) -> Iterator[Lookup]:
    axis = 0
    for index in arguments["indices"]:
        if index is not None and not is_mask(index):
            yield _along(op, index, arguments["self"], axis)
        axis += len(index.shape) if is_mask(index) else 1


def _along(op: str, index: Any, table: Any, axis: int | None) -> Lookup:
    axis = axis % len(table.shape) if axis is not None and table.shape else None
    size = element_count(table) if axis is None else table.shape[axis]
    return Lookup(
        index, subtract(0, size) if op in _TAKE_NEGATIVES else 0, subtract(size, 1), table, axis
    )


def is_mask(index: Any) -> bool:
    return _dtype(index) in ("bool", "uint8")


def element_count(tensor: Any) -> Expr:
    return apply("*", *tensor.shape)


def number_of(argument: Any) -> Expr:
    """The value of an argument that is a literal, or the term of a symbolic number."""
    number = getattr(argument, "number", argument)
    return number if number is not None else f"?{id(argument)}"


def _dtype(argument: Any) -> str:
    return torch_name(getattr(argument, "dtype", ""))
