"""One function while it is being rewritten."""

from __future__ import annotations

import ast
import enum
import itertools
from collections.abc import Iterable, Sequence, Set

from exportkit._draft.rewrite import flow
from exportkit._draft.rewrite.snippet import Snippet
from exportkit._draft.rewrite.sorts import Dependence, Seen, Sort, Sorts


class NoRewriteError(Exception):
    """The code has no rewrite that is right for every input. The message says why, in a clause."""


class Style(enum.Enum):
    """The ways to write one fix, in the order in which `patch` tries them."""

    PLAIN = enum.auto()
    COPYING = enum.auto()
    """Every result is copied to contiguous memory, whether or not that looks needed."""
    OTHER_FORM = enum.auto()
    """A test that only saves work is removed, and a loop over a fixed range is unrolled."""


class Editor:
    """Holds the source of a function, and what the rewrites have added to it so far.

    Args:
        texts: The lines of the function, with its decorators.
        first: The number of the first of them in their file.
        seen: What is known about its variables.
        taken: Names that no new variable may have, beside those in the function.

    Attributes:
        keeps_shapes: Whether to state that a variable has the same shape after a branch as before.
        added: The names that rewrites have added.
        helpers: Those of them that are inner functions.
        traced: The numbers that are known to be symbolic in a trace, with what they follow.
        doubles: The variables that held Python floats, and now hold tensors of that precision.
        scan: The name under which the new code needs torch's `scan`, if it does.
        unproved: The lines whose rewrite may be wrong unless trials test it. Each has the number of
            different lines that must have run right after it, such as 2 for both sides of an `if`.
    """

    def __init__(self, texts: Sequence[str], first: int, seen: Seen, taken: Set[str]) -> None:
        self._texts, self._first = texts, first
        code = Snippet.read(texts, first)
        (self.function,) = code.body
        inner = [line.indentation for line in code.lines if line.is_code and not line.in_string]
        statement = next(n for n in ast.iter_child_nodes(self.function) if isinstance(n, ast.stmt))
        self.indent = code.lines[statement.lineno - 1].indentation or max(inner) or "    "
        self.code = self._start = code.one_statement_per_line(self.indent)
        self.seen = {name: set(sorts) for name, sorts in seen.items()}
        nodes = list(ast.walk(code.tree))
        self.taken = {*taken, *(n.id for n in nodes if isinstance(n, ast.Name))}
        self.taken |= {n.arg for n in nodes if isinstance(n, ast.arg)}
        self.taken |= {n.name for n in nodes if isinstance(n, ast.FunctionDef)}
        self.style = Style.PLAIN
        self.keeps_shapes = False
        self.helpers: set[str] = set()
        self.added: set[str] = set()
        self.traced: dict[str, Dependence] = {}
        self.doubles: set[str] = set()
        self.scan: str | None = None
        self.unproved: dict[int, int] = {}

    @property
    def sorts(self) -> Sorts:
        return Sorts(self.code.tree, self.seen, self.traced)

    @property
    def imports(self) -> list[str]:
        """The statements that the new code needs, beside `import torch`."""
        alias = f" as {self.scan}" * (self.scan != "scan")
        return [f"from torch._higher_order_ops import scan{alias}"] if self.scan else []

    @property
    def is_changed(self) -> bool:
        return self.code != self._start

    def update(self, code: Snippet) -> None:
        if code != self.code:  # Otherwise the nodes that callers hold must stay those of `code`.
            self.code = code.with_comments_of(self.code)

    def new_name(self, wanted: str, sort: Sort | None = None) -> str:
        names = itertools.chain([wanted], (f"{wanted}_{n}" for n in itertools.count(2)))
        name = next(name for name in names if name not in self.taken)
        self.taken.add(name)
        self.added.add(name)
        if sort:
            self.seen[name] = {sort}
        return name

    def new_helper(self, wanted: str) -> str:
        self.helpers.add(name := self.new_name(wanted))
        return name

    def scope(self, node: ast.AST) -> ast.FunctionDef:
        """The innermost function around a node."""
        return next(n for n in self.code.ancestors(node) if isinstance(n, ast.FunctionDef))

    def live_after(self, node: ast.stmt) -> frozenset[str]:
        return flow.Liveness(self.scope(node).body).after[node]

    def is_set_before(self, name: str, node: ast.stmt) -> bool:
        scope = self.scope(node)
        earlier = itertools.takewhile(lambda each: each is not node, flow.walk(scope.body))
        stores = (n for n in earlier if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store))
        return name in flow.parameters(scope) or any(each.id == name for each in stores)

    def refuse_inside_try(self, node: ast.stmt) -> None:
        if any(isinstance(n, ast.Try) and n.handlers for n in self.code.ancestors(node)):
            raise NoRewriteError("it is inside a `try`, and a program cannot catch errors")

    def block(self, origin: int, header: str, body: Snippet) -> Snippet:
        body = body if body else body + Snippet.of(origin, "pass")
        return Snippet.of(origin, header) + body.indented(self.indent)

    def result(self) -> list[tuple[str, int]]:
        """Each line of the function as it stands, with its origin. Untouched lines are exact."""
        indentation = self._texts[0][: len(self._texts[0]) - len(self._texts[0].lstrip())]
        before = dict(_by_origin(self._start))
        lines = []
        for origin, group in _by_origin(self.code):
            if group == before[origin]:
                lines.append((self._texts[origin - self._first], origin))
            else:
                lines += [(line.text, origin) for line in group.indented(indentation).lines]
        return lines


def _by_origin(code: Snippet) -> Iterable[tuple[int, Snippet]]:
    groups = itertools.groupby(code.lines, lambda line: line.origin)
    return ((origin, Snippet(tuple(lines))) for origin, lines in groups)
