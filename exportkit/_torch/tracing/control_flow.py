"""What Dynamo leaves behind when it reads the bodies of `torch.cond`, `while_loop` and `scan`."""

from __future__ import annotations

import contextlib
import io
import logging
import warnings
from collections.abc import Iterator
from pathlib import Path
from traceback import FrameSummary, walk_stack
from types import CodeType, FrameType
from typing import Any

import torch

from exportkit._torch import private_names

with private_names():
    from torch._dynamo.eval_frame import remove_from_cache
    from torch._dynamo.pgo import get_code_state
    from torch._higher_order_ops import scan

_TORCH = Path(torch.__file__).parent
_PACKAGE = Path(__file__).parents[2]
_WRAPPERS = [
    code
    for function in (torch.cond, torch.while_loop, scan)
    for code in function.__code__.co_consts
    if isinstance(code, CodeType)
]


def frames_in_body(error: BaseException) -> list[FrameSummary]:
    """The user's calls inside such a function at which an error arose, outermost first."""
    frames: list[Any] = getattr(error, "real_stack", None) or []
    return [f for f in frames if {_TORCH, _PACKAGE}.isdisjoint(Path(f.filename).parents)]


def is_guard_of_a_body(frame: FrameType) -> bool:
    """Whether Dynamo generated this function, to test what it assumed about a body's operands."""
    return (frame.f_code.co_filename, frame.f_code.co_name) == ("<string>", "guard")


def is_graph_of_a_body(frame: FrameType) -> bool:
    """Whether this is the code of a graph that torch has made for `cond` or a loop."""
    modules = (str(caller.f_globals.get("__name__")) for caller, _ in walk_stack(frame))
    return frame.f_code.co_filename.startswith("<eval_with_key>") and any(
        module.startswith("torch._higher_order_ops.") for module in modules
    )


def forget_compiled_bodies() -> None:
    """Empty Dynamo's caches for these three ops, so that a trace does not depend on earlier ones.

    In torch 2.13, all uses of one op share a cache. Testing the guards of an old entry puts
    conditions on the sizes of the new trace, and a size that differed last time is made dynamic.
    """
    states = get_code_state()
    for code in _WRAPPERS:
        remove_from_cache(code)
        for key in [k for k in states if (k.filename, k.name) == (code.co_filename, code.co_name)]:
            del states[key]


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Hide the logs, warnings and partial graphs that torch prints for a trace that fails."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(level)
