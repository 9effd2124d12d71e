"""Running the model and the program on one call, from the same state, and comparing them."""

from __future__ import annotations

import copy
import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram

from exportkit._contract.contract import InputContract
from exportkit._graph.walk import find_attribute
from exportkit._program.state.lookup import named_state
from exportkit._program.state.writes import Arguments, Left, ModelState
from exportkit._runtime.module import checked_module
from exportkit._symbolic.search import Sizes
from exportkit._tensors.compare import Difference, Tolerance, compare, leaves_by_path
from exportkit._tensors.copy import TensorCopier
from exportkit._tensors.restore import beside_parameters, reachable, restoring, restoring_data
from exportkit._text import clipped, listed
from exportkit._torch.generators import generator_states, has_drawn_since, seed_generators
from exportkit._torch.interception import intercepting
from exportkit._torch.storage import storage_key
from exportkit._torch.trees.pytree import pytree
from exportkit._verify.calls import Calls
from exportkit._verify.draws import Draws, Steering

# How many seeds a random model gets on the example's values.
_SEEDS = 4


@dataclass(frozen=True)
class RunFailure:
    path: str | None
    error: float | None
    message: str


@dataclass(frozen=True)
class _Call:
    """What both sides are asked to do.

    Attributes:
        cautious: Whether the values keep to the example's; see `Calls.values`.
        twice: Whether the call is made once before the one that is compared.
    """

    sizes: Sizes
    seed: int
    cautious: bool = False
    twice: bool = False


@dataclass(frozen=True)
class _RunRecord:
    """What one side did.

    Attributes:
        state: The tensors that it wrote, by qualified name.
        drew: Whether it drew random numbers.
        remembers: Whether it assigned to an attribute, which a later call may read.
        unused: The draws that nothing depends on. Only a steered run knows them.
        masks: How many dropout masks something depends on, in a steered run.
    """

    raised: str | None = None
    output: Any = None
    arguments: Left = field(default_factory=lambda: Left({}, {}, set()))
    state: dict[str, Any] = field(default_factory=dict)
    drew: bool = False
    remembers: bool = False
    unused: frozenset[int] = frozenset()
    masks: int = 0


