"""The quickest check of tensors that this installation has."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from typing import Any

from exportkit._contract.check.generate import Accept, generate_check
from exportkit._contract.check.library import ArrayLibrary
from exportkit._contract.plan import Plan
from exportkit._contract.steps import CheckStep

_MAX_LEAVES_AT_ONCE = 1000
"""With more leaves, the Python form takes long to compile, so that waits until it is needed."""


@dataclass(frozen=True)
class QuickCheck:
    """Forms of one check. Each gives None if the explainer must judge the call.

    Attributes:
        accept: Gives the graph's inputs.
        judge: May give any other value for a good call, which is quicker.
        in_python: Gives the graph's inputs, and can be traced by `torch.compile`.
    """

    accept: Accept
    judge: Callable[[tuple[Any, ...], dict[str, Any]], object]
    in_python: Accept


def quick_check(
    plan: Plan, library: ArrayLibrary, more_steps: Iterable[CheckStep] = ()
) -> QuickCheck:
    more_steps = tuple(more_steps)
    generate = cache(lambda: generate_check(plan, library, more_steps))
    if library.array.__module__ != "torch" or why_not_compiled():
        return QuickCheck(generate(), generate(), generate())
    from exportkit._contract.check.compiled.lower import lower
    from exportkit._torch.modes import outside_the_trace

    generated: list[Accept] = []

    @outside_the_trace
    def make_sure() -> bool:
        generated[:] = [generate()]
        return True

    def when_needed(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...] | None:
        make_sure()
        return generated[0](args, kwargs)

    in_python = generate() if len(plan.leaves) <= _MAX_LEAVES_AT_ONCE else when_needed
    check = lower(plan, more_steps, _exchange_api(), in_python)
    return QuickCheck(check.accept, check.judge, in_python)


@cache
def why_not_compiled() -> str:
    """Why tensors are checked in Python, or nothing if they are checked in C."""
    try:
        from exportkit._contract.check.compiled import machine
    except ImportError:
        return "the C extension was not built; install exportkit again with a C compiler"
    if importlib.util.find_spec("torch") is None:
        return "torch is not installed"
    return "" if machine.is_usable(_exchange_api()) else "this torch lacks DLPack's C exchange API"


def _exchange_api() -> object:
    import torch

    return getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
