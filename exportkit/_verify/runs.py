"""Running the model or the program once, and recording all that the run did.

A side is either of the two. Every run starts from the same state, and puts that state back.
"""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, TypeGuard

import torch
from torch import nn
from torch.export import ExportedProgram

from exportkit._contract.contract import InputContract, plan_of
from exportkit._errors import InputError, UnsupportedError
from exportkit._graph.walk import find_attribute
from exportkit._program.state.lookup import named_state
from exportkit._program.state.writes import Arguments, ArgumentsAfter, ModelState
from exportkit._pytree.ignored import standing_in
from exportkit._runtime.guards.api import Checked
from exportkit._runtime.module import checked_module
from exportkit._symbolic.search import Sizes
from exportkit._tensors.compare import leaves_by_path
from exportkit._tensors.copy import TensorCopier
from exportkit._tensors.rehearsal import rehearsing
from exportkit._tensors.restore import beside_parameters, reachable, restoring, restoring_data
from exportkit._text import error_summary, listed
from exportkit._torch.errors import is_out_of_memory
from exportkit._torch.generators import generator_states, has_drawn_since, seed_generators
from exportkit._torch.interception import intercepting
from exportkit._torch.storage import storage_key
from exportkit._torch.trees.pytree import pytree
from exportkit._verify.calls import CallMaker
from exportkit._verify.draws import Draws, Steering


@dataclass(frozen=True)
class RunSetup:
    """How to make a run. Both sides get the same setup.

    Attributes:
        cautious: Whether the values stay close to the example's; see `CallMaker.values`.
        twice: Whether the call is made once before the one that is compared.
    """

    sizes: Sizes
    seed: int
    cautious: bool = False
    twice: bool = False


@dataclass(frozen=True)
class RunRecord:
    """What one side did.

    Attributes:
        raised: The first line of its exception, if it raised one.
        arguments: The arguments as it left them.
        state: The tensors that it wrote, by qualified name.
        drew: Whether it drew random numbers.
        assigned: Whether it assigned to an attribute, which a later call may read.
        unused: The draws that nothing depends on. Only a steered run knows them.
        masks: How many of its dropout masks were used. Only a steered run knows that.
    """

    raised: str | None = None
    output: Any = None
    arguments: ArgumentsAfter = field(default_factory=lambda: ArgumentsAfter({}, {}, set()))
    state: dict[str, Any] = field(default_factory=dict)
    drew: bool = False
    assigned: bool = False
    unused: frozenset[int] = frozenset()
    masks: int = 0


def is_checked(subject: object) -> TypeGuard[Checked]:
    """Whether this is a result of `guard`, `load` or `checked_module`."""
    return isinstance(getattr(subject, "contract", None), InputContract) and callable(subject)


class _Served(nn.Module):
    """A checked callable whose state is out of reach."""

    def __init__(self, checked: Checked) -> None:
        super().__init__()
        if written := plan_of(checked.contract).spec.mutated_state:
            raise UnsupportedError(
                f"each call changes {listed(written)} inside the runtime, where it cannot be put "
                "back for the next; verify the program itself"
            )
        self.forward = lambda *args, **kwargs: checked(*args, **kwargs)


