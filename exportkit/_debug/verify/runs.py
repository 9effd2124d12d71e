"""Running the model and the program on one call, from the same state, and comparing them."""

from __future__ import annotations

import copy
import math
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram

from exportkit._debug.compare import Difference, Tolerance, compare
from exportkit._debug.restore import reachable, restoring, restoring_data
from exportkit._debug.verify.calls import Calls
from exportkit._graph.effects import effects_of
from exportkit._inputs.contract import InputContract
from exportkit._inputs.module import checked_module
from exportkit._inputs.sizes import Sizes
from exportkit._inputs.text import clipped, counted
from exportkit._program.state import named_state
from exportkit._torch.pytree import pytree
from exportkit._torch.storage import storage_key

_DRAWS = 6
# How much further from the model than the model is from itself a random output may be.
_NOISE_MARGIN = 2


@dataclass(frozen=True)
class Failure:
    path: str | None
    error: float | None
    message: str


@dataclass(frozen=True)
class _Outcome:
    raised: str | None = None
    output: Any = None
    after: dict[str, torch.Tensor] = field(default_factory=dict)
    """The inputs and the mutated state, as the call left them."""


class Runs:
    """Every run starts from the model's present state, and puts it back."""

    def __init__(
        self,
        model: nn.Module,
        program: ExportedProgram,
        contract: InputContract,
        tolerance: Tolerance,
    ) -> None:
        self._model = model
        self._module = checked_module(program, contract)
        self._tolerance = tolerance
        self.calls = Calls(program, contract)
        self.random_outputs: list[str] = []
        self._may_draw = any(effects_of(node).random for node in program.graph.nodes)
        mutated = {name: each.value for name, each in named_state(program).items() if each.mutated}
        tensors = {name: x for name, x in mutated.items() if isinstance(x, torch.Tensor)}
        self._mutated = [name for name, x in tensors.items() if _is_like(_find(model, name), x)]
        # The weights are left out, as a copy for each run would cost more than the run.
        own = [*_beside_parameters(model), *(_find(model, name) for name in self._mutated)]
        self._volatile = {
            model: [*own, *tensors.values()],
            self._module: [_find(self._module, name) for name in tensors],
        }
        objects = {name: value for name, value in mutated.items() if name not in tensors}
        self._objects = {side: _places(side, objects) for side in self._volatile}
        with torch.no_grad():
            for name in self._mutated:
                _find(self._module, name).copy_(_find(model, name))

    def failure_at(self, sizes: Sizes) -> Failure | None:
        """Raises `MemoryError` if the machine cannot hold a run."""
        cautious = False
        expected = self._run(self._model, sizes, cautious)
        if expected.raised and not (again := self._run(self._model, sizes, True)).raised:
            expected, cautious = again, True
        actual = self._run(self._module, sizes, cautious)
        if actual.raised or expected.raised:
            return Failure(None, None, _raised(actual.raised, expected.raised))
        differences = [
            difference
            for difference in self._differences(actual, expected)
            if difference.error is None or difference.path not in self.random_outputs
        ]
        if not differences:
            return None
        worst = max(differences, key=lambda each: math.inf if each.error is None else each.error)
        others = counted(len(differences) - 1, "other value differs", "other values differ")
        message = f"{worst}; {others}" if len(differences) > 1 else str(worst)
        return Failure(worst.path, worst.error, message)

    def find_random_outputs(self, sizes: Sizes) -> None:
        """Note the outputs that differ under one seed by no more than the model's own noise.

        A decomposed random op may use the generator in another way than the op it came from.
        """
        if not self._may_draw:
            return
        apart: dict[str, float] = defaultdict(float)
        noise: dict[str, float] = defaultdict(float)
        first = self._run(self._model, sizes, False)
        for seed in range(1, _DRAWS + 1):
            expected = self._run(self._model, sizes, False, seed)
            actual = self._run(self._module, sizes, False, seed)
            if first.raised or expected.raised or actual.raised:
                return
            for largest, other in ((apart, actual), (noise, first)):
                for difference in self._differences(other, expected):
                    largest[difference.path] = max(largest[difference.path], difference.error or 0)
        self.random_outputs = [p for p in apart if 0 < apart[p] <= _NOISE_MARGIN * noise[p]]

    def _differences(self, actual: _Outcome, expected: _Outcome) -> list[Difference]:
        found = compare(actual.output, expected.output, self._tolerance)
        for path, value in expected.after.items():
            found += compare(actual.after.get(path), value, self._tolerance, path=path)
        return found

    def _run(self, module: nn.Module, sizes: Sizes, cautious: bool, seed: int = 0) -> _Outcome:
        with _out_of_memory_as_such():
            values = self.calls.values(sizes, cautious=cautious)
        args, kwargs = self.calls.call(values)
        attributes = [module] if module is self._model else []
        with restoring(*attributes), restoring_data(self._volatile[module]), _comparable(seed):
            # A custom object cannot be put back as it was, so a run gets a copy.
            for owner, key, value in self._objects[module]:
                setattr(owner, key, copy.deepcopy(value))
            try:
                with _out_of_memory_as_such():
                    output = module(*args, **kwargs)
            except MemoryError:
                raise
            except Exception as error:
                first_line = clipped(str(error).strip().partition("\n")[0], 200)
                return _Outcome(f"{type(error).__name__}: {first_line}".removesuffix(": "))
            state = {f"self.{name}": _find(module, name) for name in self._mutated}
            after = {path: x for path, x in (values | state).items() if isinstance(x, torch.Tensor)}
            return _Outcome(None, *_kept((output, after), self._volatile[module]))


