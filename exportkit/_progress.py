"""The options that every long search takes: `max_seconds` and `progress`."""

from __future__ import annotations

import math
import time
from typing import Any

from tqdm import tqdm


class Deadline:
    """The time that is left of `max_seconds`, counted from now. None is no limit."""

    def __init__(self, max_seconds: float | None) -> None:
        self._end = math.inf if max_seconds is None else time.monotonic() + max_seconds

    def seconds_left(self) -> float:
        return self._end - time.monotonic()


def progress_bar(title: str, unit: str, progress: bool | None) -> tqdm[Any]:
    """A bar on standard error, which is erased when it is closed.

    Args:
        progress: Whether to show it. With None it shows only on a terminal, after a second.
    """
    disable, delay = (None, 1) if progress is None else (not progress, 0)
    return tqdm(desc=title, unit=f" {unit}", leave=False, disable=disable, delay=delay)
