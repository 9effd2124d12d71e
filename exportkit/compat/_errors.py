"""Raising the error types that callers of torch's helpers catch."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from exportkit._errors import ExportKitError


@contextlib.contextmanager
def raising(kind: type[Exception]) -> Iterator[None]:
    """Turn our errors into this type, with the same message."""
    try:
        yield
    except ExportKitError as error:
        raise kind(str(error)) from error
