"""Refusing a call that meets its contract, but whose tensors lie in memory in a harmful way."""

from __future__ import annotations

from exportkit._contract.text import report
from exportkit._errors import InputError, Violation


def refuse(*violations: Violation) -> None:
    """Raise `InputError` if there is any violation."""
    if violations:
        raise InputError(report(violations, {}), violations)


def shares_memory(path: str, written: str) -> Violation:
    message = f"shares memory with {written}, which the program mutates; pass a clone"
    return Violation("aliased", path, None, "memory of its own", written, message)
