"""Running the original model on many calls, and holding patched code to what it gave."""

from __future__ import annotations

import linecache
import math
from collections import Counter
from collections.abc import Container, Iterator
from traceback import walk_tb
from typing import Any

import torch
from torch.export import ExportedProgram

from exportkit._contract.contract import InputContract
from exportkit._draft.data.assertions import is_about_an_assumption
from exportkit._draft.patch.inputs import other_calls
from exportkit._draft.patch.watch import EndlessRunError, LineWatch, Move
from exportkit._draft.replay import Outcome, Replayer
from exportkit._errors import UnsupportedError
from exportkit._export.prepare import ExportRequest
from exportkit._export.trial import cannot_run
from exportkit._program.rebuild import Example
from exportkit._text import error_summary
from exportkit._torch.tracing.real_tracing import as_if_exporting
from exportkit._torch.trees.pytree import pytree

# A path is the set of moves that a call makes. These limits on the calls that are kept apply once
# to the calls with the example's sizes, and once to those with other sizes.
_CALLS_PER_PATH = 10
_MOST_CALLS = 24

_Expected = Outcome | str
"""What the original model did with a call. If it refused it with a `raise`, this is the error."""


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
        self.watch, self._runner = LineWatch(), Replayer(self._model)
        try:
            with self.watch.watching(math.inf) as moves:
                outcome = self._run(example)
        except Exception as error:
            raise UnsupportedError(
                "a patch is checked against the model, which must run eagerly on its example; "
                f"it raises {error_summary(error)}"
            ) from error
        # Other inputs may make a loop endless.
        self._limit = 20 * self.watch.steps + 2000
        self._calls: list[tuple[Example, _Expected]] = [(example, outcome)]
        self._paths = Counter([(False, frozenset(moves))])
        self._moves = [moves]
        for call in other_calls(request, program):
            self._consider(call)
        try:
            with as_if_exporting(), self.watch.watching(self._limit):
                self._run(example)
        except (Exception, EndlessRunError):
            pass  # This run is only to find the functions that run under export alone.

    def __len__(self) -> int:
        return len(self._calls)

    def _consider(self, call: Example) -> None:
        """Keep a call if it goes somewhere new, or if its path has few calls so far."""
        known = len(self.watch.moves)
        try:
            with self.watch.watching(self._limit) as moves:
                try:
                    expected: _Expected = self._run(call)
                except Exception as error:
                    if not _is_raised_on_purpose(error, moves):
                        raise
                    expected = error_summary(error)
        except (Exception, EndlessRunError):
            return
        is_resized = _shapes(call) != _shapes(self._calls[0][0])
        self._paths[path := (is_resized, frozenset(moves))] += 1
        kept = sum(min(n, _CALLS_PER_PATH) for p, n in self._paths.items() if p[0] == is_resized)
        has_room = self._paths[path] <= _CALLS_PER_PATH and kept <= _MOST_CALLS
        if has_room or len(self.watch.moves) > known:
            self._calls.append((call, expected))
            self._moves.append(moves)

    def calls_through(self, filename: str, line: int) -> list[Example]:
        """The first two calls that run a line."""
        pairs = zip(self._calls, self._moves, strict=True)
        return [c for (c, _), moves in pairs if any(m[:2] == (filename, line) for m in moves)][:2]

    def calls_covering(self, lines: Container[tuple[str, int]]) -> Iterator[Example]:
        """A few calls that together take every path out of these lines that any kept call takes."""
        covered: set[Move] = set()
        for (call, expected), moves in zip(self._calls, self._moves, strict=True):
            new = {move for move in moves if move[:2] in lines} - covered
            if new and isinstance(expected, Outcome):
                covered |= new
                yield call

    def eager_problem(self) -> str | None:
        """How the model, with the code that it has now, differs from the original."""
        for call, expected in self._calls:
            try:
                # The functions of `torch.cond` and the like would be compiled for each new size.
                with (
                    torch.compiler.set_stance("force_eager"),
                    LineWatch().watching(9 * self._limit),
                ):
                    outcome = self._run(call)
            except EndlessRunError:
                return "does not end"
            except Exception as error:
                if error_summary(error) != expected:
                    return f"raises {error_summary(error)}"
            else:
                if problem := _problem(self._runner, outcome, expected, with_writes=True):
                    return problem
        return None

    def program_problem(self, program: ExportedProgram, *, with_writes: bool) -> str | None:
        """How a draft of the patched model differs, on the calls that its dims allow."""
        module, contract = program.module(), InputContract.from_program(program)
        runner = Replayer(self._model, program)
        calls = [each for each in self._calls if not contract.violations(*each[0][0], **each[0][1])]
        for call, expected in calls or self._calls[:1]:
            try:
                with torch.no_grad():
                    outcome = runner.run(module, call)
            except Exception as error:
                if isinstance(expected, Outcome) and not is_about_an_assumption(error):
                    return f"raises {error_summary(error)}"
            else:
                if problem := _problem(runner, outcome, expected, with_writes):
                    return problem
        return None

    def _run(self, call: Example) -> Outcome:
        with torch.no_grad():
            return self._runner.run(self._model, call)


def _problem(
    runner: Replayer, actual: Outcome, expected: _Expected, with_writes: bool
) -> str | None:
    if isinstance(expected, str):
        return "takes a call for which the original raises"
    found = [each for each in runner.differences(actual, expected) if with_writes or each.in_result]
    return f"differs from the original: {found[0].difference}" if found else None


def _is_raised_on_purpose(error: Exception, moves: set[Move]) -> bool:
    """Whether the error comes from a `raise` in the model's own code."""
    *_, (frame, line) = walk_tb(error.__traceback__)
    filename = frame.f_code.co_filename
    is_own = any(move[0] == filename for move in moves)
    return is_own and linecache.getline(filename, line).lstrip().startswith("raise ")


def _shapes(call: Example) -> list[Any]:
    return [getattr(leaf, "shape", None) for leaf in pytree.tree_leaves(call)]
