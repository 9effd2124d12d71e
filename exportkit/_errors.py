"""The errors that exportkit raises."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass


class ExportKitError(Exception):
    """The base of every error that exportkit raises."""

    __module__ = "exportkit"


class RegistrationError(ExportKitError):
    """A class cannot be registered as asked. Every registry is as it was."""

    __module__ = "exportkit"


class GraphError(ExportKitError):
    """A graph or program cannot be read or edited as asked. It is as it was."""

    __module__ = "exportkit"


class UnsupportedError(ExportKitError):
    """The request is valid, but exportkit cannot give an answer that is sure to be right."""

    __module__ = "exportkit"


class FormatError(ExportKitError):
    """A file is damaged, of another kind, past a limit, or newer than this exportkit."""

    __module__ = "exportkit"


@dataclass(frozen=True)
class Violation:
    """One way in which a call breaks a contract.

    Attributes:
        code: The kind of problem, such as `"dtype"` or `"range"`. Codes are stable.
        path: The input, as you would type it: `input_ids`, `batch['image']`, `cfg.mask`.
        axis: The axis at fault, or None when the problem is not about one axis.
        expected: What the program needs.
        actual: What the call gave.
        message: The problem in a sentence. Its wording may improve between releases.
    """

    code: str
    path: str
    axis: int | None
    expected: object
    actual: object
    message: str

    def __str__(self) -> str:
        return f"{self.path}: {self.message}" if self.path else self.message


class InputError(ExportKitError, ValueError):
    """A call was refused before anything ran.

    Attributes:
        violations: Every problem with the call, even where the text leaves some out.
    """

    __module__ = "exportkit"

    def __init__(self, message: str, violations: Iterable[Violation] = ()) -> None:
        super().__init__(message)
        self.violations = tuple(violations)
