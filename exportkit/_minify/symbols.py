"""The fake values of a case's nodes, and the symbols in their sizes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_symbols, free_unbacked_symbols

from exportkit._torch.shapes.fake import fake_mode_of
from exportkit._torch.shapes.symbols import expression

# Export and `make_fx` use the first key, and `torch.compile` the second.
_KEYS = ("val", "example_value")


def fake_key(node: Node) -> str | None:
    """The key under which a node's metadata has a fake value."""
    return next((key for key in _KEYS if key in node.meta), None)


def fake_value(node: Node) -> Any:
    return node.meta.get(fake_key(node) or "val")


def input_meta(node: Node) -> dict[str, Any]:
    """The metadata of a placeholder that stands for `node`."""
    return {key: _unshared(node.meta[key]) for key in _KEYS if key in node.meta}


def symbolic_shape(fake: Any) -> tuple[tuple[int, Any], ...]:
    """The axes whose size is not a fixed number, each with its expression."""
    sizes = enumerate(map(_expression, _sizes(fake)))
    return tuple((axis, size) for axis, size in sizes if size is not None and size.free_symbols)


def sizes_of(fake: Any, real: Any) -> Iterator[tuple[Any, tuple[torch.SymInt, int]]]:
    """For each size of `fake` that is a bare symbol: the symbol, its `SymInt` and its value."""
    for size, number in zip(_sizes(fake), _sizes(real), strict=False):
        if (symbol := _expression(size)) is not None and symbol.is_Symbol:
            yield symbol, (size, number)


def unbound_symbols(inputs: Iterable[Any]) -> list[Any]:
    """The symbols that these fake inputs depend on, but that no size is equal to by itself."""
    fakes = [fake for fake in inputs if isinstance(fake, torch.Tensor | torch.SymInt)]
    bound = {_expression(size) for fake in fakes for size in _sizes(fake)}
    return sorted(set(free_symbols(fakes)) - bound, key=str)


def binds_size(placeholder: Node) -> bool:
    """Whether an input is a symbolic size, which a compiler may need though no node reads it."""
    return isinstance(fake_value(placeholder), torch.SymInt)


def shape_symbols(node: Node) -> set[Any]:
    """The symbols in a node's sizes."""
    return {symbol for _, size in symbolic_shape(fake_value(node)) for symbol in size.free_symbols}


def has_size_from_data(node: Node) -> bool:
    fake = fake_value(node)
    return isinstance(fake, torch.Tensor | torch.SymInt) and bool(free_unbacked_symbols(fake))


def _sizes(value: Any) -> Iterable[Any]:
    if isinstance(value, torch.Tensor):
        return () if value.is_nested else value.shape
    return (value,) if isinstance(value, int | torch.SymInt) else ()


def _expression(size: Any) -> Any:
    return expression(size) if isinstance(size, torch.SymInt) else None


def _unshared(fake: Any) -> Any:
    """A fake copy with its own memory. Otherwise a tracer may assume that two inputs alias."""
    mode = fake_mode_of(fake)
    if mode is None or fake.layout is not torch.strided or fake.is_nested:
        return fake
    with mode:
        result = torch.empty_strided(
            fake.shape, fake.stride(), dtype=fake.dtype, device=fake.device
        )
    return result.requires_grad_(fake.requires_grad)
