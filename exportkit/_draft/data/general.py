"""The fixes that keep a model right for every input, as text to paste.

They are made together, so that no two use one name or replace the same line.
"""

from __future__ import annotations

import ast
import tokenize
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from exportkit._draft.places import CodePlace
from exportkit._draft.rewrite.api import Depth, rewrite_inner_lines, rewrite_line
from exportkit._draft.rewrite.editor import Editor, NoRewriteError
from exportkit._draft.rewrite.snippet import Snippet, first_line
from exportkit._draft.rewrite.sorts import Sort
from exportkit._draft.source import function_lines, line_range

Problem = tuple[CodePlace, Depth]


@dataclass(frozen=True)
class GeneralFix:
    """The text of a fix, or else the reason why there is none, if one is known."""

    text: str = ""
    reason: str = ""


@dataclass(frozen=True)
class _Hunk:
    """The new code for some whole statements of one block, which solves `problems`."""

    problems: tuple[Problem, ...]
    first: int
    last: int
    code: str
    names: frozenset[str]

    def overlaps(self, other: _Hunk) -> bool:
        is_same_file = self.problems[0][0].line[0] == other.problems[0][0].line[0]
        return is_same_file and self.first <= other.last and other.first <= self.last


def general_fixes(problems: Sequence[Problem]) -> dict[tuple[str, int], GeneralFix]:
    """The fix for each problem that has one or has a reason, by the line of its place."""
    fixes: dict[tuple[str, int], GeneralFix] = {}
    hunks: list[_Hunk] = []
    for problem in sorted(problems, key=lambda problem: problem[0].line):
        try:
            hunk, others = _hunk([problem], hunks), list(hunks)
            while hunk and (touched := [each for each in others if each.overlaps(hunk)]):
                others = [each for each in others if each not in touched]
                hunk = _hunk([*(p for t in touched for p in t.problems), *hunk.problems], others)
        except NoRewriteError as error:
            fixes[problem[0].line] = GeneralFix(reason=str(error))
        else:
            hunks = [*others, hunk] if hunk else hunks
    for hunk in hunks:
        (place, _), *covered_too = hunk.problems
        covered = f"# The fix for line {place.line[1]} rewrites this line too."
        fixes.update((other.line, GeneralFix(covered)) for other, _ in covered_too)
        lines = line_range(hunk.first, hunk.last)
        fixes[place.line] = GeneralFix(f"# {_aim(hunk.code)}, replace {lines} with:\n{hunk.code}")
    return fixes


def _aim(code: str) -> str:
    if "torch.while_loop(" in code or "import scan" in code:
        return "To let the number of turns vary"
    if "torch.cond(" in code or "torch.where(" in code:
        return "To keep both branches"
    return "To have the program make this test" if "lambda: " in code else "To let the value vary"


def _hunk(problems: Sequence[Problem], others: Sequence[_Hunk]) -> _Hunk | None:
    problems = sorted(problems, key=lambda problem: problem[0].line)
    code = min((place.instruction.code for place, _ in problems), key=lambda c: c.co_firstlineno)
    first = code.co_firstlineno
    if any(place.line[0] != code.co_filename for place, _ in problems):
        return None  # The line is in a body that torch read, and its function never ran.
    texts = [line.rstrip("\n") for line in function_lines(code)]
    try:
        original = Snippet.read(texts, first)
        if [type(node) for node in original.body] != [ast.FunctionDef]:
            return None
    except (SyntaxError, tokenize.TokenError):
        return None
    seen: dict[str, set[Sort]] = {}
    for name, sort in (item for place, _ in problems for item in place.sorts.items()):
        seen.setdefault(name, set()).add(sort)
    mine = (h for h in others if h.problems[0][0].instruction.code is code)
    editor = Editor(texts, first, seen, {name for hunk in mine for name in hunk.names} - {"scan"})
    for place, depth in problems:
        editor.traced.update(place.traced)
        rewrite_line(editor, place.line[1], depth)
        rewrite_inner_lines(editor, lambda line: rewrite_line(editor, line, Depth.DATA))
    if not editor.is_changed:
        return None
    new = [text for text, _ in editor.result()]
    start, end = _changed_statements(original, texts, new)
    lines = Snippet.read(new, first).lines[start : len(new) - len(texts) + end]
    indentation = original.lines[start].indentation
    kept = [line.moved(indentation, "").text for line in lines if line.text or line.in_string]
    code_text = "\n".join([*editor.imports, *kept])
    return _Hunk(
        tuple(problems), first + start, first + end - 1, code_text, frozenset(editor.added)
    )


def _changed_statements(original: Snippet, old: list[str], new: list[str]) -> tuple[int, int]:
    """The slice of the old lines that holds the change, widened to whole statements of a block."""
    start = _common(old, new)
    end = max(len(old) - _common(old[start:][::-1], new[start:][::-1]), start + 1)
    spans: Mapping[ast.stmt, range] = {
        node: range(first_line(node) - 1, node.end_lineno or 0)
        for node in ast.walk(original.tree)
        if isinstance(node, ast.stmt)
    }
    # A block qualifies if the change is within it, and its statements start their own lines.
    blocks = [
        original.siblings(node)
        for node in spans
        if not original.is_elif(node)
        and node.col_offset == len(original.lines[node.lineno - 1].indentation)
    ]
    holding = [b for b in blocks if spans[b[0]].start <= start and end <= spans[b[-1]].stop]
    block = max(holding, key=lambda block: block[0].col_offset, default=original.body)
    touched = [
        spans[node] for node in block if spans[node].start < end and start < spans[node].stop
    ]
    return min([start, *(s.start for s in touched)]), max([end, *(s.stop for s in touched)])


def _common(first: Sequence[str], second: Sequence[str]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))
