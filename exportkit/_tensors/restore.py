"""Undoing the side effects of running a model: on attributes, tensors and random generators."""

from __future__ import annotations

import dataclasses
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any

import torch

from exportkit._torch.generators import restoring_generators
from exportkit._torch.storage import storages_of

_Container = list[Any] | dict[Any, Any] | set[Any] | deque[Any]
_CONTAINERS = (list, dict, set, deque)


@contextmanager
def restoring(*roots: Any) -> Iterator[Callable[[], bool]]:
    """Restore the default random generators, and the attributes and containers in `roots`.

    It yields a function that says whether an attribute or a container has changed so far.
    """
    containers = [value for value in reachable(roots) if isinstance(value, _CONTAINERS)]
    # Empty containers are not copied, because each module has over a dozen of them for hooks.
    contents = {id(container): _contents(container) for container in containers if container}

    def changed() -> list[_Container]:
        filled = (each for each in containers if each or id(each) in contents)
        return [each for each in filled if not _holds(each, contents.get(id(each), []))]

    try:
        with restoring_generators():
            yield lambda: bool(changed())
    finally:
        # An unchanged container is left alone, because its class may forbid writing.
        for container in changed():
            _refill(container, contents.get(id(container), []))


@contextmanager
def restoring_data(*roots: Any) -> Iterator[None]:
    """Restore the values of the tensors and the states of the generators in `roots`.

    This is needed around an eager run. Tracing works on copies, so `restoring` is enough there.
    """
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


def beside_parameters(*roots: Any) -> list[Any]:
    """The tensors and generators in `roots` that are not parameters."""
    values = (v for v in reachable(roots) if isinstance(v, torch.Tensor | torch.Generator))
    return [value for value in values if not isinstance(value, torch.nn.Parameter)]


def _rewrite(memory: torch.Tensor, saved: torch.Tensor) -> None:
    if not torch.equal(memory, saved):  # Memory that is mapped from a file may be read-only.
        memory.copy_(saved)


def reachable(roots: Any, seen: set[int] | None = None) -> Iterator[Any]:
    """Each value that can be reached from `roots`, once.

    The search goes into containers, and into the attributes of modules, tensors, dataclasses and
    namespaces.

    Args:
        seen: The ids of values to leave out. Those of the values that are found are added.
    """
    pending, seen = [roots], set() if seen is None else seen
    while pending:
        value = pending.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        yield value
        if isinstance(value, torch.nn.Module | torch.Tensor) or _is_plain_object(value):
            pending.append(vars(value))
        elif isinstance(value, tuple | list | dict | set | deque):
            pending.extend(value.values() if isinstance(value, dict) else value)


def _is_plain_object(value: object) -> bool:
    is_plain = isinstance(value, SimpleNamespace) or dataclasses.is_dataclass(type(value))
    return is_plain and hasattr(value, "__dict__")


def _contents(container: _Container) -> list[Any]:
    """The items of a container. For a dict, keys and values alternate."""
    if isinstance(container, dict):
        return [part for item in container.items() for part in item]
    return list(container)


def _holds(container: _Container, contents: list[Any]) -> bool:
    return list(map(id, _contents(container))) == list(map(id, contents))


def _refill(container: _Container, contents: list[Any]) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(contents[::2], contents[1::2], strict=True):
            container[key] = value
    elif isinstance(container, set):
        container.update(contents)
    else:
        container.extend(contents)
