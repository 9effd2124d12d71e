"""Telling whether a case's loops end. Removing an op can make a `while_loop` endless."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch

from exportkit._graph.walk import all_nodes, graph_modules
from exportkit._minify.case import Case
from exportkit._minify.eager import EagerRun
from exportkit._torch.operators import higher_order_name


def body_call_limit(case: Case) -> int:
    """How many calls of bodies to allow in the cases that are made from this one."""
    return 100 + 10 * _body_calls(case, math.inf)


def ends_within(case: Case, limit: int) -> bool:
    """Whether a run of the case calls bodies at most `limit` times."""
    return _body_calls(case, limit) <= limit


def _body_calls(case: Case, limit: float) -> int:
    names = (higher_order_name(node.target) or "" for node in all_nodes(case.module))
    if not any(name.startswith("while_loop") for name in names):
        return 0
    with torch.no_grad():  # With grad, torch runs a trace of each body, which skips the hooks.
        return _BodyCallCounter(case, limit).calls


class _BodyCallCounter(EagerRun):
    def __init__(self, case: Case, limit: float) -> None:
        self.calls = 0
        self._limit = limit
        super().__init__(case.module, case.inputs)

    def before_run(self, attributes: Mapping[str, Any]) -> None:
        for value in attributes.values():
            for body in graph_modules(value) if isinstance(value, torch.nn.Module) else ():
                body.register_forward_pre_hook(self._count)

    def _count(self, body: torch.nn.Module, args: Any) -> None:
        self.calls += 1
        if self.calls > self._limit:
            raise RuntimeError("too many rounds")
