"""What a draft export returns."""

from __future__ import annotations

import dataclasses
import json
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from torch.export import ExportedProgram

from exportkit._draft import render
from exportkit._errors import UnsupportedError, require_type
from exportkit._stored import stored

Kind = Literal[
    "data_dependent", "guard_added", "missing_fake_kernel", "mismatched_fake_kernel", "untraceable"
]

_JSON_VERSION = 1


@stored
@dataclass(frozen=True)
class Frame:
    """One of the calls in the model that led to a finding."""

    filename: str
    lineno: int
    function: str
    source: str


@stored
@dataclass(frozen=True, kw_only=True)
class Finding:
    """One problem that stops a plain export, or makes its program wrong.

    Attributes:
        kind: `"data_dependent"`, `"guard_added"`, `"missing_fake_kernel"`,
            `"mismatched_fake_kernel"` or `"untraceable"`. Kinds are stable.
        filename: The file of the model's own code where it first happened.
        lineno: The line in that file. For an op, it is the line that calls the op.
        message: The problem in a sentence or two. Its wording may improve between releases.
        fix: Python to paste, with comments that say where; for `untraceable`, what to try. If it
            has two choices, an empty line separates them, and the one that narrows the model comes
            last.
        count: How often it happened.
        function: The function that holds the line.
        source: The text of the line, or `""` when Python has no source for it.
        stack: The model's calls that led there, outermost first. Each has `filename`, `lineno`,
            `function` and `source`.
        shapes: The tensors and sizes that the line reads, such as `{"x": "f32[batch=4, 8]"}`.
    """

    kind: Kind
    filename: str
    lineno: int
    message: str
    fix: str
    count: int
    function: str
    source: str
    stack: tuple[Frame, ...]
    shapes: Mapping[str, str] = field(hash=False)

    def __str__(self) -> str:
        return render.finding_text(self)


@stored
@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class DraftResult:
    """A draft of a program, and the problems that keep its model from a plain export.

    Test `result.ok` to learn whether the model exports as it is. The result itself is always
    true, with or without findings, so `if result:` tells nothing.

    Attributes:
        program: A program that gives eager's result on the example, and raises on inputs that
            break what was assumed. None if tracing stopped, as it does at an `untraceable` finding
            and at a problem inside `torch.cond`, or if its result is wrong.
        findings: The problems, in the order in which the model met them.
        dynamic_shapes: Those that the program was exported with, in a form that plain
            `torch.export.export` takes: yours, corrected if there is a `guard_added` finding.
    """

    program: ExportedProgram | None
    findings: tuple[Finding, ...]
    dynamic_shapes: Any

    @property
    def ok(self) -> bool:
        """Whether there are no findings."""
        return not self.findings

    @property
    def left_out(self) -> tuple[Finding, ...]:
        """The problems that remain after the last `patch`. Each message starts with the reason.

        It is empty if the patched model exports. Before the first `patch`, it is all the findings.
        """
        left_out: tuple[Finding, ...] = vars(self).get("left_out", self.findings)
        return left_out

    def patch(self, root: str | os.PathLike[str] = ".") -> str:
        """A unified diff that makes the model export and keeps what it does. No file is written.

        Examples:
            >>> result = ek.draft_export(torch.nn.ReLU(), (torch.ones(2),))
            >>> result.patch(), result.left_out
            ('', ())

        It rewrites the model's code until that exports, and compares it with the original on the
        example and on other inputs and sizes. A fix that fails is left out. Afterwards, `left_out`
        has the problems that remain, and `to_html` shows the diff. The model runs some hundreds of
        times and is traced several times, and is left as it was.

        Args:
            root: The folder in which `patch -p1` or `git apply` will run. Files outside it, and
                installed packages, are not patched.

        Returns:
            The diff, below a few comment lines on how it was checked, or `""` if nothing changes.
            Write it with `newline=""`, since it has the line endings of your files.

        Raises:
            UnsupportedError: `root` is no folder, the model cannot run eagerly on its example, or
                this result is a copy, which does not hold the model.
        """
        require_type("root", root, str, os.PathLike)
        if not Path(root).is_dir():
            raise UnsupportedError(f"root must be a folder, but {os.fspath(root)!r} is not")
        if self.ok:
            return ""
        if "patcher" not in vars(self):
            raise UnsupportedError(
                "a pickled or copied result does not hold its model; call patch on the result that "
                "draft_export returned"
            )
        diff, left_out = vars(self)["patcher"](self, Path(root).resolve())
        vars(self).update(diff=diff, left_out=left_out)
        return str(diff)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "patcher"}

    def __str__(self) -> str:
        return render.result_text(self, vars(self).get("diff"))

    def __repr__(self) -> str:
        return f"<DraftResult: {render.headline(self)}>"

    def to_json(self) -> str:
        """The findings as JSON text.

        Examples:
            >>> import json
            >>> result = ek.draft_export(torch.nn.ReLU(), (torch.ones(2),))
            >>> json.loads(result.to_json())
            {'version': 1, 'ok': True, 'has_program': True, 'findings': []}

        Returns:
            A JSON object with these four keys. Each finding has the fields of `Finding`.
        """
        report = {
            "version": _JSON_VERSION,
            "ok": self.ok,
            "has_program": self.program is not None,
            "findings": [dataclasses.asdict(finding) for finding in self.findings],
        }
        return json.dumps(report, indent=2)

    def to_html(self) -> str:
        """The findings as an HTML page, with the diff of the last `patch` if there was one.

        Examples:
            >>> result = ek.draft_export(torch.nn.ReLU(), (torch.ones(2),))
            >>> "<h1>Draft export: no findings</h1>" in result.to_html()
            True

        Returns:
            A whole page, which has no script and loads nothing.
        """
        return render.page(self, vars(self).get("diff"))

    def write_json(self, path: str | os.PathLike[str]) -> None:
        """Write `to_json()` to a file, as UTF-8.

        Examples:
            >>> result = ek.draft_export(torch.nn.ReLU(), (torch.ones(2),))
            >>> result.write_json("draft.json")

        Args:
            path: The file to write. One that exists is replaced.

        Raises:
            OSError: The file cannot be written.
        """
        Path(path).write_text(self.to_json() + "\n", encoding="utf-8")

    def write_html(self, path: str | os.PathLike[str]) -> None:
        """Write `to_html()` to a file, as UTF-8.

        Examples:
            >>> result = ek.draft_export(torch.nn.ReLU(), (torch.ones(2),))
            >>> result.write_html("draft.html")

        Args:
            path: The file to write. One that exists is replaced.

        Raises:
            OSError: The file cannot be written.
        """
        Path(path).write_bytes(self.to_html().encode(errors="backslashreplace"))


def with_patcher(
    result: DraftResult, patcher: Callable[[DraftResult, Path], tuple[str, tuple[Finding, ...]]]
) -> DraftResult:
    """Give a new result the function behind its `patch`, which holds the model and the example."""
    if not result.ok:
        vars(result)["patcher"] = patcher
    return result
