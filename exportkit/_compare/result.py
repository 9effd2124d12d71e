"""What `compare` returns."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

from exportkit._compare import render
from exportkit._errors import require_type
from exportkit._stored import stored


@stored
@dataclass(frozen=True, kw_only=True)
class ComparisonRow:
    """One value of the program, and how far the other side's is from it.

    An error is the largest `|actual - expected| / (|expected| + mean |expected|)` of any element.
    It is infinite if the shapes differ, or if a NaN or an infinity is on one side only.

    Attributes:
        name: The name of the node.
        op: The op that it calls, such as `"aten.linear.default"`.
        module: The qualified name of the innermost module that it lies in. The root's is empty.
        depth: The number of ops on the longest path from an input to this value.
        error: The error against an eager run, which includes that of all earlier ops.
        own_error: The error against the eager op on the operands that the other side had. It is
            None if the op drew other random numbers, or refuses those operands.
    """

    name: str
    op: str
    module: str
    depth: int
    error: float
    own_error: float | None

    def __str__(self) -> str:
        return render.row_text(self)


@stored
@dataclass(frozen=True, kw_only=True, repr=False)
class Comparison:
    """The result of `compare`. It is true exactly when `ok` is.

    Attributes:
        ok: Whether the results and the writes agree. For a back end, no op may be wrong either,
            even if this call hides that from the results.
        culprit: The first op whose own error stands out from the error that it was given. It is
            None if the two agree, or if no op is to blame.
        rows: A row for each op that makes or writes a tensor, in the order in which they run.
        differences: A line for each result, argument or weight that is out of tolerance.
        unmatched: The names of the nodes that have no row, because the other program has no
            value that stands for them.
        notes: Sentences that say why there is no culprit, which ops share its blame, which op
            is wrong inside it, or what could not be compared.
    """

    ok: bool
    culprit: ComparisonRow | None
    rows: tuple[ComparisonRow, ...]
    differences: tuple[str, ...]
    unmatched: tuple[str, ...]
    notes: tuple[str, ...]

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        return render.comparison_text(self)

    def __repr__(self) -> str:
        return f"<Comparison: {render.headline(self)}>"

    def write_html(self, path: str | os.PathLike[str]) -> None:
        """Write a page that plots the errors by depth and lists the rows. It loads nothing.

        Examples:
            >>> program = torch.export.export(torch.nn.Linear(2, 2), (torch.ones(2),))
            >>> ek.compare(program, ek.freeze(program)).write_html("errors.html")

        Args:
            path: The file to write. One that exists is replaced.

        Raises:
            OSError: The file cannot be written.
        """
        require_type("path", path, str, os.PathLike)
        Path(path).write_bytes(render.page(self).encode(errors="backslashreplace"))
