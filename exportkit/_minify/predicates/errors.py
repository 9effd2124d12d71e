"""Telling whether two exceptions, raised on different graphs, are the same error."""

from __future__ import annotations

import re
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

_NUMBER = re.compile(r"\b(0x[0-9a-f]+|[su]?\d+)\b")


@dataclass(frozen=True)
class ErrorGist:
    """What stays of an exception when the graph around its cause changes.

    Attributes:
        kind: The type of the exception that started the chain, since compilers wrap errors.
        gist: The first line of its message without numbers or symbols, or where it was raised if
            it has no message.
        text: The whole chain as Python prints it, without the frames.
    """

    kind: type[BaseException]
    gist: object
    text: str = field(compare=False)

    def is_described_by(self, text: str) -> bool:
        """Whether a line of printed exceptions, as from another process, is this one."""
        message = f": {self.gist}" if isinstance(self.gist, str) else ""
        wanted = _NUMBER.sub("N", self.kind.__name__) + message
        lines = (_NUMBER.sub("N", " ".join(line.split())) for line in text.splitlines())
        return any(
            line.rstrip(":").endswith(" ".join(wanted.split()).rstrip(":")) for line in lines
        )


def outcome(function: Callable[..., Any], *args: Any) -> tuple[Any, ErrorGist | None]:
    """What a call returns, or how it fails."""
    try:
        return function(*args), None
    except Exception as error:
        chain: list[BaseException] = [error]
        while (cause := _cause(chain[-1])) is not None and cause not in chain:
            chain.append(cause)
        text = "\n".join(f"{type(link).__name__}: {link}" for link in chain)
        return None, ErrorGist(type(chain[-1]), _gist(chain[-1]), text)


def _cause(error: BaseException) -> BaseException | None:
    # torch.compile hides the error of a back end from the traceback, and keeps it here.
    inner = getattr(error, "inner_exception", None)
    return inner if isinstance(inner, BaseException) else error.__cause__


def _gist(error: BaseException) -> object:
    if message := str(error).strip():
        return _NUMBER.sub("N", message.splitlines()[0])
    return tuple((f.filename, f.lineno) for f in traceback.extract_tb(error.__traceback__)[-1:])
