"""Checking that a call still works after the type of a graph's input has changed.

A run on fake values is not enough for that. Fake kernels accept dtypes that the real ones refuse,
such as an int8 weight for a float input, and they assume whatever holds for the example's sizes.
"""

from __future__ import annotations

import re
from collections.abc import Hashable
from typing import Any

import torch
from torch.fx import Node

from exportkit._errors import GraphError
from exportkit._graph.effects.memory import effects_of
from exportkit._graph.run import call_node
from exportkit._graph.types.fake_calls import FakeResult
from exportkit._graph.walk import flatten
from exportkit._text import counted
from exportkit._torch.generators import restoring_generators
from exportkit._torch.operators import schema_of
from exportkit._torch.shapes.assumptions import always_holds
from exportkit._torch.shapes.fake import FakeTensorMode, unset_fake_temporarily
from exportkit._torch.shapes.symbols import typical_size
from exportkit._torch.spellings import DTYPE_COMPLAINT


class CallChecks:
    """Checks the calls that read a changed value.

    Args:
        dtypes: Whether a dtype has changed.
        shapes: Whether a shape has changed.
    """

    def __init__(self, mode: FakeTensorMode, *, dtypes: bool, shapes: bool) -> None:
        self._mode, self._dtypes, self._shapes = mode, dtypes, shapes
        self._tried: set[Hashable] = set()

    def require_sizes(self, node: Node, result: FakeResult) -> None:
        """Raise `GraphError` if a call would work for only some of the sizes that it may get.

        A call such as `unbind` must also keep its number of results, which the graph relies on.
        """
        old: Any = node.meta.get("val")
        new = result.value
        lists = isinstance(old, tuple | list) and isinstance(new, tuple | list)
        if self._shapes and lists and len(old) != len(new):
            raise GraphError(
                f"node '{node.name}' would have {counted(len(new), 'result')} in place of "
                f"{len(old):,}. Export the model again with the new weight."
            )
        for condition in result.conditions if self._shapes else ():
            if not always_holds(self._mode, condition):
                raise GraphError(
                    f"node '{node.name}' would need {condition}, which does not hold for all the "
                    "sizes that the program accepts. Export the model again with the new weight."
                )

    def require_dtypes(self, node: Node) -> None:
        """Raise `GraphError` if the real ATen kernel refuses the dtypes of a call's inputs."""
        schema = schema_of(node.target)
        if not self._dtypes or schema is None or schema.namespace != "aten":
            return
        values = flatten([source.meta.get("val") for source in node.all_input_nodes])
        kinds = [(value.dtype, value.ndim) for value in values if isinstance(value, torch.Tensor)]
        key = node.target, tuple(kinds)
        if key in self._tried or effects_of(node).effectful or effects_of(node).asserts:
            return
        self._tried.add(key)
        try:
            with unset_fake_temporarily(), restoring_generators(), torch.no_grad():
                call_node(node, lambda source: _zeros(source.meta.get("val")))
        except (RuntimeError, TypeError, IndexError, ValueError, AssertionError) as error:
            # Any other error comes from the zeros, or from a device that this machine lacks.
            if re.search(DTYPE_COMPLAINT, str(error).partition("\n")[0]):
                raise GraphError(
                    f"node '{node.name}' cannot be run on its inputs: {error}"
                ) from error


def _zeros(value: Any) -> Any:
    """A real value of a recorded type, with the sizes of the example."""
    if isinstance(value, torch.Tensor):
        shape = [typical_size(size) for size in value.shape]
        return torch.zeros(shape, dtype=value.dtype, device=value.device)
    return typical_size(value) if isinstance(value, torch.SymInt) else value
