"""`observe`, and the record that it gives."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from inspect import Parameter
from typing import Any

import torch
from torch.export import ExportedProgram

from exportkit._errors import InputError, UnsupportedTypeError, UnsupportedValueError, require_type
from exportkit._export.api import export
from exportkit._export.examples import independent_copy
from exportkit._export.shape_strings import names_in
from exportkit._observe.check import fit_to_calls_
from exportkit._observe.hooks import Hooks
from exportkit._observe.record import Recorder
from exportkit._observe.unify import UnifiedCalls
from exportkit._pytree.signatures import POSITIONAL, names_of_kind
from exportkit._text import counted
from exportkit._torch.trees.pytree import pytree


def observe(
    model: torch.nn.Module, *, max_calls: int = 16, max_bytes: int = 2**30
) -> AbstractContextManager[Observed]:
    """Record the calls of a model, to export one program that takes them all.

    Examples:
        >>> model = torch.nn.Linear(8, 2)
        >>> with ek.observe(model) as seen:
        ...     for rows in (3, 5):
        ...         _ = model(torch.randn(rows, 8))
        >>> seen.dynamic_shapes
        {'input': 'batch _'}
        >>> seen.export().module()(torch.randn(7, 8)).shape
        torch.Size([7, 2])

    The calls give their usual results, and the model ends as it began. A call that raises is not
    kept, and a direct call of `forward` is not seen. The model has hooks inside the block, so it
    cannot be pickled there. A copy that is made there is not observed.

    Args:
        model: The module whose calls to record.
        max_calls: The most calls whose inputs are copied. Of later calls only the shapes are kept,
            for up to 1,000 different ones.
        max_bytes: The most memory that those copies take.

    Returns:
        A context manager that gives an `Observed`.

    Raises:
        TypeError: `model` is no `nn.Module`, or a limit is no int.
        ValueError: A limit is not positive.
    """
    require_type("model", model, torch.nn.Module, error=UnsupportedTypeError)
    for name, limit in {"max_calls": max_calls, "max_bytes": max_bytes}.items():
        require_type(name, limit, int)
        if limit < 1:
            raise UnsupportedValueError(f"{name} must be at least 1, but got {limit}")
    return _observing(model, Recorder(inspect.signature(model.forward), max_calls, max_bytes))


@contextmanager
def _observing(model: torch.nn.Module, recorder: Recorder) -> Iterator[Observed]:
    hooks = Hooks(recorder)
    with hooks.on(model):
        yield Observed(model, recorder, hooks)


class Observed:
    """The calls that `observe` has seen, and what follows from them."""

    def __init__(self, _model: torch.nn.Module, _recorder: Recorder, _hooks: Hooks, /) -> None:
        self._model, self._recorder, self._hooks = _model, _recorder, _hooks
        self._latest: UnifiedCalls | None = None
        self._signature = inspect.signature(_model.forward)

    @property
    def calls(self) -> tuple[tuple[tuple[Any, ...], dict[str, Any]], ...]:
        """A copy of `(args, kwargs)` as they were before each call whose inputs were kept."""
        return tuple(independent_copy(x.call) for x in self._recorder.seen if x.has_values)

    @property
    def dynamic_shapes(self) -> dict[str, Any]:
        """The shape of each argument in which something varied, in the form that `export` takes.

        Raises:
            InputError: There was no call, or the calls cannot be those of one program.
        """
        return self._shapes(self._unified())

    def export(self, **options: Any) -> ExportedProgram:
        """Export the model, and check the program against every call that was kept.

        An axis that never varied is fixed. A dim may be as small as 1, or 0 if a call had that.
        Where a call left out a mask or gave an empty cache, `checked_module` and `bind` take that
        too, and fill in the tensors.

        Args:
            **options: As for `export`. The entries of `dynamic_shapes` and `dims` replace those
                that were inferred for the same names.

        Returns:
            A stock `ExportedProgram`.

        Raises:
            InputError: There was no call, the calls cannot be those of one program, or the program
                refuses one of them or differs from the model on it.
        """
        unified = self._unified()
        if not unified.example.has_values:
            raise InputError(
                f"call {unified.example.number} has inputs that the others lack, but they were "
                "not kept; observe with a larger max_calls or max_bytes"
            )
        given = {name: options.pop(name, None) or {} for name in ("dynamic_shapes", "dims")}
        for name, value in given.items():
            require_type(name, value, Mapping)
        shapes = self._shapes(unified) | dict(given["dynamic_shapes"])
        used = names_in(pytree.tree_leaves(shapes))
        dims = {name: limits for name, limits in unified.dims.items() if name in used}
        args, kwargs = unified.example.call
        options |= {"dynamic_shapes": shapes, "dims": dims | dict(given["dims"])}
        with self._hooks.paused():  # Both steps may run the model.
            program = export(self._model, args, kwargs | unified.extra, **options)
            fit_to_calls_(program, self._model, unified)
        return program

    def _unified(self) -> UnifiedCalls:
        for problem in self._recorder.problems.values():
            raise problem
        if not (calls := self._recorder.seen):
            raise InputError(
                "no call of the model was seen; inside the block, call the model itself, and not "
                "its forward"
            )
        if self._latest is None or self._latest.calls is not calls:
            self._latest = UnifiedCalls(calls, self._signature)
        return self._latest

    def _shapes(self, unified: UnifiedCalls) -> dict[str, Any]:
        shapes = {name: unified.shapes_of(name) for name in unified.example.arguments}
        args, _ = unified.example.call
        named = len(names_of_kind(self._signature, *POSITIONAL))
        for rest in names_of_kind(self._signature, Parameter.VAR_POSITIONAL):
            members = [shapes.pop(name) for name in list(shapes)[named : len(args)]]
            shapes[rest] = members if any(members) else None
        return {name: shape for name, shape in shapes.items() if shape is not None}

    def __repr__(self) -> str:
        return f"<Observed: {counted(self._recorder.count, 'call')}>"
