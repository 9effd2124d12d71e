"""The hooks through which `observe` sees the calls of a model."""

from __future__ import annotations

import copy
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NoReturn

import torch

from exportkit._errors import UnsupportedError
from exportkit._observe.record import Recorder


class _Running(threading.local):
    """The number of each call that a thread is in, or None for one that is not to be forgotten."""

    def __init__(self) -> None:
        self.numbers: list[int | None] = []


class Hooks:
    """Gives a recorder each call of a model that is not inside another call, or in an export."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._running = recorder, _Running()

    @contextmanager
    def on(self, model: torch.nn.Module) -> Iterator[None]:
        registrations: list[tuple[Callable[..., None], Callable[..., Any]]] = [
            (
                self._before,
                partial(model.register_forward_pre_hook, prepend=True, with_kwargs=True),
            ),
            (self._returned, model.register_forward_hook),
            (self._ended, partial(model.register_forward_hook, always_call=True)),
        ]
        with ExitStack() as stack:
            for function, register in registrations:
                hook = _Hook(function, stack)
                hook.handle = stack.enter_context(register(hook))
            yield

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Record no call that this thread makes in the block."""
        self._running.numbers.append(None)
        try:
            yield
        finally:
            self._running.numbers.pop()

    def _before(self, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        numbers = self._running.numbers
        numbers.append(None if numbers else self._recorder.add(args, kwargs))

    def _returned(self, *_: Any) -> None:
        if self._running.numbers:  # Otherwise the call began before the hooks were added.
            self._running.numbers[-1] = None

    def _ended(self, *_: Any) -> None:
        """This runs after every call, so one that still has its number has raised."""
        if self._running.numbers and (number := self._running.numbers.pop()) is not None:
            self._recorder.forget(number)


class _Hook:
    """A hook whose copy, in a copy of the model, does nothing and is removed with `stack`."""

    handle: Any

    def __init__(self, function: Callable[..., None], stack: ExitStack) -> None:
        self._function, self._stack = torch.compiler.disable(function), stack

    def __call__(self, *args: Any) -> None:
        if not torch.compiler.is_exporting():
            self._function(*args)

    def __deepcopy__(self, memo: dict[int, Any]) -> _Hook:
        twin = _Hook(lambda *_: None, self._stack)
        twin.handle = self._stack.enter_context(copy.deepcopy(self.handle, memo))
        return twin

    def __reduce__(self) -> NoReturn:
        raise UnsupportedError(
            "the model cannot be pickled while observe has hooks on it; save it after the block, "
            "or save its state_dict"
        )
