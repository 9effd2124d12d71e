"""Putting back what running a model's Python changes."""

from __future__ import annotations

import random
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

_Container = list[Any] | dict[Any, Any] | set[Any] | deque[Any]


@contextmanager
def restoring(*roots: Any) -> Iterator[None]:
    """Restore the random generators, and the modules, tensor attributes and containers in `roots`.

    The data of tensors needs no care, since a trace works on copies.
    """
    with ExitStack() as stack:
        for container in _containers(roots):
            stack.callback(_refill, container, _contents(container))
        stack.callback(random.setstate, random.getstate())
        if numpy := sys.modules.get("numpy"):
            stack.callback(numpy.random.set_state, numpy.random.get_state())
        gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
        stack.enter_context(torch.random.fork_rng(gpus, device_type="cuda"))
        yield


def _containers(roots: Any) -> Iterator[_Container]:
    pending, seen = [roots], set()
    while pending:
        value = pending.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, torch.nn.Module | torch.Tensor):
            pending.append(vars(value))
        elif isinstance(value, tuple):
            pending.extend(value)
        elif isinstance(value, list | dict | set | deque):
            yield value
            pending.extend(value.values() if isinstance(value, dict) else value)


def _contents(container: _Container) -> list[Any]:
    if isinstance(container, dict):
        return [part for item in container.items() for part in item]
    return list(container)


def _refill(container: _Container, contents: list[Any]) -> None:
    if list(map(id, _contents(container))) == list(map(id, contents)):
        return  # It may be a read-only subclass.
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(contents[::2], contents[1::2], strict=True):
            container[key] = value
    elif isinstance(container, set):
        container.update(contents)
    else:
        container.extend(contents)
