"""The parts of torch's exporter that the helpers in `compat` must share with it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from exportkit._torch import private_names
from exportkit._torch.shapes.fake import FakeTensorMode

with private_names():
    from torch._export.passes.lift_constants_pass import ConstantAttrMap
    from torch._guards import TracingContext, active_fake_mode
    from torch.fx.proxy import _COPY_META_FIELDS as TRACED_META_KEYS

__all__ = ["TRACED_META_KEYS", "ConstantAttrMap", "active_fake_mode", "tracing_fake_mode"]


def tracing_fake_mode() -> FakeTensorMode | None:
    """The fake mode of the export or compilation that is under way, if any is."""
    context = TracingContext.try_get()
    return None if context is None else context.fake_mode


@contextmanager
def without_type_assertions() -> Iterator[None]:
    """Keep the exporter from putting a check of dtype and device before each `to`."""
    with private_names():
        from torch._export import utils

        before = utils._DISABLE_ATEN_TO_ASSERTION_PASS
    utils._DISABLE_ATEN_TO_ASSERTION_PASS = True
    try:
        yield
    finally:
        utils._DISABLE_ATEN_TO_ASSERTION_PASS = before
