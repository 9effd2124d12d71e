"""`export`, and its steps after torch's trace, which `draft_export` shares."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.export import AdditionalInputs, ExportedProgram

from exportkit._errors import ExportKitError, UnsupportedError
from exportkit._export.constants import (
    note_defaults_,
    store_enums_in_note_,
    store_strings_in_structure_,
)
from exportkit._export.prepare import Approach, ExportRequest
from exportkit._export.repairs import repair_nodes_
from exportkit._export.small_sizes import SmallSizes
from exportkit._formats.notes import DIM_NAMES
from exportkit._graph.calls import aten_name
from exportkit._graph.effects.memory import Memory
from exportkit._program.arguments import repair_arguments_
from exportkit._program.leaks import refuse_leaked_constants
from exportkit._program.naming import name_placeholders_
from exportkit._program.notes import add_note_
from exportkit._program.parameters import record_positional_names_
from exportkit._program.state.lookup import user_inputs
from exportkit._torch.shapes.declared_dims import is_dim_violation
from exportkit._torch.spellings import BY_ADDRESS, VIEW_OR_COPY
from exportkit._torch.tracing.options import SizeTest, noting_size_tests

Range = int | tuple[int | None, int | None]


def export(
    model: torch.nn.Module,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    dims: Mapping[str, Range] | None = None,
    **torch_options: Any,
) -> ExportedProgram:
    """Call `torch.export.export`, and get a program that is right for ordinary inputs.

    Examples:
        >>> class Net(torch.nn.Module):
        ...     def forward(self, gain, loss):
        ...         return gain - loss
        >>> x, shapes = torch.ones(3), {"gain": "n", "loss": "n"}
        >>> program = ek.export(Net(), (x, x), dynamic_shapes=shapes, dims={"n": (1, 64)})
        >>> program.module()(torch.tensor([9.0, 5.0]), torch.tensor([2.0, 1.0]))
        tensor([7., 4.])

    The model is traced on copies of the examples, so it does not matter if they are views or
    share memory, and it is left as it was. The names of dims and the order of the parameters are
    stored in the program, and its placeholders are named by `name_placeholders_`.

    If the trace may be wrong where a dim is 0 or 1, the model is also run at that size. The program
    refuses a size at which the two differ.

    Args:
        model: The module to export.
        args: Example positional arguments.
        kwargs: Example keyword arguments.
        dynamic_shapes: Any form that torch takes. Besides, a string such as `"batch _ past+seq"`
            gives the shape of every tensor under its argument, a registered class may be addressed
            by a dict of field names or by an instance, and `**kwargs` flat or nested. Whatever is
            left out is static.
        dims: The range of some of the names in those strings: `(min, max)` with both ends included
            and None for an open end, or one int.
        **torch_options: Passed on to `torch.export.export`, such as `strict`.

    Returns:
        A stock `ExportedProgram`.

    Raises:
        InputError: The examples do not fit `forward`, or `dynamic_shapes` does not fit them.
        UnsupportedError: `model` is no `nn.Module`, returns an object that no program can, uses an
            ignored field, or takes a special path at a size of 0 or 1 that the example has.
        Exception: torch's own error, if it cannot trace the model for the declared sizes.
    """
    request = ExportRequest(model, args, kwargs, dynamic_shapes, dims)
    traced = _best_trace(request, torch_options)
    refuse_leaked_constants(traced.program)
    if traced.small.example_is_refused():
        raise UnsupportedError(
            "the model takes another path where a dynamic size is 0 or 1, as it is in the example; "
            "make that size static, or give a larger example"
        )
    traced.small.widen_ranges_()
    traced.small.try_out_(traced.tests)
    finish_export_(traced.program, request, traced.small.names())
    if isinstance(dynamic_shapes, AdditionalInputs):
        dynamic_shapes.verify(traced.program)
    return traced.program


@dataclass(frozen=True)
class _Traced:
    """A program as torch gave it.

    Attributes:
        tests: The comparisons of sizes that the model made. They are not known in a strict export,
            because Dynamo reads the model's code and does not run it.
    """

    program: ExportedProgram
    small: SmallSizes
    tests: set[SizeTest] | None


def _best_trace(request: ExportRequest, options: Mapping[str, Any]) -> _Traced:
    """Trace in the usual way, and in other ways for as long as one of them may help."""
    approach: Approach | None = Approach()
    errors: list[Exception] = []
    traced, tried = None, set()
    while approach is not None:
        tried.add(approach)
        error = None
        try:
            result = _trace(request, approach, options)
        except ExportKitError:
            raise
        except Exception as raised:
            errors.append(error := raised)
        else:
            if not approach.as_they_lie and _depends_on_strides(result.program, request.transposed):
                approach = replace(approach, as_they_lie=True)
                continue
            if not result.small.are_refused():
                return result
            traced = result if traced is None or traced.small.example_is_refused() else traced
        others = other_approaches(request, approach, error is None or is_dim_violation(error))
        # Loose dims would refuse the same small sizes.
        others = others if error else [each for each in others if each.oblivious]
        approach = next((each for each in others if each not in tried), None)
    if traced is None:
        raise errors[0]
    return traced


def other_approaches(request: ExportRequest, last: Approach, is_about_dims: bool) -> list[Approach]:
    """What may help after a trace that failed, or that did not hold for all declared sizes."""
    declared, found = request.declared, []
    if declared.asks_for_one and (is_about_dims or declared.enlarged()):
        found.append(replace(last, oblivious=True))
    if declared.open_names and is_about_dims:
        found.insert(0, replace(last, loose=True, oblivious=False))
    if not is_about_dims and request.transposed:
        found.append(replace(last, as_they_lie=True, oblivious=False))
    return found


def _depends_on_strides(program: ExportedProgram, leaves: list[int]) -> bool:
    """Whether the graph could give other results if these inputs had other strides."""
    if not leaves:
        return False
    memory = Memory(program.graph)
    inputs = list(user_inputs(program.graph, program.graph_signature))
    blocks = {block for index in leaves for block in memory.blocks(inputs[index])}
    return any(
        aten_name(node) in BY_ADDRESS
        or (aten_name(node) in VIEW_OR_COPY and memory.is_written(node))
        for node in program.graph.nodes
        if node.all_input_nodes and not blocks.isdisjoint(memory.blocks(node.all_input_nodes[0]))
    )


def _trace(request: ExportRequest, approach: Approach, options: Mapping[str, Any]) -> _Traced:
    strict = bool(options.get("strict"))
    with (
        request.prepared(approach) as call,
        request.tracing(call, approach, strict),
        noting_size_tests(bool(request.declared.sizes) and not strict) as tests,
    ):
        program = torch.export.export(
            request.model, call.args, call.kwargs, dynamic_shapes=call.dynamic_shapes, **options
        )
    return _Traced(program, SmallSizes(program, request), None if strict else tests)


def finish_export_(
    program: ExportedProgram, request: ExportRequest, dim_names: dict[str, str]
) -> None:
    """Add our notes to a program that torch has just traced, and repair its names and nodes."""
    if dim_names:
        add_note_(program, DIM_NAMES, dim_names)
    record_positional_names_(program, request.signature)
    store_enums_in_note_(program)
    store_strings_in_structure_(program)
    repair_arguments_(program, request.flat.model_names if request.is_renamed else ())
    name_placeholders_(program)
    repair_nodes_(program)
    values = (*request.args, *request.kwargs.values())
    given = list(zip(request.flat.model_names, values, strict=True))
    note_defaults_(program, request.signature, given)
