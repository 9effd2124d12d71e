"""The default random generators: those of torch's devices, of NumPy and of Python.

Each type of device has a module, such as `torch.cuda`, with `device_count()`,
`get_rng_state(index)` and `set_rng_state(state, index)`. `torch.random.fork_rng` handles one type
at a time and initializes its devices, which is slow and breaks a later `os.fork`. The functions
here leave a type of device alone until something else has initialized it.
"""

from __future__ import annotations

import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy
import torch

States = dict[str, list[torch.Tensor]]
"""For each type of device, the state of the generator of each device."""


@contextmanager
def restoring_generators() -> Iterator[None]:
    """Put back every default generator at the end of the block."""
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(numpy.random.set_state, numpy.random.get_state())
        stack.callback(_set_states, generator_states())
        yield


def generator_states() -> States:
    """The states of torch's generators on the CPU and on every device in use."""
    states = {"cpu": [torch.get_rng_state()]}
    for name, module in _initialized_devices().items():
        states[name] = [module.get_rng_state(index) for index in range(module.device_count())]
    return states


def has_drawn_since(states: States) -> bool:
    """Whether a random number was drawn from one of torch's generators since it had this state."""
    now = generator_states()
    return not all(all(map(torch.equal, now[name], states[name])) for name in states)


def seed_generators(seed: int) -> None:
    """Seed torch's generators that are in use.

    `torch.manual_seed` would also seed devices that are initialized later, which cannot be undone.
    """
    torch.default_generator.manual_seed(seed)
    for module in _initialized_devices().values():
        if seed_all := getattr(module, "manual_seed_all", getattr(module, "manual_seed", None)):
            seed_all(seed)


def _set_states(states: States) -> None:
    torch.set_rng_state(states["cpu"][0])
    for name, module in _initialized_devices().items():
        if name in states:
            for index, state in enumerate(states[name]):
                module.set_rng_state(state, index)
        else:
            # These devices were initialized after the states were taken, so reset them.
            for generator in getattr(module, "default_generators", ()):
                generator.manual_seed(generator.initial_seed())


def _initialized_devices() -> dict[str, Any]:
    """The module of each type of device in use. The types are those of `torch.manual_seed`."""
    names = ("cuda", "xpu", "mtia", "mps", torch._C._get_privateuse1_backend_name())
    modules: dict[str, Any] = {name: vars(torch).get(name) for name in names}
    return {
        name: module
        for name, module in modules.items()
        # MPS is always ready, and has no `is_initialized`.
        if hasattr(module, "get_rng_state") and getattr(module, "is_initialized", lambda: True)()
        if module.device_count()
    }
