"""The result of `diff`."""

from __future__ import annotations

from dataclasses import dataclass

from exportkit._stored import stored
from exportkit._text import counted, listed

UNDECIDED = "undecided"


@stored
@dataclass(frozen=True, kw_only=True)
class Change:
    """One way in which a new contract differs from an old one.

    Attributes:
        kind: For a change to the accepted calls, the code of the violation that it makes or lifts,
            such as `"range"`. Otherwise `"output"`, `"mutation"`, `"renamed"` (a dim), or
            `"undecided"` for what could be neither proved nor refuted.
        path: The input or output, or "" if the change is not about one.
        breaking: Whether it may break a caller. An undecided change counts as breaking.
        message: The change in a sentence. Its wording may improve between releases.
        sizes: For a break in sizes, a value for each dim of the old contract that shows it, ready
            for `old.sample`. Otherwise None.
    """

    kind: str
    path: str
    breaking: bool
    message: str
    sizes: dict[str, int] | None = None

    def __hash__(self) -> int:
        return hash((self.kind, self.path, self.message))

    def __str__(self) -> str:
        text = f"{self.path}: {self.message}" if self.path else self.message
        witness = listed(f"{dim} = {size}" for dim, size in (self.sizes or {}).items())
        return f"{text}; try {witness}" if witness else text


@stored
@dataclass(frozen=True, kw_only=True)
class ContractDiff:
    """What changes for the callers of a model. It is true exactly when `ok` is.

    Attributes:
        ok: Whether it is proved that the new contract accepts every call that the old one does,
            and that the outputs keep their paths, dtypes and shapes for those calls.
        changes: The breaking changes, then the undecided ones, then the rest.
    """

    ok: bool
    changes: tuple[Change, ...]

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        undecided = [change for change in self.changes if change.kind == UNDECIDED]
        breaking = [x for x in self.changes if x.breaking and x.kind != UNDECIDED]
        harmless = [change for change in self.changes if not change.breaking]
        sections = {
            counted(len(breaking), "breaking change"): breaking,
            counted(len(undecided), "undecided change"): undecided,
            counted(len(harmless), "compatible change"): harmless,
        }
        lines = ["No caller breaks."] * self.ok
        for title, changes in sections.items():
            lines += [title, *(f"  {change}" for change in changes)] if changes else []
        return "\n".join(lines)
