"""Bounding the memory that parsing JSON takes, which is up to 50 times the length of the text."""

from __future__ import annotations

from exportkit._errors import FormatError


def require_few_values(text: bytes, most: int, title: str) -> None:
    """Each value but the first follows a comma or an opening bracket, so those are counted."""
    if len(text) > most and sum(map(text.count, b",[{")) > most:
        raise FormatError(f"{title} holds more than {most:,} values, the limit for such a file")
