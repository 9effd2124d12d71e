"""What `minify` returns."""

from __future__ import annotations

import os
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from torch.export import ExportedProgram
from torch.fx import GraphModule

from exportkit._minify.listing import listing
from exportkit._minify.repro.write import Conditions, write_repro
from exportkit._stored import stored
from exportkit._text import counted

Kind = TypeVar("Kind", GraphModule, ExportedProgram)


@stored
@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class MinifyResult(Generic[Kind]):
    """The smallest failing graph that was found.

    Attributes:
        reduced: A graph module or a program, like the subject. It takes `args` and returns a flat
            tuple. Its nodes have the names and metadata that they had in the subject.
        args: The real inputs on which it fails.
        calls: How often the predicate was called.
        finished: Whether no single step keeps the failure. False if the search was stopped.
        ops: How many ops are left, with those inside control flow. The `getitem`s that pick the
            results of an op are part of it.
        original_ops: How many the subject has.
    """

    reduced: Kind
    args: tuple[Any, ...]
    calls: int
    finished: bool
    ops: int
    original_ops: int
    _conditions: Conditions

    def __str__(self) -> str:
        return f"{self._headline()}\n\n{listing(self.reduced, self.args)}"

    def __repr__(self) -> str:
        return f"<MinifyResult: {self._headline()}>"

    def write_repro(self, folder: str | os.PathLike[str], *, check: bool = True) -> Path:
        """Write `repro.py` and the real inputs, for someone who has only torch.

        Examples:
            >>> program = torch.export.export(torch.nn.Tanh(), (torch.ones(2),))
            >>> def fails(candidate, args):
            ...     return "tanh" in str(candidate.graph)
            >>> result = ek.minify(program, fails, progress=False)
            >>> script = result.write_repro("tanh_bug", check=False)
            >>> sorted(file.name for file in script.parent.iterdir())
            ['inputs.pt', 'program.pt2', 'repro.py']

        The script calls the graph, and then repeats the check that failed. It holds the source of
        your predicate or back end, or imports it if the source cannot stand alone.

        Args:
            folder: It is made if it is missing. The files of an earlier repro are replaced.
            check: Whether to run the script once, in a new process. If it does not fail as the
                search did, a `RuntimeWarning` and a comment at its top say why.

        Returns:
            The path of the script, which runs from any folder.

        Raises:
            UnsupportedError: The graph or an input cannot be written. Nothing has been changed.
        """
        path = Path(folder).expanduser()
        script, problem = write_repro(path, self.reduced, self.args, self._conditions, check)
        if problem is not None:
            message = f"{script} does not show the failure: {problem}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        return script

    def _headline(self) -> str:
        headline = (
            f"{self.ops:,} of {counted(self.original_ops, 'op')} left "
            f"after {counted(self.calls, 'call')}"
        )
        return headline if self.finished else f"{headline} (unfinished)"