class Runs:
    """Every run starts from the model's present state, and puts it back.

    Attributes:
        random_outputs: The paths that differed under one seed, and agreed with aligned draws.
    """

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
        self.random_outputs: dict[str, None] = {}
        self._state = state = ModelState(model, program)
        self._has_scanned = False
        # The weights are left out, as a copy for each run would cost more than the run.
        own = [*beside_parameters(model), *(find_attribute(model, name) for name in state.shared)]
        generators = [x for x in reachable(self._module) if isinstance(x, torch.Generator)]
        self._holds_generators = bool(generators)
        self._volatile = {
            model: [*own, *state.mutated.values()],
            self._module: [
                *generators,
                *(find_attribute(self._module, name) for name in state.mutated),
            ],
        }
        mutated = {name: each.value for name, each in named_state(program).items() if each.mutated}
        objects = {name: value for name, value in mutated.items() if name not in state.mutated}
        self._objects = {side: _places(side, objects) for side in self._volatile}
        with torch.no_grad():
            for name in state.shared:
                find_attribute(self._module, name).copy_(find_attribute(model, name))

    def failure_at(self, sizes: Sizes) -> RunFailure | None:
        """Raises `MemoryError` if the machine cannot hold a run."""
        call = _Call(sizes, seed=_SEEDS + sum(map(abs, sizes.values())) % 1000)
        expected = self._run(self._model, call)
        if expected.raised:
            cautious = replace(call, cautious=True)
            if not (again := self._run(self._model, cautious)).raised:
                call, expected = cautious, again
        return self._failure(call, expected)

    def failure_on_example(self, sizes: Sizes) -> RunFailure | None:
        """Try the example's own values, which `failure_at` varies, under a few seeds."""
        for seed in range(_SEEDS):
            call = _Call(sizes, seed, cautious=True)
            if (expected := self._run(self._model, call)).raised:
                return None
            if (failure := self._failure(call, expected)) or not expected.drew:
                return failure
        return None

    def undo_unnoticed_writes(self) -> bool:
        """Read all the weights, and say whether any had changed. Later runs watch those."""
        found = self._state.scan()
        self._state.put_back_parameters()
        return found

    def _failure(self, call: _Call, expected: _RunRecord) -> RunFailure | None:
        actual = self._run(self._module, call)
        if actual.raised or expected.raised:
            if call.twice and actual.raised and expected.raised:
                return None  # The first call may have filled a cache.
            return RunFailure(None, None, _raised(actual.raised, expected.raised))
        differences = self._differences(actual, expected)
        if actual.drew or expected.drew:
            differences = self._beyond_chance(call, differences)
        if differences:
            return _worst(differences)
        # State that only one side holds cannot be compared, but it shows in the next call.
        in_program = self._holds_generators or actual.state.keys() - expected.state.keys()
        if not call.twice and (expected.remembers or in_program):
            call = replace(call, twice=True)
            if failure := self._failure(call, self._run(self._model, call)):
                return replace(failure, message=f"in a second call, {failure.message}")
        return None

    def _beyond_chance(self, call: _Call, under_one_seed: list[Difference]) -> list[Difference]:
        """The differences that other draws do not explain, and those that a dropout hid."""
        if under_one_seed:
            aligned = self._steered(call, Steering(align=True))
            if aligned is None or aligned:
                return aligned or under_one_seed
            self.random_outputs |= dict.fromkeys(each.path for each in under_one_seed)
        return self._steered(call, Steering(align=bool(under_one_seed), keep_all=True)) or []

    def _steered(self, call: _Call, steering: Steering) -> list[Difference] | None:
        """The differences with steered draws, or None if both cannot be steered alike."""
        expected = self._run(self._model, call, steering)
        if expected.raised or (steering.keep_all and not expected.masks):
            return None
        actual = self._run(self._module, call, steering)
        if actual.raised or (steering.keep_all and actual.masks != expected.masks):
            return None
        differences = self._differences(actual, expected)
        if differences and steering.align and (actual.unused or expected.unused):
            expected = self._run(self._model, call, replace(steering, unused=expected.unused))
            actual = self._run(self._module, call, replace(steering, unused=actual.unused))
            if not (actual.raised or expected.raised):
                return self._differences(actual, expected)
        return differences

    def _differences(self, actual: _RunRecord, expected: _RunRecord) -> list[Difference]:
        return [
            *compare(actual.output, expected.output, self._tolerance),
            *actual.arguments.differences(expected.arguments, self._tolerance),
            *self._state.differences(actual.state, expected.state, self._tolerance),
        ]

    def _run(self, module: nn.Module, call: _Call, steering: Steering | None = None) -> _RunRecord:
        with self._from_the_start(module, call.seed) as has_assigned:
            draws = Draws(steering or Steering(), call.seed)
            generators = generator_states()
            for _ in range(1 + call.twice):
                with _out_of_memory_as_such():
                    values = self.calls.values(call.sizes, cautious=call.cautious)
                args, kwargs = self.calls.call(values)
                arguments = Arguments(self.calls.by_name((args, kwargs)))
                try:
                    with (
                        _out_of_memory_as_such(),
                        intercepting(draws) if steering else nullcontext(),
                    ):
                        output = module(*args, **kwargs)
                except MemoryError:
                    raise
                except Exception as error:
                    first_line = clipped(str(error).strip().partition("\n")[0], 200)
                    return _RunRecord(f"{type(error).__name__}: {first_line}".removesuffix(": "))
            left, state = arguments.left(), self._written(module)
            held = [find_attribute(module, name) for name in state]
            unused = draws.unused_by((leaves_by_path(output, ""), left.given, left.now, held))
            return _RunRecord(
                output=_kept(output, [*self._volatile[module], *held]),
                arguments=left,
                state=state,
                drew=has_drawn_since(generators),
                remembers=has_assigned(),
                unused=unused,
                masks=len(draws.masks - unused),
            )

    def _written(self, module: nn.Module) -> dict[str, Any]:
        if module is not self._model:
            return self._state.written_by(module)
        if not self._has_scanned:
            self._has_scanned = True
            self._state.scan()
        return self._state.written()

    @contextmanager
    def _from_the_start(self, module: nn.Module, seed: int) -> Iterator[Callable[[], bool]]:
        """The block of one run. It yields what `restoring` does."""
        with ExitStack() as stack:
            is_model = module is self._model
            if is_model:
                stack.callback(self._state.put_back_parameters)
            has_assigned = stack.enter_context(restoring(module if is_model else None))
            stack.enter_context(restoring_data(self._volatile[module]))
            stack.enter_context(_comparable(seed))
            # A custom object cannot be put back as it was, so a run gets a copy.
            for owner, key, value in self._objects[module]:
                setattr(owner, key, copy.deepcopy(value))
            yield has_assigned


def _worst(differences: list[Difference]) -> RunFailure:
    worst = max(differences, key=lambda each: math.inf if each.error is None else each.error)
    others = [each.path for each in differences if each is not worst]
    also = f"; {listed(others)} {'differs' if len(others) == 1 else 'differ'} too" if others else ""
    return RunFailure(worst.path, worst.error, f"{worst}{also}")


def _places(root: nn.Module, objects: dict[str, Any]) -> list[tuple[nn.Module, str, Any]]:
    """The owner, attribute and value of each object, found by name or by identity."""
    wanted = {
        id(value) for name in objects for value in (objects[name], find_attribute(root, name))
    }
    return [
        (owner, key, value)
        for owner in root.modules()
        for key, value in vars(owner).items()
        if value is not None and id(value) in wanted
    ]


def _kept(result: Any, volatile: list[Any]) -> Any:
    """The result, safe from the restoring of the state that it may be a view of."""
    memory = {storage_key(value) for value in volatile}
    views = [x for x in leaves_by_path(result, "").values() if storage_key(x) in memory]
    if not any(isinstance(view, torch.Tensor) for view in views):
        return result
    return pytree.tree_map_only(torch.Tensor, TensorCopier(), result)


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
    seed_generators(seed)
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
