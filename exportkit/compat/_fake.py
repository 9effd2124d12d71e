"""The fake mode and shape environment of a graph."""

from __future__ import annotations

from torch.fx import GraphModule
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from exportkit._graph.types.fake import detect_fake_mode
from exportkit._graph.walk import placeholders
from exportkit._torch.shapes.fake import FakeTensorMode, fake_mode_of
from exportkit._torch.tracing.exporter import active_fake_mode, tracing_fake_mode
from exportkit.compat._errors import raising


def _detect_fake_mode_from_gm(gm: GraphModule) -> FakeTensorMode | None:
    """The mode of the trace under way, else that of the graph, else the active one, else None.

    An exporter's passes may leave values of other modes on inner nodes. So those nodes are read
    only if the placeholders have no mode, or several.
    """
    if traced := tracing_fake_mode():
        return traced
    modes = {fake_mode_of(node.meta.get("val")) for node in placeholders(gm.graph)} - {None}
    if len(modes) == 1:
        return modes.pop()
    with raising(AssertionError):
        return detect_fake_mode(gm) or active_fake_mode()


def _get_shape_env_from_gm(gm: GraphModule) -> ShapeEnv | None:
    """The shape environment of the mode that `_detect_fake_mode_from_gm` finds, or None."""
    mode = _detect_fake_mode_from_gm(gm)
    return None if mode is None else mode.shape_env
