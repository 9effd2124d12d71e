"""The errors that exportkit raises, and the one check for an argument of the wrong type."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from exportkit._stored import stored
from exportkit._text import json_safe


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


@stored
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

    def to_dict(self) -> dict[str, Any]:
        """The fields as strict JSON. A long value is cut short, and any other object is text."""
        return {name: json_safe(value, 1) for name, value in vars(self).items()}


class InputError(ExportKitError, ValueError):
    """A call was refused before anything ran.

    Attributes:
        violations: Every problem with the call, even where the text leaves some out.
    """

    __module__ = "exportkit"

    def __init__(self, message: str, violations: Iterable[Violation] = ()) -> None:
        super().__init__(message)
        self.violations = tuple(violations)

    def to_dict(self) -> dict[str, Any]:
        """The error as strict JSON of bounded size, such as for the body of a 422 answer.

        It has a `message` of one line, the `count` of the violations, and the first 50 of those as
        `violations`.
        """
        return {
            "message": json_safe(str(self).partition("\n")[0]),
            "count": len(self.violations),
            "violations": [violation.to_dict() for violation in self.violations[:50]],
        }


@stored
class InputIndexError(InputError, IndexError, RuntimeError):
    """The call would have crashed on an index, so a handler for that crash catches this too."""


# Misuse is a `TypeError`. Where the first release raised one of our own errors for it, the error is
# one of these four, so that a handler written for that release still catches it.
@stored
class UnsupportedTypeError(UnsupportedError, TypeError): ...


@stored
class InputTypeError(InputError, TypeError): ...


@stored
class GraphTypeError(GraphError, TypeError): ...


@stored
class RegistrationTypeError(RegistrationError, TypeError): ...


@stored
class UnsupportedValueError(UnsupportedError, ValueError):
    """An argument has the right type, but a value that cannot be used."""


@stored
class UnknownResultError(UnsupportedError, RuntimeError):
    """A model returns an object that no program can. torch's own error is a `RuntimeError`."""


# A traceback names the class that users can import.
for _class in (InputIndexError, UnsupportedValueError, UnknownResultError):
    _name = _class.__bases__[0].__name__
    _class.__module__, _class.__name__, _class.__qualname__ = "exportkit", _name, _name


_ADVICE = {
    "an ExportedProgram": "export the model first",
    "an InputContract": "make one with InputContract.from_program or InputContract.from_file",
}
_TYPE_NAMES = {
    "Module": "nn.Module",
    "Callable": "function",
    "Real": "number",
    "Mapping": "dict",
    "type": "class",
}


def require_type(
    name: str, value: object, *kinds: Any, advice: str = "", error: type[TypeError] = TypeError
) -> None:
    """Raise `error` unless the argument called `name` is an instance of one of `kinds`."""
    if not isinstance(value, kinds):
        wanted = " or ".join(_described(kind.__name__) for kind in kinds)
        message = f"{name} must be {wanted}, but got {_described(type(value).__name__)}"
        advice = advice or _ADVICE.get(wanted, "")
        raise error(f"{message}; {advice}" if advice else message)


def require_choice(name: str, value: object, *choices: str) -> None:
    if not isinstance(value, str) or value not in choices:
        wanted = " or ".join(map(repr, choices))
        raise UnsupportedValueError(f"{name} must be {wanted}, but got {value!r:.80}")


def _described(type_name: str) -> str:
    name = _TYPE_NAMES.get(type_name, type_name)
    article = "an" if name.lower().startswith((*"aeiou", "nn.")) else "a"
    return "None" if name == "NoneType" else f"{article} {name}"
