"""Running a revision in the place of the user's code, without a file and without an import.

Importing the patched module would run its top level again, and would give new classes of which the
user's model is no instance. So each patched function gets the new code object for a while.
"""

from __future__ import annotations

import gc
import linecache
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import FunctionType
from typing import Any

from exportkit._draft.patch.files import codes_in
from exportkit._draft.patch.revision import RevisedFile, Revision, Spot
from exportkit._torch.tracing.custom_ops import with_fake_kernel

_SUFFIX = " (patched)"


@contextmanager
def running(revision: Revision) -> Iterator[None]:
    with ExitStack() as stack:
        for file in revision.files.values():
            for kernel in file.kernels:
                stack.enter_context(with_fake_kernel(kernel.op, kernel.function))
            _swap(file, stack)
        yield


def original_spot(revision: Revision, filename: str, line: int) -> Spot:
    """The line of the user's file for one that ran during `running`."""
    if not filename.endswith(_SUFFIX):
        return filename, line
    filename = filename.removesuffix(_SUFFIX)
    return filename, revision.files[filename].lines[line - 1][1]


def _swap(file: RevisedFile, stack: ExitStack) -> None:
    filename, lines = file.source.filename + _SUFFIX, file.lines
    texts = [f"{text}\n" for text, _ in lines]
    # An entry without a time of modification is never checked against the disk.
    linecache.cache[filename] = (0, None, texts, filename)
    stack.callback(linecache.cache.pop, filename, None)
    imported: dict[str, object] = {}
    exec("\n".join(file.needed_imports), imported)
    codes = list(codes_in("".join(texts), filename))
    for old in file.functions:
        new = next(
            code
            for code in codes
            if code.co_name == old.co_name
            and lines[code.co_firstlineno - 1][1] == old.co_firstlineno
        )
        for function in (f for f in gc.get_referrers(old) if isinstance(f, FunctionType)):
            stack.callback(setattr, function, "__code__", old)
            function.__code__ = new
            for name in imported.keys() - function.__globals__.keys():
                function.__globals__[name] = imported[name]
                stack.callback(function.__globals__.pop, name)
            _hide_false_name(function.__globals__, stack)


def _hide_false_name(variables: dict[str, Any], stack: ExitStack) -> None:
    """torch finds the globals of a branch by importing their `__name__`, if they have one.

    That fails, or finds another module, for a file that was loaded by its path.
    """
    name = variables.get("__name__")
    if name and getattr(sys.modules.get(name), "__dict__", None) is not variables:
        stack.callback(variables.update, __name__=variables.pop("__name__"))