def _find(module: nn.Module, name: str) -> Any:
    try:
        return attrgetter(name)(module)
    except AttributeError:
        return None


def _is_like(value: object, other: torch.Tensor) -> bool:
    if not isinstance(value, torch.Tensor):
        return False
    return (value.shape, value.dtype) == (other.shape, other.dtype)


def _places(root: nn.Module, objects: dict[str, Any]) -> list[tuple[nn.Module, str, Any]]:
    """The owner, attribute and value of each object, found by name or by identity."""
    wanted = {id(value) for name in objects for value in (objects[name], _find(root, name))}
    return [
        (owner, key, value)
        for owner in root.modules()
        for key, value in vars(owner).items()
        if value is not None and id(value) in wanted
    ]


def _beside_parameters(model: nn.Module) -> list[Any]:
    values = (v for v in reachable(model) if isinstance(v, torch.Tensor | torch.Generator))
    return [value for value in values if not isinstance(value, nn.Parameter)]


def _kept(result: Any, volatile: list[Any]) -> Any:
    """The result, safe from the restoring of the state that it may be a view of."""
    memory = {storage_key(value) for value in volatile}
    views = [leaf for leaf in pytree.tree_leaves(result) if storage_key(leaf) in memory]
    return copy.deepcopy(result) if views else result


def _raised(program: str | None, model: str | None) -> str:
    if program is None:
        return f"the program returns a result, but the model raises {model}"
    if model is None:
        return f"the program raises {program}"
    if program == model:
        return f"the program and the model raise {program}"
    return f"the program raises {program}; the model raises {model}"


@contextmanager
def _comparable(seed: int) -> Iterator[None]:
    """The settings of a run. The caller restores the generators."""
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(seed)
    with ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        # Without grad, nn.TransformerEncoder takes a shortcut that puts zeros where the padding is.
        attention = torch.backends.mha
        stack.callback(attention.set_fastpath_enabled, attention.get_fastpath_enabled())
        attention.set_fastpath_enabled(False)
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        yield


@contextmanager
def _out_of_memory_as_such() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if isinstance(error, torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error):
            raise MemoryError from error
        raise
