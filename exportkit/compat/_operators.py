"""Choosing which ops an export keeps. "CIA" is torch's `CompositeImplicitAutograd` kernel."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NoReturn

from exportkit._torch.tracing import composites
from exportkit._torch.tracing.composites import OpOverload
from exportkit._torch.tracing.exporter import without_type_assertions


def _is_cia_op(op: OpOverload) -> bool:
    """Whether torch implements this overload by calling other ops."""
    return composites.is_composite(op)


def _collect_all_valid_cia_ops_for_aten_namespace() -> set[OpOverload]:
    """The composite ATen ops that `run_decompositions` can keep whole."""
    return set(_aten_ops_to_keep())


@cache
def _aten_ops_to_keep() -> frozenset[OpOverload]:
    return frozenset(filter(composites.can_be_kept, composites.aten_operators()))


def _get_decomp_for_cia(op: OpOverload) -> Callable[..., Any]:
    """The entry for a table of decompositions that breaks a composite op up as torch would."""

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise AssertionError(f"{op} is not composite, so it needs a decomposition of its own")

    return composites.composite_kernel(op) or refuse


@contextmanager
def _disable_aten_to_metadata_assertions() -> Iterator[None]:
    """Within this block, export adds no `_assert_tensor_metadata` before each `to`."""
    with without_type_assertions():
        yield
