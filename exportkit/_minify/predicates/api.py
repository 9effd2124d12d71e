"""Ready predicates for the two ways in which a back end fails."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from types import NoneType
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule
from typing_extensions import Self

from exportkit._errors import InputError, InputTypeError, require_type
from exportkit._graph.types.fake import graph_module_of
from exportkit._graph.walk import all_nodes, placeholders
from exportkit._minify.copies import Copier
from exportkit._minify.eager import restoring_globals
from exportkit._minify.predicates.errors import ErrorGist, outcome
from exportkit._minify.predicates.symptoms import Symptom, symptoms_of
from exportkit._minify.symbols import shape_symbols
from exportkit._program.rebuild import copy_program
from exportkit._stored import stored
from exportkit._tensors.compare import EXACT, Tolerance, compare, from_numpy
from exportkit._text import clipped
from exportkit._torch.interception import intercepting
from exportkit._torch.trees.pytree import pytree

Candidate = GraphModule | ExportedProgram
Backend = str | Callable[[Any, tuple[Any, ...]], Callable[..., Any]]
Predicate = Callable[[Any, tuple[Any, ...]], bool]

_ALLOCATING = {
    *("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided")
}


def raises_same_error(backend: Backend, *, match: str | None = None) -> Predicate:
    """Make a predicate for `minify`: the back end raises the error that it raised on the subject.

    Examples:
        >>> def backend(program, args):
        ...     if any("tanh" in str(node.target) for node in program.graph.nodes):
        ...         raise NotImplementedError("no kernel for tanh")
        ...     return program.module()
        >>> model = torch.nn.Sequential(torch.nn.ReLU(), torch.nn.Tanh(), torch.nn.ELU())
        >>> program = torch.export.export(model, (torch.ones(2),))
        >>> ek.minify(program, ek.raises_same_error(backend), progress=False).ops
        1

    Two errors are the same if their root causes have the same type and, apart from numbers, the
    same first line. So the search cannot end at another error than yours.

    Args:
        backend: `backend(candidate, args)` returns a function that is then called with `*args`.
            Or the name of a `torch.compile` back end, such as `"inductor"`.
        match: A regular expression to search for in `"Type: message"`, in place of that rule.

    Returns:
        A function `fails(candidate, args) -> bool`, to pass to `minify`.

    Raises:
        InputError: `backend` is neither a function nor a known name, or `match` is malformed.
    """
    require_type("match", match, str, re.Pattern, NoneType)
    try:
        pattern = None if match is None else re.compile(match)
    except re.error as error:
        raise InputError(f"match is not a regular expression ({error}); see re.escape") from None
    return RaisesSameError(backend, pattern)


def differs_from_eager(
    backend: Backend, *, rtol: float | None = None, atol: float | None = None
) -> Predicate:
    """Make a predicate for `minify`: the back end runs, but gives another result than eager.

    Examples:
        >>> def backend(program, args):
        ...     for node in program.graph.nodes:
        ...         if node.target is torch.ops.aten.tanh.default:
        ...             node.target = torch.ops.aten.tan.default
        ...     return program.module()
        >>> model = torch.nn.Sequential(torch.nn.ReLU(), torch.nn.Tanh(), torch.nn.ELU())
        >>> program = torch.export.export(model, (torch.ones(2),))
        >>> ek.minify(program, ek.differs_from_eager(backend), progress=False).ops
        1

    The outputs are compared, and so are the inputs after the call. Both runs start from the same
    weights and random state. A candidate on which either raises does not count as failing. The back
    end may return NumPy arrays.

    A candidate must show the subject's worst kind of difference: a wrong structure, dtype or shape,
    a NaN or an infinity, or else an error at least a tenth as large. So the search cannot end at
    mere rounding.

    Args:
        backend: As in `raises_same_error`.
        rtol: The relative tolerance. By default it follows the dtype, as in `verify`.
        atol: The absolute tolerance. By default it follows the size of the values.

    Returns:
        A function `fails(candidate, args) -> bool`, to pass to `minify`.

    Raises:
        InputError: `backend` is neither a function nor a known name.
    """
    return DiffersFromEager(backend, Tolerance(rtol, atol))


@dataclass
class BackendPredicate:
    """The base of the ready predicates. `minify` and the repro writer read its fields.

    Attributes:
        remark: Why the last candidate did not fail.
        in_search: Whether `minify` is using it. Its first candidate is then the subject.
    """

    backend: Backend
    remark: str = field(default="", init=False)
    in_search: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        if not callable(self.backend) and self.backend not in torch.compiler.list_backends(()):
            raise (InputError if isinstance(self.backend, str) else InputTypeError)(
                "backend must be a function (candidate, args) -> callable, or a name in "
                f"torch.compiler.list_backends(), but got {self.backend!r}"
            )

    def for_one_search(self) -> Self:
        """A copy that has forgotten the failure of any earlier subject."""
        return replace(self, in_search=True)

    def _run(self, candidate: Candidate, args: tuple[Any, ...]) -> Any:
        return run_backend(self.backend, candidate, args)


@stored
@dataclass
class RaisesSameError(BackendPredicate):
    pattern: re.Pattern[str] | None
    _first: ErrorGist | None = field(default=None, init=False)

    def __call__(self, candidate: Candidate, args: tuple[Any, ...]) -> bool:
        _, failure = outcome(self._run, candidate, args)
        if failure is None:
            self.remark = "the back end raised nothing"
            return False
        if self.pattern is not None:
            self.remark = f"the error does not match: {clipped(failure.text, 500)}"
            return self.pattern.search(failure.text) is not None
        self._first = self._first or failure
        return failure == self._first

    def is_described_by(self, text: str) -> bool:
        """Whether these printed exceptions would count as the failure."""
        if self.pattern is not None:
            return self.pattern.search(text) is not None
        return self._first is not None and self._first.is_described_by(text)


@stored
@dataclass
class DiffersFromEager(BackendPredicate):
    tolerance: Tolerance
    first: Symptom | None = field(default=None, init=False)

    def __call__(self, candidate: Candidate, args: tuple[Any, ...]) -> bool:
        expected, failure = outcome(_eager_leaves, candidate, args)
        if failure is not None:
            self.remark = f"the graph itself raised {failure.summary}"
            return False
        undefined = _uninitialized(candidate, args)
        defined = [at for at in range(len(expected)) if at not in undefined]
        actual, failure = outcome(self._run, candidate, args)
        if failure is not None:
            self.remark = f"use raises_same_error, as the back end raised {failure.summary}"
            return False
        self.remark = "the back end agrees with eager; a smaller rtol and atol may show more"
        got = _leaves(actual, args)
        if len(got) == len(expected):
            got = list(map(from_numpy, got, expected))
            got, expected = ([each[at] for at in defined] for each in (got, expected))
        found = symptoms_of(got, expected, self.tolerance)
        if found and self.in_search:
            self.first = self.first or found[0]
            return self.first.is_among(found)
        return bool(found)


def run_backend(backend: Backend, candidate: Candidate, args: tuple[Any, ...]) -> Any:
    """Have a back end compile a graph, and return the result of calling that with `args`."""
    if not isinstance(backend, str):
        return backend(candidate, args)(*args)
    # Compiling the module itself would count every candidate against one recompile limit.
    forward = _module(candidate).forward
    dynamic = is_dynamic(candidate)
    return torch.compile(forward, backend=backend, dynamic=dynamic, fullgraph=True)(*args)


def is_dynamic(candidate: Candidate) -> bool:
    """Whether the size of any input is symbolic."""
    return any(map(shape_symbols, placeholders(graph_module_of(candidate).graph)))


def _eager_leaves(
    candidate: Candidate, args: tuple[Any, ...], fill: int | None = None
) -> list[Any]:
    """The flat results and arguments after an eager call on copies.

    Args:
        fill: A value with which to fill the memory that `torch.empty` and its like return.
    """

    def filling(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        result = op(*args, **kwargs)
        return result.fill_(fill) if allocates(op) and result.layout is torch.strided else result

    copier = Copier()
    module, own = _module(_copy(candidate, copier)), copier(args)
    with restoring_globals(), nullcontext() if fill is None else intercepting(filling):
        return _leaves(module.forward(*own), own)


def _uninitialized(candidate: Candidate, args: tuple[Any, ...]) -> set[int]:
    """The positions of the leaves that depend on unwritten memory, which cannot be compared."""
    if not any(allocates(node.target) for node in all_nodes(graph_module_of(candidate))):
        return set()
    zeros, ones = (outcome(_eager_leaves, candidate, args, fill)[0] or [] for fill in (0, 1))
    pairs = enumerate(zip(zeros, ones, strict=False))
    return {at for at, (first, second) in pairs if compare(first, second, EXACT)}


def allocates(target: object) -> bool:
    """Whether this op, function or method returns memory that it has not written."""
    return str(getattr(target, "__name__", target)).partition(".")[0] in _ALLOCATING


def _copy(candidate: Candidate, copier: Copier) -> Any:
    if isinstance(candidate, GraphModule):
        return copier(candidate)
    program = copy_program(candidate)
    for state in (program.state_dict, program.constants):
        state.update(copier(dict(state)))
    return program


def _module(candidate: Candidate) -> Any:
    if isinstance(candidate, ExportedProgram):
        return candidate.module(check_guards=False)
    return candidate


def _leaves(results: Any, args: Sequence[Any]) -> list[Any]:
    """The results and arguments as one flat list, since a back end may use other containers."""
    leaves: list[Any] = pytree.tree_leaves((results, args))
    return leaves
