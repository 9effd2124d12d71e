"""Where in the user's files a suggested fake kernel goes."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable
from dataclasses import dataclass
from types import CodeType
from typing import Any

import torch

from exportkit._draft.patch.files import Replacement, SourceFile
from exportkit._draft.result import Finding
from exportkit._draft.rewrite import flow
from exportkit._draft.rewrite.editor import NoRewriteError
from exportkit._draft.rewrite.snippet import first_line
from exportkit._torch.tracing.custom_ops import python_kernels_of

_COMMENT = "# Inferred from real calls: check it against the op's code."


@dataclass(frozen=True)
class KernelFix:
    op: str
    function: Callable[..., Any]
    file: SourceFile
    edit: Replacement


def op_of(finding: Finding) -> str | None:
    """The name of the op for which a finding suggests a kernel."""
    found = re.search(r'^@torch.library.register_fake\("(.*)"', finding.fix, re.MULTILINE)
    return found[1] if found else None


def kernel_fix(finding: Finding, open_file: Callable[[str], SourceFile]) -> KernelFix:
    """A wrong kernel is replaced. A missing one goes after its op, or else above its caller."""
    if (op := op_of(finding)) is None:
        raise NoRewriteError("no fake kernel could be inferred")
    _, decorator, *definition = finding.fix.splitlines()
    namespace: dict[str, Any] = {"torch": torch}
    exec("\n".join(definition), namespace)  # This is our own text, from `kernel_source`.
    texts = [_COMMENT, decorator, *definition]
    real, fake = python_kernels_of(op)
    if finding.kind == "mismatched_fake_kernel":
        if fake is None:
            raise NoRewriteError("its fake kernel is not written in Python")
        file = open_file(fake.co_filename)
        node = _statement_at(file, fake.co_firstlineno)
        if "register_fake" not in _decorators(node):
            raise NoRewriteError("its fake kernel is not a decorated function of its module")
        first, last = first_line(node), node.end_lineno or node.lineno
    else:
        file, last = _after_definition(op, real, finding, open_file)
        first, texts = last + 1, ["", "", *texts]
    edit = Replacement(first, last, [(text, max(last, 1)) for text in texts])
    return KernelFix(op, namespace["_"], file, edit)


def _after_definition(
    op: str, real: CodeType | None, call: Finding, open_file: Callable[[str], SourceFile]
) -> tuple[SourceFile, int]:
    """A file, and a line of it after which the op exists when the file is imported."""
    if real and _can_open(real.co_filename, open_file):
        file = open_file(real.co_filename)
        function = _statement_at(file, real.co_firstlineno)
        if first_line(function) == real.co_firstlineno and _decorators(function):
            return file, function.end_lineno or 0
        # A later statement may make an op of the function, as in `custom_op(name, function)`.
        before, makers = [], [n for n in file.tree.body if real.co_name in flow.read([n])]
    else:
        file = open_file(call.filename)
        before = file.tree.body[: file.tree.body.index(_statement_at(file, call.lineno))]
        makers = [node for node in file.tree.body if _defines(node, op)]
    is_deferred = any(isinstance(node, ast.FunctionDef | ast.ClassDef) for node in makers)
    if is_deferred or not (before or makers):
        raise NoRewriteError("its op is defined inside other code")
    return file, max(node.end_lineno or 0 for node in (*before, *makers))


def _can_open(filename: str, open_file: Callable[[str], SourceFile]) -> bool:
    try:
        open_file(filename)
    except NoRewriteError:
        return False
    return True


def _statement_at(file: SourceFile, line: int) -> ast.stmt:
    return next(node for node in reversed(file.tree.body) if first_line(node) <= line)


def _decorators(node: ast.stmt) -> str:
    return " ".join(map(ast.unparse, getattr(node, "decorator_list", ())))


def _defines(node: ast.stmt, op: str) -> bool:
    """Whether a statement has a call that may define the op, in Python or by loading a library."""
    name = op.partition("::")[2].partition(".")[0]
    calls = (ast.unparse(each) for each in ast.walk(node) if isinstance(each, ast.Call))
    return any("load_library(" in text or ("define(" in text and name in text) for text in calls)
