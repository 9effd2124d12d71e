"""From the arguments of `export` to a trace by torch, which `draft_export` shares."""

from __future__ import annotations

import contextlib
import enum
import inspect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import AdditionalInputs, ShapesCollection

from exportkit._errors import (
    InputError,
    InputTypeError,
    UnknownResultError,
    UnsupportedTypeError,
    require_type,
)
from exportkit._export.declared import DeclaredSizes
from exportkit._export.dynamic_shapes import shapes_by_parameter
from exportkit._export.examples import (
    foreign_objects,
    independent_copy,
    is_transposed,
    refuse_unregistered,
    resized,
)
from exportkit._export.flat_call import FlatCall
from exportkit._pytree.ignored import Ignored, refuse_use
from exportkit._pytree.signatures import as_call, bind
from exportkit._tensors.restore import unharmed_by_tracing
from exportkit._torch.shapes.symbols import is_shapes_spec
from exportkit._torch.tracing.buffers import with_lazy_buffers
from exportkit._torch.tracing.enums import enums_beside_dynamic_shapes
from exportkit._torch.tracing.older import require_traceable
from exportkit._torch.tracing.options import RecordingContiguous, size_oblivious
from exportkit._torch.tracing.recurrent import keep_lengths_dynamic
from exportkit._torch.trees.pytree import pytree


@dataclass(frozen=True)
class Approach:
    """One way to put a call to torch. `export` tries another if the first does not work.

    Attributes:
        as_they_lie: Whether the examples keep the order of their axes in memory. Otherwise
            they are contiguous, so that the program suits ordinary tensors.
        loose: Whether the model may put conditions on the `open_names` of `DeclaredSizes`.
        oblivious: Whether torch assumes nothing about sizes. Otherwise it assumes that each is at
            least 2, and smaller examples are enlarged.
    """

    as_they_lie: bool = False
    loose: bool = False
    oblivious: bool = False


@dataclass(frozen=True)
class PreparedCall:
    """The arguments for `torch.export.export`.

    Attributes:
        dynamic_shapes: None, a dict with an entry for every parameter, or the user's `ShapesSpec`.
    """

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    dynamic_shapes: Any


