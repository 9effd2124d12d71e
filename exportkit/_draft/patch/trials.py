"""Running the original model on many calls, and holding patched code to what it gave."""

from __future__ import annotations

import linecache
import math
from collections import Counter
from dataclasses import dataclass
from traceback import walk_tb
from typing import Any

import torch
from torch.export import ExportedProgram

from exportkit._contract.contract import InputContract
from exportkit._draft.data.assertions import is_about_an_assumption
from exportkit._draft.patch.inputs import other_calls
from exportkit._draft.patch.watch import EndlessRunError, LineWatch, Move
from exportkit._errors import UnsupportedError
from exportkit._export.examples import independent_copy
from exportkit._export.prepare import ExportRequest
from exportkit._export.trial import cannot_run
from exportkit._program.rebuild import Example
from exportkit._tensors.compare import compare
from exportkit._tensors.restore import restoring, restoring_data
from exportkit._text import error_summary
from exportkit._torch.tracing.real_tracing import as_if_exporting
from exportkit._torch.trees.pytree import pytree

# These hold for the calls with the example's sizes, and again for those with other sizes.
_CALLS_PER_PATH = 10
_MOST_CALLS = 24


@dataclass(frozen=True)
class _Effect:
    """What a call returned, and what it left in its arguments and in the buffers."""

    output: Any
    arguments: list[Any]
    buffers: dict[str, torch.Tensor]


class Trials:
    """The calls on which patched code must do what the original does.

    Make it while the model has its own code.
    """

    def __init__(self, request: ExportRequest, program: ExportedProgram | None) -> None:
        self._model, example = request.model, (request.args, request.kwargs)
        if any(map(cannot_run, pytree.tree_leaves((example, self._model.state_dict())))):
            raise UnsupportedError(
                "a patch is checked by running the model, which needs real weights and inputs"
            )
        self.watch = LineWatch()
        try:
            with self.watch.watching(math.inf) as moves:
                effect = self._run(self._model, example)
        except Exception as error:
            raise UnsupportedError(
                "a patch is checked against the model, which must run eagerly on its example; "
                f"it raises {error_summary(error)}"
            ) from error
        # Other inputs may make a loop endless.
        self._limit = 20 * self.watch.steps + 2000
        # The effect is None for a call that the model refuses with a `raise` of its own.
        self._calls: list[tuple[Example, _Effect | None]] = [(example, effect)]
        self._paths = Counter([(False, frozenset(moves))])
        self._moves = [moves]
        for call in other_calls(request, program):
            self._consider(call)
        try:
            with as_if_exporting(), self.watch.watching(self._limit):
                self._run(self._model, example)
        except (Exception, EndlessRunError):
            pass  # This run is only to find the functions that run under export alone.

    def __len__(self) -> int:
        return len(self._calls)

    def _consider(self, call: Example) -> None:
        """Keep a call if it goes somewhere new, or if its path has few calls so far."""
        known, effect = len(self.watch.moves), None
        moves: set[Move] = set()
        try:
            with self.watch.watching(self._limit) as moves:
                try:
                    effect = self._run(self._model, call)
                except Exception as error:
                    if not _is_raised_on_purpose(error, moves):
                        raise
        except (Exception, EndlessRunError):
            return
        is_resized = _shapes(call) != _shapes(self._calls[0][0])
        self._paths[path := (is_resized, frozenset(moves))] += 1
        kept = sum(min(n, _CALLS_PER_PATH) for p, n in self._paths.items() if p[0] == is_resized)
        has_room = self._paths[path] <= _CALLS_PER_PATH and kept <= _MOST_CALLS
        if has_room or len(self.watch.moves) > known:
            self._calls.append((call, effect))
            self._moves.append(moves)

    def calls_through(self, filename: str, line: int) -> list[Example]:
        """The first two calls that run a line."""
        pairs = zip(self._calls, self._moves, strict=True)
        return [c for (c, _), moves in pairs if any(m[:2] == (filename, line) for m in moves)][:2]

    def eager_problem(self) -> str | None:
        """How the model, with the code that it has now, differs from the original."""
        for call, expected in self._calls:
            try:
                # The functions of `torch.cond` and the like would be compiled for each new size.
                with (
                    torch.compiler.set_stance("force_eager"),
                    LineWatch().watching(9 * self._limit),
                ):
                    problem = self._problem(self._model, call, expected)
            except EndlessRunError:
                return "does not end"
            if problem:
                return problem
        return None

    def program_problem(self, program: ExportedProgram) -> str | None:
        """How a draft of the patched model differs, on the calls that its dims allow."""
        module, contract = program.module(), InputContract.from_program(program)
        calls = [each for each in self._calls if not contract.violations(*each[0][0], **each[0][1])]
        problems = (self._problem(module, *each) for each in calls or self._calls[:1])
        return next(filter(None, problems), None)

    def _problem(
        self, module: torch.nn.Module, call: Example, wanted: _Effect | None
    ) -> str | None:
        try:
            got = self._run(module, call)
        except Exception as error:
            is_right = wanted is None or is_about_an_assumption(error)
            return None if is_right else f"raises {error_summary(error)}"
        if wanted is None:
            return "takes a call for which the original raises"
        names = got.buffers.keys() & wanted.buffers.keys()
        differences = [
            *compare(got.output, wanted.output),
            *compare(got.arguments, wanted.arguments, path="arguments"),
            *(d for n in sorted(names) for d in compare(got.buffers[n], wanted.buffers[n], path=n)),
        ]
        return f"differs from the original: {differences[0]}" if differences else None

    def _run(self, module: torch.nn.Module, call: Example) -> _Effect:
        args, kwargs = independent_copy(call)
        arguments, roots = pytree.tree_leaves((args, kwargs)), (self._model, module)
        with restoring(*roots), restoring_data(*roots), torch.no_grad():
            output = pytree.tree_leaves(module(*args, **kwargs))
            tensors = [each for each in arguments if isinstance(each, torch.Tensor)]
            buffers = dict(module.named_buffers())
            return _Effect(independent_copy(output), tensors, independent_copy(buffers))


def _is_raised_on_purpose(error: Exception, moves: set[Move]) -> bool:
    """Whether the error comes from a `raise` in the model's own code."""
    *_, (frame, line) = walk_tb(error.__traceback__)
    filename = frame.f_code.co_filename
    is_own = any(move[0] == filename for move in moves)
    return is_own and linecache.getline(filename, line).lstrip().startswith("raise ")


def _shapes(call: Example) -> list[Any]:
    return [getattr(leaf, "shape", None) for leaf in pytree.tree_leaves(call)]
