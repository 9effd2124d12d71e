"""Putting back what running a model's Python changes."""

from __future__ import annotations

import random
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from exportkit._torch.real_values import storages_of

_Container = list[Any] | dict[Any, Any] | set[Any] | deque[Any]
_CONTAINERS = (list, dict, set, deque)


@contextmanager
def restoring(*roots: Any) -> Iterator[None]:
    """Restore the global random generators, and the attributes and containers in `roots`."""
    with ExitStack() as stack:
        containers = [value for value in reachable(roots) if isinstance(value, _CONTAINERS)]
        # One callback for all: a module has over a dozen containers, mostly empty ones for hooks.
        stack.callback(_refill_all, containers, {id(c): _contents(c) for c in containers if c})
        stack.callback(random.setstate, random.getstate())
        if numpy := sys.modules.get("numpy"):
            stack.callback(numpy.random.set_state, numpy.random.get_state())
        gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
        stack.enter_context(torch.random.fork_rng(gpus, device_type="cuda"))
        yield


@contextmanager
def restoring_data(*roots: Any) -> Iterator[None]:
    """Restore the tensors and generators in `roots`. A trace needs none of this: it copies them."""
    with ExitStack() as stack:
        storages = set()
        for value in reachable(roots):
            if isinstance(value, torch.Generator):
                stack.callback(value.set_state, value.get_state())
            elif isinstance(value, torch.Tensor):
                if type(value) in (torch.Tensor, torch.nn.Parameter):
                    stack.callback(setattr, value, "data", value.data)
                storages.update(storages_of(value))
        for storage in storages:
            memory = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
            stack.callback(_rewrite, memory, memory.clone())
        yield


def _rewrite(memory: torch.Tensor, saved: torch.Tensor) -> None:
    if not torch.equal(memory, saved):  # It may be mapped from a file.
        memory.copy_(saved)


def reachable(roots: Any) -> Iterator[Any]:
    """Each value that containers and the attributes of modules and tensors lead to, once."""
    pending, seen = [roots], set()
    while pending:
        value = pending.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        yield value
        if isinstance(value, torch.nn.Module | torch.Tensor):
            pending.append(vars(value))
        elif isinstance(value, tuple | list | dict | set | deque):
            pending.extend(value.values() if isinstance(value, dict) else value)


def _contents(container: _Container) -> list[Any]:
    if isinstance(container, dict):
        return [part for item in container.items() for part in item]
    return list(container)


def _refill_all(containers: list[_Container], contents: dict[int, list[Any]]) -> None:
    for container in containers:
        if container or id(container) in contents:
            _refill(container, contents.get(id(container), []))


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
