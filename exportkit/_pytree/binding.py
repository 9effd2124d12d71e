"""Matching the arguments of a call with parameters, and saying what does not match."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

from exportkit._errors import Violation
from exportkit._text import clipped, did_you_mean, listed

MAX_HINTS = 100
"""The most unknown names that get a "did you mean", and the most choices searched. It is slow."""


@dataclass
class Binding:
    """The arguments of a call by name, and a `signature` violation for each that does not fit.

    Attributes:
        path_of: Gives the path of a violation from the name of its argument.
        values: The value of each argument that was matched.
        problems: The violations.
    """

    path_of: Callable[[str], str] = str
    values: dict[str, Any] = field(default_factory=dict)
    problems: list[Violation] = field(default_factory=list)

    def add_problem(self, name: str, expected: object, actual: object, message: str) -> None:
        path = name and clipped(self.path_of(name), 200)
        self.problems.append(Violation("signature", path, None, expected, actual, message))

    def match(
        self,
        given: Iterable[tuple[str, Any]],
        known: Collection[str],
        required: Iterable[str],
        describe: Callable[[str], str] | None = None,
    ) -> None:
        """Take each `(name, value)` whose name is known, and note every problem.

        Args:
            describe: Says what a missing argument should have been.
        """
        given = list(given)
        names = {name for name, _ in given}
        for name, value in given:
            if name in self.values:
                self.add_problem(name, "once", "twice", "given both by position and by keyword")
            elif name in known:
                self.values[name] = value
            else:
                self.add_problem(name, None, name, self._unexpected(name, known, names))
        for name in (name for name in required if name not in names):
            wanted = f"; expected {describe(name)}" if describe else ""
            self.add_problem(name, name, None, f"missing argument{wanted}")

    def _unexpected(self, name: str, known: Collection[str], given: set[str]) -> str:
        if len(self.problems) >= MAX_HINTS:
            return "unexpected argument"
        absent = [other for other in known if other not in given][:MAX_HINTS]
        takes = f"the choices are {listed(known)}" if known else "none are taken"
        return f"unexpected argument; {did_you_mean(name, absent, takes)}"
