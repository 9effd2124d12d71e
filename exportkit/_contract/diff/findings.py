"""Gathering the changes that a comparison finds.

A comparison asks whether a *target* contract accepts every call of a *source*. From old to new,
what it finds breaks callers. From new to old, it finds what the new contract allows in addition.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from exportkit._contract.diff.result import UNDECIDED, Change
from exportkit._symbolic.search import Sizes
from exportkit._text import counted

SHAPE_OF_CALL = frozenset({"signature", "structure", "type", "rank", "size"})
"""The codes on which other checks rest. Where one is ignored, those checks see other values."""


class Findings:
    """The changes that one comparison has found.

    Args:
        is_forward: Whether the source is the old contract.
        ignored: The codes that the target ignores.
    """

    def __init__(self, is_forward: bool, ignored: Collection[str] = ()) -> None:
        self.is_forward, self._ignored = is_forward, ignored
        self._paths: dict[tuple[str, str], dict[str, Change]] = {}

    def counts(self, kind: str) -> bool:
        """Whether a change of this kind is reported."""
        return kind not in self._ignored or kind in SHAPE_OF_CALL

    def add(self, kind: str, path: str, message: str, sizes: Sizes | None = None) -> None:
        if not self.counts(kind):
            return
        if kind in self._ignored:
            kind, message, sizes = UNDECIDED, f"{message}, and {kind} is ignored", None
        sizes = sizes if self.is_forward else None
        change = Change(
            kind=kind, path=path, breaking=self.is_forward, message=message, sizes=sizes
        )
        self._paths.setdefault((kind, message), {}).setdefault(path, change)

    def changed(self, subject: str, in_source: object, in_target: object) -> str:
        """A message that reads the same in both directions."""
        old, new = (in_source, in_target) if self.is_forward else (in_target, in_source)
        return f"{subject} was {old}, and is now {new}".lstrip()

    def needs(self, requirement: str) -> str:
        """A message for what the target asks and the source does not."""
        return f"calls {'now' if self.is_forward else 'no longer'} need {requirement}"

    def changes(self) -> list[Change]:
        """If many paths have the same change, as the layers of a cache do, only one is listed."""
        found = []
        for first, *others in (by_path.values() for by_path in self._paths.values()):
            if len(others) < 3:
                found += [first, *others]
            else:
                more = f" (and so for {counted(len(others), 'more path')})"
                found.append(replace(first, message=first.message + more))
        return found
