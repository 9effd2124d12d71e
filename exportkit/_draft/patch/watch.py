"""Watching the model's own code run eagerly: which lines run, and what its variables hold."""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any

from exportkit._draft.places import is_own
from exportkit._draft.rewrite.sorts import Sort, sorts_in

Move = tuple[str, int, int]
"""A file, a line in it, and the line that ran next in the same call, or 0 for a return."""


class EndlessRunError(BaseException):
    """A run took too many steps. It is no `Exception`, so that the model does not catch it."""


@dataclass
class LineWatch:
    """What all the runs so far have shown.

    Attributes:
        seen: For each function that ran, the sorts of its variables.
        steps: The number of lines that the last run took.
    """

    moves: set[Move] = field(default_factory=set)
    seen: dict[tuple[str, CodeType], dict[str, set[Sort]]] = field(default_factory=dict)
    steps: int = 0

    @contextmanager
    def watching(self, limit: float) -> Iterator[set[Move]]:
        """Watch one run, and stop it after `limit` lines. It yields the moves of that run."""
        moves: set[Move] = set()
        self.steps = 0

        def enter(frame: FrameType, *_: Any) -> Any:
            if not is_own(frame):
                return None
            code, last = frame.f_code, 0
            seen = self.seen.setdefault((code.co_filename, code), defaultdict(set))

            def step(frame: FrameType, event: str, _: Any) -> Any:
                nonlocal last
                line = frame.f_lineno if event == "line" else 0
                move, last = (code.co_filename, last, line), line
                if move not in moves and move not in self.moves:
                    for name, sort in sorts_in(frame.f_locals).items():
                        seen[name].add(sort)
                moves.add(move)
                self.steps += 1
                if self.steps > limit:
                    raise EndlessRunError
                return step

            return step

        before = sys.gettrace()
        sys.settrace(enter)
        try:
            yield moves
        finally:
            sys.settrace(before)
        self.moves |= moves

    def ways_out_of(self, filename: str, line: int) -> int:
        """How many different lines have run right after this one. It is 0 if it never ran."""
        return sum(move[:2] == (filename, line) for move in self.moves)

    def function_at(self, filename: str, line: int) -> CodeType | None:
        """The outermost function that ran and holds a line."""
        codes = (code for name, code in self.seen if name == filename)
        holders = [c for c in codes if c.co_name[0] != "<" and c.co_firstlineno <= line <= _end(c)]
        return min(holders, key=lambda code: code.co_firstlineno, default=None)

    def sorts_between(self, filename: str, first: int, last: int) -> dict[str, set[Sort]]:
        """The sorts of the variables of all functions that start on these lines."""
        merged: dict[str, set[Sort]] = defaultdict(set)
        for (name, code), seen in self.seen.items():
            if name == filename and first <= code.co_firstlineno <= last:
                for variable, sorts in seen.items():
                    merged[variable] |= sorts
        return merged


def _end(code: CodeType) -> int:
    return max(line or 0 for *_, line in code.co_lines())
