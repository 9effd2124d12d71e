"""The public function `minify`, which checks its arguments and starts the search."""

from __future__ import annotations

import math
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from types import NoneType
from typing import Any

from torch.export import ExportedProgram
from torch.fx import GraphModule

from exportkit._errors import InputError, InputTypeError, UnsupportedTypeError, require_type
from exportkit._minify.judge import Judge, OutOfBudgetError
from exportkit._minify.predicates.api import BackendPredicate
from exportkit._minify.result import Kind, MinifyResult
from exportkit._minify.search import Search
from exportkit._minify.stores import open_store
from exportkit._minify.subjects.kinds import subject_of
from exportkit._progress import progress_bar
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
    _check_limit("max_calls", max_calls)
    _check_limit("max_seconds", max_seconds)
    _check_limit("max_step", max_step)
    advice = "the order is minify(subject, fails, args)"
    require_type("fails", fails, Callable, advice=advice, error=InputTypeError)
    require_type("on_reduce", on_reduce, Callable, NoneType)
    require_type("offload_dir", offload_dir, str, os.PathLike, NoneType)
    kinds, advice = (ExportedProgram, GraphModule), "export the model first"
    require_type("subject", subject, *kinds, advice=advice, error=UnsupportedTypeError)
    has_call = args is not None or kwargs is not None
    start = subject_of(subject, as_call(() if args is None else args, kwargs) if has_call else None)
    if isinstance(fails, BackendPredicate):
        fails = fails.for_one_search()
    with progress_bar("minify", "calls", bool(progress)) as bar, open_store(offload_dir) as store:
        judge = Judge(
            start,
            fails,
            max_calls=max_calls or math.inf,
            max_seconds=max_seconds,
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
