"""`export`, and its steps before and after torch's trace, which `draft_export` shares."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import AdditionalInputs, ExportedProgram, ShapesCollection

from exportkit._errors import InputTypeError, UnsupportedTypeError, require_type
from exportkit._export.dynamic_shapes import shapes_by_parameter
from exportkit._export.examples import independent_copy, refuse_unregistered
from exportkit._export.flat_call import FlatCall
from exportkit._export.repairs import repair_nodes_
from exportkit._program.arguments import repair_arguments_
from exportkit._program.dims import record_dim_names_
from exportkit._program.naming import name_placeholders_
from exportkit._program.parameters import record_positional_names_
from exportkit._pytree.signatures import as_call, bind
from exportkit._torch.shapes.symbols import is_shapes_spec


def export(
    model: torch.nn.Module,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    **torch_options: Any,
) -> ExportedProgram:
    """Call `torch.export.export`, and get a program that is right for ordinary inputs.

    Examples:
        >>> class Net(torch.nn.Module):
        ...     def forward(self, gain, loss):
        ...         return gain - loss
        >>> x, n = torch.ones(3), torch.export.Dim("n")
        >>> program = ek.export(Net(), (x, x), dynamic_shapes={"gain": {0: n}, "loss": {0: n}})
        >>> program.module()(torch.tensor([9.0, 5.0]), torch.tensor([2.0, 1.0]))
        tensor([7., 4.])

    The model is traced on copies of the examples, so it does not matter if they are views or
    share memory. The names of `Dim`s and the order of the parameters are stored in the program,
    and its placeholders are named by `name_placeholders_`.

    Args:
        model: The module to export.
        args: Example positional arguments.
        kwargs: Example keyword arguments.
        dynamic_shapes: Any form that torch takes. Besides, a dataclass may be addressed by a dict
            of field names or by an instance, and `**kwargs` flat or nested. Whatever is left
            out is static.
        **torch_options: Passed on to `torch.export.export`, such as `strict`.

    Returns:
        A stock `ExportedProgram`.

    Raises:
        InputError: The examples do not fit `forward`, or `dynamic_shapes` does not fit them.
        UnsupportedError: `model` is no `nn.Module`.
    """
    with prepare_call(model, args, kwargs, dynamic_shapes) as call:
        program = torch.export.export(
            model, call.args, call.kwargs, dynamic_shapes=call.dynamic_shapes, **torch_options
        )
    finish_export_(program, call)
    if isinstance(dynamic_shapes, AdditionalInputs):
        dynamic_shapes.verify(program)
    return program


@dataclass(frozen=True)
class PreparedCall:
    """The arguments for `torch.export.export`, and what `finish_export_` must know of the model.

    Attributes:
        dynamic_shapes: None, a dict with an entry for every parameter, or the user's `ShapesSpec`.
        signature: The signature of the model's own `forward`.
        names: The model's name for each argument, if they are traced under other names.
    """

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    dynamic_shapes: Any
    signature: inspect.Signature
    names: Sequence[str] = ()


@contextlib.contextmanager
def prepare_call(
    model: torch.nn.Module,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None,
    dynamic_shapes: Any,
) -> Iterator[PreparedCall]:
    """Check the arguments of `export`, and convert them to what torch takes.

    Trace inside the block, because the model may have another `forward` until the block ends.
    """
    require_type(
        "model", model, torch.nn.Module, advice="call it from a forward", error=UnsupportedTypeError
    )
    args, kwargs = as_call(args, kwargs)
    signature = inspect.signature(model.forward)
    arguments = bind(signature, args, kwargs)
    refuse_unregistered(arguments)
    if isinstance(dynamic_shapes, AdditionalInputs | ShapesCollection):
        # These look tensors up by identity, so they must see the examples before those are copied.
        builder: Any = dynamic_shapes
        dynamic_shapes = builder.dynamic_shapes(model, args, kwargs)
    elif dynamic_shapes and not is_shapes_spec(dynamic_shapes):
        require_type("dynamic_shapes", dynamic_shapes, Mapping, Sequence, error=InputTypeError)
    args, kwargs = independent_copy((args, kwargs))
    if is_shapes_spec(dynamic_shapes):
        yield PreparedCall(args, kwargs, dynamic_shapes, signature)
        return
    shapes = shapes_by_parameter(dynamic_shapes, signature, arguments) if dynamic_shapes else None
    flat = FlatCall.of(signature, args, kwargs)
    if not flat.is_needed:
        yield PreparedCall(args, kwargs, shapes, signature)
        return
    shapes = shapes and flat.flatten(signature, shapes)
    with flat.presented_by(model):
        yield PreparedCall(args, flat.rename(kwargs), shapes, signature, flat.model_names)


def finish_export_(program: ExportedProgram, call: PreparedCall) -> None:
    """Add our notes to a program that torch has just traced, and repair its names and nodes."""
    record_dim_names_(program)
    record_positional_names_(program, call.signature)
    repair_arguments_(program, call.names)
    name_placeholders_(program)
    repair_nodes_(program)
