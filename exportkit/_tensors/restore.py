"""Undoing the side effects of running a model: on attributes, tensors and random generators."""

from __future__ import annotations

import dataclasses
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from logging import Logger
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

from exportkit._torch.generators import restoring_generators
from exportkit._torch.shapes.fake import fake_mode_of
from exportkit._torch.shapes.symbols import SYMBOLIC
from exportkit._torch.storage import storages_of

_Container = list[Any] | dict[Any, Any] | set[Any] | deque[Any]
_CONTAINERS = (list, dict, set, deque)
_NO_HELPERS = (torch.nn.Module, torch.Tensor, type, ModuleType, Logger)
_HELPER_DEPTH = 3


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
def unharmed_by_tracing(model: torch.nn.Module, inputs: list[Any]) -> Iterator[None]:
    """Undo what a trace does to a model, and to the modules among its inputs.

    The model's Python runs, and may store fake tensors anywhere. torch fakes only parameters and
    buffers, so a write to any other tensor of the model is real.
    """
    roots = [model, *(each for each in inputs if isinstance(each, torch.nn.Module))]
    faked = {id(x) for root in roots for x in (*root.parameters(), *root.buffers())}
    seen: set[int] = set()
    owned = list(reachable(roots, seen))
    with ExitStack() as stack:
        stack.enter_context(restoring(roots))
        tensors = [x for x in owned if isinstance(x, torch.Tensor) and id(x) not in faked]
        stack.enter_context(restoring_data([x for x in tensors if storages_of(x)]))
        for holders in _helpers(owned, seen):
            stack.enter_context(_restoring_if_traced(holders))
        yield


def _helpers(owned: list[Any], seen: set[int]) -> Iterator[list[_Container]]:
    """The containers in the class attributes of a model's modules, and in its helpers.

    A *helper* is an object that the model holds, and into which `reachable` does not look.
    """
    classes = {cls for x in owned if isinstance(x, torch.nn.Module) for cls in type(x).__mro__}
    holders: list[Any] = [[*vars(cls).values()] for cls in classes]
    pending = owned
    for _ in range(_HELPER_DEPTH):
        objects = (x for x in pending if not isinstance(x, _NO_HELPERS) and not _is_plain_object(x))
        # On Python 3.12 a `TypeVar` has room for a `__dict__`, but does not show it.
        holders += [vars(x) for x in objects if type(x).__dictoffset__ and hasattr(x, "__dict__")]
        pending = []
        for holder in holders:
            found = list(reachable(holder, seen))
            pending += found
            yield [each for each in found if isinstance(each, _CONTAINERS)]
        holders = []


@contextmanager
def _restoring_if_traced(containers: list[_Container]) -> Iterator[None]:
    """Other code may share these containers, so they are restored only if a trace got into one."""
    contents = [_contents(each) for each in containers]
    try:
        yield
    finally:
        pairs = zip(containers, contents, strict=True)
        changed = [(each, old) for each, old in pairs if not _holds(each, old)]
        if any(map(_is_traced, reachable([each for each, _ in changed]))):
            for container, old in changed:
                _refill(container, old)


def _is_traced(value: object) -> bool:
    return isinstance(value, SYMBOLIC) or fake_mode_of(value) is not None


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
