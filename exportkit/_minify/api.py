"""`minify`."""

from __future__ import annotations

import math
import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import NoneType
from typing import Any

from torch.export import ExportedProgram
from torch.fx import GraphModule
from tqdm import tqdm

from exportkit._errors import (
    InputError,
    InputTypeError,
    UnsupportedTypeError,
    require_type,
)
from exportkit._minify.judge import Judge, OutOfBudgetError
from exportkit._minify.predicates.api import BackendPredicate
from exportkit._minify.result import Kind, MinifyResult
from exportkit._minify.search import Search
from exportkit._minify.subjects import GraphSubject, ProgramSubject, Subject
from exportkit._minify.values import Store, in_memory, on_disk
from exportkit._pytree.signatures import as_call


def minify(
    subject: Kind,
    fails: Callable[[Kind, tuple[Any, ...]], object],
    args: Sequence[Any] | None = None,
    *,
    kwargs: Mapping[str, Any] | None = None,
    max_calls: int | None = None,
    max_seconds: float | None = None,
    max_step: int | None = None,
    offload_dir: str | os.PathLike[str] | None = None,
    on_reduce: Callable[[MinifyResult[Kind]], object] | None = None,
    progress: bool = True,
) -> MinifyResult[Kind]:
    """Reduce a failing graph or program until no single step keeps its failure.

    Examples:
        >>> class Net(torch.nn.Module):
        ...     def forward(self, x):
        ...         return (x.cos() - 2).log().tanh() + x
        >>> def has_nan(candidate, args):
        ...     return any(output.isnan().any() for output in candidate.module()(*args))
        >>> program = torch.export.export(Net(), (torch.zeros(2),))
        >>> result = ek.minify(program, has_nan, progress=False)
        >>> [node.name for node in result.reduced.graph.nodes], result.args
        (['sub', 'log', 'output'], (tensor([-1., -1.]),))

    Ctrl-C stops the search like a budget does: you get the best result so far.

    Args:
        subject: A `GraphModule` or an `ExportedProgram`. It is not changed.
        fails: `fails(candidate, args)` says whether the failure is still there. The candidate is of
            the subject's kind, takes `args` as flat positional arguments and returns a flat tuple.
            Both are copies that it may edit. See `raises_same_error` and `differs_from_eager`.
        args: The inputs on which the subject fails, by default a program's example inputs.
        kwargs: Those of them that are passed by keyword.
        max_calls: Stop after this many calls of `fails`.
        max_seconds: Start no call of `fails` after this many seconds.
        max_step: Remove at most this many ops in one step.
        offload_dir: Keep intermediate values in files under this folder, instead of in memory.
            They are deleted at the end.
        on_reduce: Called with an unfinished result for each smaller candidate that fails.
        progress: Whether to show the ops left and the calls made on standard error.

    Returns:
        The smallest failing candidate that was found, with its inputs.

    Raises:
        InputError: The subject does not fail, the inputs do not fit it, or a limit is not positive.
        UnsupportedError: The subject is of another kind, or holds an object that cannot be copied.
    """
    for name, limit in {
        "max_calls": max_calls,
        "max_seconds": max_seconds,
        "max_step": max_step,
    }.items():
        _check_limit(name, limit)
    advice = "the order is minify(subject, fails, args)"
    require_type("fails", fails, Callable, advice=advice, error=InputTypeError)
    require_type("on_reduce", on_reduce, Callable, NoneType)
    require_type("offload_dir", offload_dir, str, os.PathLike, NoneType)
    start = _subject(subject, args, kwargs)
    if isinstance(fails, BackendPredicate):
        fails = fails.for_a_search()
    bar = tqdm(desc="minify", unit=" calls", leave=False, disable=not progress)
    with bar, _store(offload_dir) as store:
        judge = Judge(
            start,
            fails,
            max_calls=max_calls or math.inf,
            max_seconds=max_seconds or math.inf,
            on_reduce=on_reduce,
            bar=bar,
        )
        if not judge.subject_fails():
            why = fails.remark if isinstance(fails, BackendPredicate) else "`fails` returned False"
            raise InputError(f"the subject does not fail, so there is nothing to minify: {why}")
        try:
            Search(start.case, judge.accepts, store, max_step or sys.maxsize).run()
        except (OutOfBudgetError, KeyboardInterrupt):
            return judge.result(finished=False)
        return judge.result(finished=True)


def _check_limit(name: str, limit: object) -> None:
    kinds, wanted = (int | float, "number") if name == "max_seconds" else (int, "integer")
    if limit is not None and not (isinstance(limit, kinds) and limit > 0):
        error = InputError if isinstance(limit, kinds) else InputTypeError
        raise error(f"{name} must be a positive {wanted} or None, got {limit!r}")


def _subject(subject: ExportedProgram | GraphModule, args: Any, kwargs: Any) -> Subject:
    call = (
        None if args is None and kwargs is None else as_call(() if args is None else args, kwargs)
    )
    if isinstance(subject, ExportedProgram):
        return ProgramSubject(subject, call)
    require_type(
        "subject",
        subject,
        ExportedProgram,
        GraphModule,
        advice="export the model first",
        error=UnsupportedTypeError,
    )
    return GraphSubject(subject, call)


@contextmanager
def _store(folder: str | os.PathLike[str] | None) -> Iterator[Store]:
    if folder is None:
        yield in_memory
        return
    parent = Path(folder).expanduser().resolve()
    parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="minify-", dir=parent) as own:
        yield on_disk(Path(own))
