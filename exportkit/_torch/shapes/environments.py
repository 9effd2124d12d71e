"""Repairing and copying shape environments, so that `run_decompositions` accepts a program.

A shape environment is torch's record of the symbols of a trace, with their ranges and guards.
"""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import ShapeEnv, has_free_symbols

from exportkit._torch import private_names
from exportkit._torch.shapes.fake import FakeTensorMode, fake_like, fake_mode_of
from exportkit._torch.shapes.symbols import SYMBOLIC

with private_names():
    from torch._dynamo.source import ConstantSource


def mode_of_inputs(graph: torch.fx.Graph) -> FakeTensorMode | None:
    """The fake mode of the first placeholder that has one. No other node is read."""
    values = (node.meta.get("val") for node in graph.find_nodes(op="placeholder", sort=False))
    return next(filter(None, map(fake_mode_of, values)), None)


def mend_loaded_(module: torch.fx.GraphModule) -> None:
    """Let a loaded graph with a size such as `2*n` be decomposed.

    `torch.export.load` puts the range of such a size into the table of the ranges of symbols.
    Nothing looks it up there, and it makes `run_decompositions` fail, so it is deleted. Programs
    that share the environment lose nothing, as their `range_constraints` still have the range.
    """
    mode = mode_of_inputs(module.graph)
    if mode is not None and mode.shape_env is not None:
        ranges = mode.shape_env.var_to_range
        for size in [size for size in ranges if not size.is_Symbol]:
            del ranges[size]


def mode_without_inputs(shape_env: ShapeEnv) -> FakeTensorMode:
    """A new mode that knows the same symbols and facts, but not which inputs they came from.

    A loaded program's mode is like this: torch derives no guards from it.
    """
    result = copy.copy(shape_env)
    for name, value in vars(shape_env).items():
        if isinstance(value, dict | list | set):
            vars(result)[name] = copy.copy(value)
    result.var_to_sources = {s: [ConstantSource(s.name)] for s in shape_env.var_to_sources}
    result.guards = []
    result.deferred_runtime_asserts = {}
    result.fake_tensor_cache = {}
    result.tracked_fakes = None
    return FakeTensorMode(shape_env=result, allow_non_fake_inputs=True, export=True)


def moved_to_mode(
    mode: FakeTensorMode, value: Any, renames: Mapping[Any, Any] | None = None
) -> Any:
    """The same fake tensor or symbolic number in `mode`, with these symbols in place of others.

    Any other value is returned as it is.
    """
    if isinstance(value, SYMBOLIC):
        node = value.node
        expr = node._expr.xreplace(renames or {})
        return type(value)(SymNode(expr, mode.shape_env, node.pytype, node.hint))
    if fake_mode_of(value) is None:
        return value
    if not has_free_symbols(value):
        return fake_like(value, mode)
    shape = [moved_to_mode(mode, size, renames) for size in value.shape]
    strides = [moved_to_mode(mode, step, renames) for step in value.stride()]
    with mode:
        return torch.empty_strided(shape, strides, dtype=value.dtype, device=value.device)
