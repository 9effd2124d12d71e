"""Telling whether two exceptions, raised on different graphs, are the same error."""

from __future__ import annotations

import re
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from exportkit._stored import stored
from exportkit._text import error_summary
from exportkit._torch.errors import cause_of

_NUMBER = re.compile(r"\b(0x[0-9a-f]+|[su]?\d+)\b")


@stored
@dataclass(frozen=True)
class ErrorGist:
    """The parts of an exception that stay the same when unrelated ops are removed.

    Attributes:
        kind: The type of the exception that started the chain, since compilers wrap errors.
        gist: The first line of its message without numbers or symbols, or where it was raised if
            it has no message.
        text: The whole chain as Python prints it, without the frames.
        summary: The first paragraph of each exception in the chain, for our own messages.
    """

    kind: type[BaseException]
    gist: object
    text: str = field(compare=False)
    summary: str = field(default="", compare=False)

    def is_described_by(self, text: str) -> bool:
        """Whether a line of printed exceptions, as from another process, is this one."""
        message = f": {self.gist}" if isinstance(self.gist, str) else ""
        wanted = _NUMBER.sub("N", self.kind.__name__) + message
        lines = (_NUMBER.sub("N", " ".join(line.split())) for line in text.splitlines())
        return any(
            line.rstrip(":").endswith(" ".join(wanted.split()).rstrip(":")) for line in lines
        )


def outcome(function: Callable[..., Any], *args: Any) -> tuple[Any, ErrorGist | None]:
    """`(result, None)` if a call returns, and `(None, gist)` if it raises."""
    try:
        return function(*args), None
    except Exception as error:
        chain: list[BaseException] = [error]
        while (cause := cause_of(chain[-1])) is not None and cause not in chain:
            chain.append(cause)
        text = "\n".join(f"{type(link).__name__}: {link}" for link in chain)
        summary = "\n".join(error_summary(link, 500) for link in chain)
        return None, ErrorGist(type(chain[-1]), _gist(chain[-1]), text, summary)


def _gist(error: BaseException) -> object:
    if message := str(error).strip():
        return _NUMBER.sub("N", message.splitlines()[0])
    return tuple((f.filename, f.lineno) for f in traceback.extract_tb(error.__traceback__)[-1:])
