"""The sizes in which the operands of an op must agree, where torch records no guard for that.

torch records a guard only if an op compares the sizes while it is traced. The ops here compare them
only when they run, so `x[rows] = values` is exported as if `rows` and `values` could have any
lengths. Eager PyTorch then raises, and compiled code may read past the end of an operand.

Nor is there a guard for the least size at which an op runs, which `minimums.py` knows.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from exportkit._contract.limits.lookups import LOSSES, element_count, is_mask, number_of
from exportkit._contract.limits.unguarded.minimums import INFER_A_SIZE, MINIMUMS
from exportkit._symbolic.expressions import Expr, apply
from exportkit._symbolic.inequalities import equal, join

_ANY_COUNT = "?"  # Like every name that starts so, it stands for a size that depends on data.
_ATTENTION = ("scaled_dot_product_attention", "_scaled_dot_product_flash_attention_for_cpu")
_WITH_SOURCE = ("index_add", "index_copy", "index_reduce")
_INTO_A_VIEW = ("slice_scatter", "select_scatter", "diagonal_scatter")

UNGUARDED_OPS = {
    *(*_ATTENTION, *_WITH_SOURCE, *_INTO_A_VIEW, *MINIMUMS, *LOSSES),
    *("index_put", "put", "bincount", "masked_select", "multinomial"),
}


class Agreement(NamedTuple):
    """A test that the sizes must pass, unless one of the `exceptions` holds.

    An exception is mostly a size of 1, which eager PyTorch broadcasts and compiled code does not.
    """

    test: Expr
    exceptions: tuple[Expr, ...] = ()
    reason: str = "the operands of {place}"


def mask_counts(terms: Iterable[Any]) -> dict[Any, Expr]:
    """The number of true elements of each mask that is read with, as in `x[mask]`."""
    counts = {}
    for term in terms:
        indices = term.arguments["indices"] if term.op == "index" else ()
        match [(axis, index) for axis, index in enumerate(indices) if index is not None]:
            case [(axis, mask)] if is_mask(mask) and axis < len(term.shape):
                counts[mask] = term.shape[axis]
    return counts


def agreements(
    op: str, arguments: Mapping[Any, Any], counts: Mapping[Any, Expr]
) -> Iterator[Agreement]:
    """The tests for one call. `counts` is the result of `mask_counts`."""
    own: Any = arguments.get("self")
    if op in MINIMUMS:
        yield from _at_least(op, arguments)
    elif op == "index_put":
        yield from _of_index_put(own.shape, arguments["indices"], arguments["values"].shape, counts)
    elif op in _WITH_SOURCE:
        written = [*own.shape]
        written[arguments["dim"]] = element_count(arguments["index"])
        yield from _same(arguments["source"].shape, written)
    elif op in _INTO_A_VIEW:
        yield from _same(arguments["src"].shape, _shape_of_view(op, arguments))
    elif op in _ATTENTION:
        yield from _same(arguments["key"].shape[-2:-1], arguments["value"].shape[-2:-1])
    elif op in LOSSES and len(arguments["target"].shape) == len(own.shape) - 1:
        yield from _same(arguments["target"].shape[1:], own.shape[2:])
    elif op == "put":
        yield from _same([element_count(arguments["index"])], [element_count(arguments["source"])])
    elif op == "bincount" and (weights := arguments.get("weights")) is not None:
        yield Agreement(equal(own.shape[0], weights.shape[0]), (equal(own.shape[0], 0),))
    elif op == "masked_select":
        yield from _broadcast(_by_axis([own.shape, arguments["mask"].shape]))
    elif op == "multinomial" and not arguments.get("replacement"):
        yield Agreement(apply("<=", number_of(arguments["num_samples"]), own.shape[-1]))


def _same(first: Sequence[Expr], second: Sequence[Expr]) -> Iterator[Agreement]:
    return (Agreement(equal(*pair)) for pair in zip(first, second, strict=False))


def _at_least(op: str, arguments: Mapping[Any, Any]) -> Iterator[Agreement]:
    for size, least, unless, surely in MINIMUMS[op](arguments):
        need = "an element" if least == 1 else f"{least} elements"
        reason = "for the size -1 of {place}" if op in INFER_A_SIZE else "{place} needs " + need
        yield Agreement(join("or", [apply(">=", size, least), unless]), (not surely,), reason)


def _by_axis(shapes: Iterable[Sequence[Expr]]) -> list[list[Expr]]:
    """For each axis of the broadcast shape, the sizes other than 1 that these shapes have there."""
    columns = itertools.zip_longest(*map(reversed, shapes), fillvalue=1)
    return [[size for size in column if size != 1] or [1] for column in columns][::-1]


def _broadcast(axes: list[list[Expr]]) -> Iterator[Agreement]:
    for first, second in (pair for sizes in axes for pair in itertools.combinations(sizes, 2)):
        yield Agreement(equal(first, second), (equal(first, 1), equal(second, 1)))


def _of_index_put(
    shape: Sequence[Expr],
    indices: Sequence[Any],
    values: Sequence[Expr],
    counts: Mapping[Any, Expr],
) -> Iterator[Agreement]:
    indexed: list[int] = []
    shapes, axis = [], 0
    for index in indices:
        count = len(index.shape) if is_mask(index) else 1
        if is_mask(index):
            yield from _same(index.shape, shape[axis:])
        if index is not None:
            shapes.append([counts.get(index, f"?{id(index)}")] if is_mask(index) else index.shape)
            indexed += range(axis, axis + count)
        axis += count
    yield from _broadcast(picked := _by_axis(shapes))
    # The axes of the indices take the place of those that they index, or lead if those lie apart.
    target = [[size] for axis, size in enumerate(shape) if axis not in indexed]
    place = indexed[0] if indexed[-1] - indexed[0] < len(indexed) else 0
    target[place:place] = picked
    for size, sizes in zip(reversed(values), reversed(target), strict=False):
        if size != 1:
            yield Agreement(join("or", (equal(size, each) for each in sizes)), (equal(size, 1),))


def _shape_of_view(op: str, arguments: Mapping[Any, Any]) -> list[Expr]:
    """The shape that `src` must have. A size that is hard to tell is left open."""
    shape, axis = [*arguments["self"].shape], arguments.get("dim", 0)
    if op == "select_scatter":
        del shape[axis]
    elif op == "slice_scatter":
        shape[axis] = _ANY_COUNT
    else:
        axes = [arguments.get(name, at) % len(shape) for at, name in enumerate(("dim1", "dim2"))]
        length = _ANY_COUNT if arguments.get("offset") else apply("min", *(shape[x] for x in axes))
        shape = [*(size for axis, size in enumerate(shape) if axis not in axes), length]
    return shape
