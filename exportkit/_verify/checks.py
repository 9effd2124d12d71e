"""Deciding whether the program agrees with the model at some sizes, and saying how it does not."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import partial

from exportkit._symbolic.search import Sizes
from exportkit._tensors.compare import Difference, Tolerance, compare
from exportkit._text import listed
from exportkit._verify.draws import Steering
from exportkit._verify.runs import RunRecord, Runs, RunSetup

# How many seeds a random model gets on the example's values.
_SEEDS = 4


@dataclass(frozen=True)
class RunFailure:
    """How the two sides differed. The fields are those of `Mismatch`."""

    path: str | None
    error: float | None
    message: str


class AgreementCheck:
    """Compares runs of both sides. The model's run is `expected`, and the program's is `actual`.

    Attributes:
        random_outputs: The paths that differed under one seed, and agreed with aligned draws.
    """

    def __init__(self, runs: Runs, tolerance: Tolerance) -> None:
        self._runs = runs
        self._tolerance = tolerance
        self._run_model = partial(runs.run, runs.model)
        self._run_program = partial(runs.run, runs.program)
        self.random_outputs: dict[str, None] = {}

    def failure_at(self, sizes: Sizes) -> RunFailure | None:
        """Compare on generated values. Raises `MemoryError` if the machine cannot hold a run."""
        setup = RunSetup(sizes, seed=_SEEDS + sum(map(abs, sizes.values())) % 1000)
        expected = self._run_model(setup)
        if expected.raised:
            cautious = replace(setup, cautious=True)
            if not (again := self._run_model(cautious)).raised:
                setup, expected = cautious, again
        return self._failure(setup, expected)

    def failure_on_example(self, sizes: Sizes) -> RunFailure | None:
        """Compare on the example's own values, under a few seeds if the model is random."""
        for seed in range(_SEEDS):
            setup = RunSetup(sizes, seed, cautious=True)
            if (expected := self._run_model(setup)).raised:
                return None
            if (failure := self._failure(setup, expected)) or not expected.drew:
                return failure
        return None

    def _failure(self, setup: RunSetup, expected: RunRecord) -> RunFailure | None:
        actual = self._run_program(setup)
        if actual.raised or expected.raised:
            if setup.twice and actual.raised and expected.raised:
                return None  # Both may be out of room in a cache that the first call filled.
            return RunFailure(None, None, _describe_errors(actual.raised, expected.raised))
        differences = self._differences(actual, expected)
        if actual.drew or expected.drew:
            differences = self._unexplained_by_draws(setup, differences)
        if differences:
            return _worst(differences)
        # State that only one side holds cannot be compared, but it shows in the next call.
        hidden = expected.assigned or actual.state.keys() - expected.state.keys()
        if not setup.twice and (hidden or self._runs.program_has_generators):
            setup = replace(setup, twice=True)
            if failure := self._failure(setup, self._run_model(setup)):
                return replace(failure, message=f"in a second call, {failure.message}")
        return None

    def _unexplained_by_draws(
        self, setup: RunSetup, under_one_seed: list[Difference]
    ) -> list[Difference]:
        """The differences that remain with aligned draws, or that show once no dropout drops."""
        if under_one_seed:
            aligned = self._steered_differences(setup, Steering(align=True))
            if aligned is None or aligned:
                return aligned or under_one_seed
            self.random_outputs |= dict.fromkeys(each.path for each in under_one_seed)
        keeping_all = Steering(align=bool(under_one_seed), keep_all=True)
        return self._steered_differences(setup, keeping_all) or []

    def _steered_differences(self, setup: RunSetup, steering: Steering) -> list[Difference] | None:
        """The differences with steered draws, or None if both cannot be steered alike."""
        expected = self._run_model(setup, steering)
        if expected.raised or (steering.keep_all and not expected.masks):
            return None
        actual = self._run_program(setup, steering)
        if actual.raised or (steering.keep_all and actual.masks != expected.masks):
            return None
        differences = self._differences(actual, expected)
        if differences and steering.align and (actual.unused or expected.unused):
            # The first pair of runs has shown which draws are unused. Align again without those.
            expected = self._run_model(setup, replace(steering, unused=expected.unused))
            actual = self._run_program(setup, replace(steering, unused=actual.unused))
            if not (actual.raised or expected.raised):
                return self._differences(actual, expected)
        return differences

    def _differences(self, actual: RunRecord, expected: RunRecord) -> list[Difference]:
        return [
            *compare(actual.output, expected.output, self._tolerance),
            *actual.arguments.differences(expected.arguments, self._tolerance),
            *self._runs.state.differences(actual.state, expected.state, self._tolerance),
        ]


def _worst(differences: list[Difference]) -> RunFailure:
    worst = max(differences, key=lambda each: math.inf if each.error is None else each.error)
    others = [each.path for each in differences if each is not worst]
    also = f"; {listed(others)} {'differs' if len(others) == 1 else 'differ'} too" if others else ""
    return RunFailure(worst.path, worst.error, f"{worst}{also}")


def _describe_errors(program: str | None, model: str | None) -> str:
    if program is None:
        return f"the program returns a result, but the model raises {model}"
    if model is None:
        return f"the program raises {program}"
    if program == model:
        return f"the program and the model raise {program}"
    return f"the program raises {program}; the model raises {model}"
