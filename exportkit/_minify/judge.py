"""Asking the predicate whether a case fails, once for each case and within the budget."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from tqdm import tqdm

from exportkit._minify.case import Case
from exportkit._minify.eager import restoring_globals
from exportkit._minify.repro.write import Conditions
from exportkit._minify.result import MinifyResult
from exportkit._minify.subjects.kinds import Subject
from exportkit._progress import Deadline
from exportkit._text import counted


class OutOfBudgetError(Exception):
    """The search has used up `max_calls` or `max_seconds`."""


class Judge:
    """Calls the predicate, keeps the smallest case that failed, and reports the progress."""

    def __init__(
        self,
        subject: Subject,
        fails: Callable[[Any, tuple[Any, ...]], object],
        *,
        max_calls: float,
        max_seconds: float | None,
        on_reduce: Callable[[MinifyResult[Any]], object] | None,
        bar: tqdm[Any],
    ) -> None:
        self._subject = subject
        self._conditions = Conditions(fails)
        self._max_calls = max_calls
        self._deadline = Deadline(max_seconds)
        self._on_reduce = on_reduce
        self._bar = bar
        self._best = subject.case
        self._seen: set[bytes] = set()
        self._calls = 0
        self._slowest = 0.0

    def subject_fails(self) -> bool:
        """Ask about the subject itself. This call is made whatever the budget is."""
        self._seen.add(self._best.fingerprint)
        return self._ask(self._best)

    def accepts(self, case: Case) -> bool:
        """Whether to move to a case: it fails, and the search has not been there before."""
        if case.fingerprint in self._seen:
            return False
        self._seen.add(case.fingerprint)
        if self._calls >= self._max_calls or self._deadline.seconds_left() <= 0:
            raise OutOfBudgetError
        if not self._subject.is_valid(case) or not self._ask(case):
            return False
        self._best = case
        self._show()
        if self._on_reduce is not None:
            self._on_reduce(self.result(finished=False))
        return True

    def result(self, *, finished: bool) -> MinifyResult[Any]:
        reduced, args = self._subject.to_candidate(self._best)
        return MinifyResult(
            reduced=reduced,
            args=args,
            calls=self._calls,
            finished=finished,
            ops=self._best.size,
            original_ops=self._subject.case.size,
            _conditions=replace(self._conditions, seconds=self._slowest),
        )

    def _ask(self, case: Case) -> bool:
        candidate, args = self._subject.to_candidate(case)
        self._calls += 1
        self._show()
        started = time.monotonic()
        with restoring_globals():
            verdict = self._conditions.fails(candidate, args)
        self._slowest = max(self._slowest, time.monotonic() - started)
        if verdict is None:
            raise TypeError("the predicate returned None; return True if the candidate fails")
        return bool(verdict)

    def _show(self) -> None:
        self._bar.n = self._calls
        self._bar.set_postfix_str(f"{counted(self._best.size, 'op')} left")