class ExportRequest:
    """The checked arguments of `export`. Making it raises `InputError` if they do not fit.

    Attributes:
        signature: The signature of the model's own `forward`.
        flat: The names under which the arguments are traced, if `is_renamed`.
        transposed: The indices of the leaves that are neither contiguous nor channels-last.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        args: Sequence[Any],
        kwargs: Mapping[str, Any] | None,
        dynamic_shapes: Any,
        dims: Mapping[str, Any] | None,
    ) -> None:
        advice = "call it from a forward"
        require_type("model", model, torch.nn.Module, advice=advice, error=UnsupportedTypeError)
        self.model, self.signature = model, inspect.signature(model.forward)
        self.args, self.kwargs = args, kwargs = as_call(args, kwargs)
        self.arguments = bind(self.signature, args, kwargs)
        refuse_unregistered(self.arguments)
        if isinstance(dynamic_shapes, AdditionalInputs | ShapesCollection):
            # These look tensors up by identity, so they must see the user's own examples.
            builder: Any = dynamic_shapes
            dynamic_shapes = builder.dynamic_shapes(model, args, kwargs)
        self._declaration = dynamic_shapes, dims
        self.flat = flat = FlatCall.of(self.signature, args, kwargs)
        self.is_renamed = flat.is_needed and not is_shapes_spec(dynamic_shapes)
        self._shapes, leaves = dynamic_shapes or None, {}
        if dynamic_shapes and not is_shapes_spec(dynamic_shapes):
            require_type("dynamic_shapes", dynamic_shapes, Mapping, Sequence, error=InputTypeError)
            shapes, found = shapes_by_parameter(dynamic_shapes, self.signature, self.arguments)
            self._shapes = flat.flatten(self.signature, shapes) if self.is_renamed else shapes
            leaves = dict(zip(self._leaf_numbers(), found, strict=True))
        self.declared = DeclaredSizes(leaves, dims)
        examples = enumerate(pytree.tree_leaves((args, kwargs)))
        self.transposed = [index for index, leaf in examples if is_transposed(leaf)]

    def with_example(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> ExportRequest:
        """The request for the same model and dynamic shapes, with other arguments."""
        return ExportRequest(self.model, args, kwargs, *self._declaration)

    def _leaf_numbers(self) -> list[int]:
        """For each leaf in the order of the parameters, its index in `(args, kwargs)`."""
        spans, start = [], 0
        for value in (*self.args, *self.kwargs.values()):
            spans.append(range(start, start + len(pytree.tree_leaves(value))))
            start = spans[-1].stop
        keywords = dict(zip(self.kwargs, spans[len(self.args) :], strict=True))
        bound = bind(self.signature, tuple(spans[: len(self.args)]), keywords)
        return [index for span in pytree.tree_leaves(bound) for index in span]

    @contextlib.contextmanager
    def prepared(self, approach: Approach) -> Iterator[PreparedCall]:
        """The call as torch takes it. Trace inside the block, where `forward` may be another."""
        example = (self.args, self.kwargs)
        leaves, structure = pytree.tree_flatten(example)
        if not approach.oblivious and (larger := self.declared.enlarged()):
            sizes = {(size.leaf, size.axis): value for size, value in larger.items()}
            example = structure.unflatten(resized(leaves, sizes))
        args, kwargs = independent_copy(example, as_they_lie=approach.as_they_lie)
        shapes = self.declared.for_torch(self._shapes, self._loose(approach))
        try:
            with contextlib.ExitStack() as stack:
                if self.is_renamed:
                    stack.enter_context(self.flat.presented_by(self.model))
                    kwargs = self.flat.rename(kwargs)
                yield PreparedCall(args, kwargs, shapes)
        except Exception as error:
            for cls, problem in foreign_objects(self.arguments):
                if f"Unsupported input type {cls}" in str(error):
                    raise InputError(problem) from None
            if shapes and isinstance(error, AssertionError) and any(map(_is_module, leaves)):
                raise InputError(
                    "torch takes no dynamic_shapes where an input is a module; make that module a "
                    "submodule of the model"
                ) from error
            raise

    @contextlib.contextmanager
    def tracing(self, call: PreparedCall, approach: Approach, strict: bool) -> Iterator[None]:
        """Put this around each trace. It leaves the model as it was."""
        leaves = pytree.tree_leaves((call.args, call.kwargs))
        ties = self.declared.ties(self._loose(approach))
        require_traceable(leaves, strict_formulas=strict and bool(ties))
        with contextlib.ExitStack() as stack:
            stack.enter_context(unharmed_by_tracing(self.model, leaves))
            if ties:

                def tie(_: Any, args: Any, kwargs: Any) -> None:
                    self.declared.tie(ties, pytree.tree_leaves((args, kwargs), _is_module))

                hook = self.model.register_forward_pre_hook(tie, prepend=True, with_kwargs=True)
                stack.enter_context(hook)
            if any(isinstance(leaf, enum.Enum) for leaf in leaves):
                stack.enter_context(enums_beside_dynamic_shapes())
            if approach.oblivious:
                stack.enter_context(size_oblivious())
            if not strict:
                keep_lengths_dynamic(self.model)
                stack.enter_context(with_lazy_buffers(self.model))
                if self.transposed:
                    stack.enter_context(RecordingContiguous())
                stack.enter_context(_explaining_results(self.model))
            yield

    def _loose(self, approach: Approach) -> frozenset[str]:
        return self.declared.open_names if approach.loose else frozenset()


@contextlib.contextmanager
def _explaining_results(model: torch.nn.Module) -> Iterator[None]:
    """Add the path and the way out to torch's refusal of an object in the result."""
    results: list[Any] = []
    try:
        with model.register_forward_hook(lambda _, args, result: results.append(result)):
            yield
    except RuntimeError as error:
        for leaf in pytree.tree_leaves(results):
            if isinstance(leaf, Ignored):
                refuse_use(leaf)
        for cls, problem in foreign_objects({"output": results[-1]} if results else {}):
            if f"Found {cls} in output" in str(error):
                raise UnknownResultError(problem) from None
        raise


def _is_module(value: object) -> bool:
    return isinstance(value, torch.nn.Module)