class Runs:
    """Makes the runs of both sides, from the model's present state.

    Attributes:
        model: The eager model.
        program: A checked module of the program, or a module that calls the guard.
        calls: Makes the inputs.
        state: Finds and compares the writes to the model's tensors.
    """

    def __init__(self, model: nn.Module, subject: Any, contract: InputContract) -> None:
        self.model = model
        program: ExportedProgram | None = None if is_checked(subject) else subject
        self.program = _Served(subject) if program is None else checked_module(program, contract)
        self.calls = CallMaker(program, contract)
        self.state = state = ModelState(model, program)
        self._has_scanned = False
        # Parameters are not restored by copying, which would cost more than the run itself.
        own = [*beside_parameters(model), *(find_attribute(model, name) for name in state.shared)]
        generators = [x for x in reachable(self.program) if isinstance(x, torch.Generator)]
        self.program_has_generators = bool(generators)
        self._restored = {
            model: [*own, *state.mutated.values()],
            self.program: [
                *generators,
                *(find_attribute(self.program, name) for name in state.mutated),
            ],
        }
        named = {} if program is None else named_state(program)
        mutated = {name: each.value for name, each in named.items() if each.mutated}
        objects = {name: value for name, value in mutated.items() if name not in state.mutated}
        self._objects = {side: _attributes_holding(side, objects) for side in self._restored}
        with torch.no_grad():  # The state that the program writes starts at the model's values.
            for name in state.shared:
                find_attribute(self.program, name).copy_(find_attribute(model, name))

    def undo_unnoticed_writes(self) -> bool:
        """Restore parameters written behind autograd's back, and say whether there were any.

        Finding them means reading all the weights. Later runs watch the ones that were found.
        """
        found = self.state.scan()
        self.state.put_back_parameters()
        return found

    def run(
        self, module: nn.Module, setup: RunSetup, steering: Steering | None = None
    ) -> RunRecord:
        """Run `self.model` or `self.program`. Raises `MemoryError` if the machine is too small."""
        with self._isolated(module, setup.seed) as has_assigned:
            draws = Draws(steering or Steering(), setup.seed)
            generators = generator_states()
            for _ in range(1 + setup.twice):
                with _raising_memory_error():
                    values = self.calls.values(setup.sizes, cautious=setup.cautious)
                with standing_in():
                    args, kwargs = self.calls.call(values)
                arguments = Arguments(self.calls.by_name((args, kwargs)))
                try:
                    with (
                        _raising_memory_error(),
                        self._rehearsing(module, values),
                        intercepting(draws) if steering else nullcontext(),
                    ):
                        output = module(*args, **kwargs)
                except MemoryError:
                    raise
                except Exception as error:
                    return RunRecord(raised=_one_line(error))
            left, state = arguments.after(output), self._written(module)
            held = [find_attribute(module, name) for name in state]
            unused = draws.unused_by((leaves_by_path(output, ""), left.given, left.now, held))
            return RunRecord(
                output=_copied_if_view(output, [*self._restored[module], *held]),
                arguments=left,
                state=state,
                drew=has_drawn_since(generators),
                assigned=has_assigned(),
                unused=unused,
                masks=len(draws.masks - unused),
            )

    def _rehearsing(self, module: nn.Module, values: Any) -> AbstractContextManager[None]:
        """A guard is left alone, since compiled code behind it would run eagerly if watched."""
        if isinstance(module, _Served):
            return nullcontext()
        return rehearsing((values, [*module.parameters(), *module.buffers()]))

    def _written(self, module: nn.Module) -> dict[str, Any]:
        """Copies of the tensors that a side wrote. The model's first run reads all its weights."""
        if module is not self.model:
            return self.state.written_by(module)
        if not self._has_scanned:
            self._has_scanned = True
            self.state.scan()
        return self.state.written()

    @contextmanager
    def _isolated(self, module: nn.Module, seed: int) -> Iterator[Callable[[], bool]]:
        """Undo what a run changes. The function it yields says whether an attribute was set."""
        with ExitStack() as stack:
            is_model = module is self.model
            if is_model:
                stack.callback(self.state.put_back_parameters)
            has_assigned = stack.enter_context(restoring(module if is_model else None))
            stack.enter_context(restoring_data(self._restored[module]))
            stack.enter_context(_comparable(seed))
            # A custom object cannot be put back as it was, so a run gets a copy.
            for owner, key, value in self._objects[module]:
                setattr(owner, key, copy.deepcopy(value))
            yield has_assigned


def _one_line(error: Exception) -> str:
    """The first line of a refusal only counts the problems, so the first of those is given."""
    if isinstance(error, InputError) and error.violations:
        return f"InputError: {error.violations[0]}"
    return error_summary(error).partition("\n")[0]


def _attributes_holding(
    root: nn.Module, objects: dict[str, Any]
) -> list[tuple[nn.Module, str, Any]]:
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


def _copied_if_view(result: Any, restored: list[Any]) -> Any:
    """The result, or a copy if it shares memory with state that is about to be restored."""
    memory = {storage_key(value) for value in restored}
    views = [x for x in leaves_by_path(result, "").values() if storage_key(x) in memory]
    if not any(isinstance(view, torch.Tensor) for view in views):
        return result
    return pytree.tree_map_only(torch.Tensor, TensorCopier(), result)


@contextmanager
def _comparable(seed: int) -> Iterator[None]:
    """The settings under which both sides run. The caller restores the generators."""
    seed_generators(seed)
    attention = torch.backends.mha
    with ExitStack() as stack, torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        # Without grad, nn.TransformerEncoder takes a shortcut that puts zeros where the padding is.
        stack.callback(attention.set_fastpath_enabled, attention.get_fastpath_enabled())
        attention.set_fastpath_enabled(False)
        yield


@contextmanager
def _raising_memory_error() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise MemoryError from error
        raise
