"""The signature of anything with a `forward`, and binding a call to it."""

from __future__ import annotations

import inspect
import keyword
import unicodedata
from collections.abc import Mapping, Sequence
from inspect import Parameter, Signature
from typing import Any

import torch
from torch.export import ExportedProgram

from exportkit._errors import (
    InputError,
    InputTypeError,
    UnsupportedError,
    UnsupportedTypeError,
    Violation,
    require_type,
)
from exportkit._pytree.binding import Binding
from exportkit._torch.modules import uncompiled

POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_NAMED = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)


def forward_signature(module: torch.nn.Module | ExportedProgram) -> Signature:
    """The parameters that a module or program is called with, without `self`.

    Examples:
        >>> program = torch.export.export(torch.nn.Linear(2, 2), (torch.ones(2),))
        >>> ek.forward_signature(program)
        <Signature (input)>

    Args:
        module: An `nn.Module` (compiled, traced and scripted ones included), a `GraphModule` or
            an `ExportedProgram`. A program has one parameter for each argument that it was
            exported with, and those that were given by keyword are keyword-only.

    Returns:
        The signature. It has annotations only if `forward` is a Python function that has them.

    Raises:
        UnsupportedError: `module` has no `forward`, or a program has a keyword that is not a valid
            parameter name.
        TypeError: `module` is none of these. The error is also an `UnsupportedError`.
    """
    if isinstance(module, ExportedProgram):
        return _program_signature(module)
    require_type("module", module, torch.nn.Module, ExportedProgram, error=UnsupportedTypeError)
    module = uncompiled(module)
    if isinstance(module, torch.fx.GraphModule):
        _ = module.code  # A lazy GraphModule generates its forward only now.
    forward = getattr(module, "forward", None)
    if isinstance(forward, torch.ScriptMethod):
        return _script_signature(forward)
    if forward is None or getattr(forward, "__func__", None) is torch.nn.Module.forward:
        raise UnsupportedError(f"{type(module).__name__} has no forward; pass a module that has")
    return inspect.signature(forward)


def bind_inputs(
    module: torch.nn.Module | ExportedProgram,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Match the arguments of a call to the parameters of `forward`, as Python does.

    Examples:
        >>> class Model(torch.nn.Module):
        ...     def forward(self, x, *rest, scale=1, **options): ...
        >>> ek.bind_inputs(Model(), (1, 2), {"mode": "fast"})
        {'x': 1, 'rest': (2,), 'options': {'mode': 'fast'}}

    Args:
        module: Anything that `forward_signature` takes.
        args: The positional arguments, as a tuple or list.
        kwargs: The keyword arguments.

    Returns:
        The value of each parameter by name, in the order of the signature. As in
        `inspect.BoundArguments.arguments`, a parameter that gets no argument is left out.

    Raises:
        InputError: Arguments are missing, given twice or unknown. It names each of them.
        UnsupportedError: `forward_signature` refuses `module`.
        TypeError: `module`, `args` or `kwargs` has the wrong type.
    """
    return bind(forward_signature(module), *as_call(args, kwargs))


def as_call(args: Any, kwargs: object) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Check the `args` and `kwargs` that a user passed, and return a plain tuple and dict."""
    advice = "write (x,) for one argument, and give keyword arguments as kwargs"
    require_type("args", args, tuple, list, advice=advice, error=InputTypeError)
    kwargs = {} if kwargs is None else kwargs
    if not isinstance(kwargs, Mapping) or not all(isinstance(key, str) for key in kwargs):
        raise InputTypeError("kwargs must be a mapping whose keys are strings")
    return tuple(args), dict(kwargs)


def bind(signature: Signature, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """`signature.bind(...).arguments`, with an error that names every problem."""
    if violations := _violations(signature, args, kwargs):
        problems = "".join(f"\n  {violation}" for violation in violations)
        raise InputError(
            f"the arguments do not fit forward{_without_annotations(signature)}{problems}",
            violations,
        )
    # Before Python 3.13, `bind` may refuse a keyword for `**kwargs` that has the name of a
    # positional-only parameter. So it gets only the keywords that name a parameter.
    named = {name: kwargs[name] for name in names_of_kind(signature, *_NAMED) if name in kwargs}
    bound = dict(signature.bind(*args, **named).arguments)
    if rest := {key: value for key, value in kwargs.items() if key not in named}:
        (name,) = names_of_kind(signature, Parameter.VAR_KEYWORD)
        bound[name] = rest
    return bound


def names_by_position(signature: Signature, count: int) -> list[str]:
    """The names of so many positional arguments. Those in `*args` are `args_0` and so on."""
    names = names_of_kind(signature, *POSITIONAL)[:count]
    for rest in names_of_kind(signature, Parameter.VAR_POSITIONAL):
        names += [f"{rest}_{index}" for index in range(count - len(names))]
    return names


def names_of_kind(signature: Signature, *kinds: object) -> list[str]:
    return [name for name, parameter in signature.parameters.items() if parameter.kind in kinds]


def is_parameter_name(name: str) -> bool:
    """Whether source code can declare a parameter that gets exactly this name."""
    reserved = keyword.iskeyword(name) or name == "__debug__"
    return name.isidentifier() and not reserved and unicodedata.is_normalized("NFKC", name)


def _violations(
    signature: Signature, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> list[Violation]:
    positional, named = names_of_kind(signature, *POSITIONAL), names_of_kind(signature, *_NAMED)
    known = names_of_kind(signature, *POSITIONAL, *_NAMED)
    binding = Binding()
    if not names_of_kind(signature, Parameter.VAR_POSITIONAL):
        for index in range(len(positional), len(args)):
            message = f"unexpected argument; at most {len(positional)} can be given by position"
            binding.add_problem(f"args[{index}]", len(positional), len(args), message)
    given = list(zip(positional, args, strict=False))
    takes_any_keyword = bool(names_of_kind(signature, Parameter.VAR_KEYWORD))
    for key, value in kwargs.items():
        if key in named or not (takes_any_keyword or key in positional):
            given.append((key, value))
        elif not takes_any_keyword:
            binding.add_problem(key, "position", "keyword", "can only be given by position")
    required = (name for name in known if signature.parameters[name].default is Parameter.empty)
    binding.match(given, known, required)
    return binding.problems


def _without_annotations(signature: Signature) -> Signature:
    """The signature without annotations, which run to many lines in real models."""
    return Signature([p.replace(annotation=p.empty) for p in signature.parameters.values()])


def _script_signature(method: Any) -> Signature:
    return Signature(
        [
            Parameter(
                argument.name,
                Parameter.KEYWORD_ONLY if argument.kwarg_only else Parameter.POSITIONAL_OR_KEYWORD,
                default=argument.default_value if argument.has_default_value() else Parameter.empty,
            )
            for argument in method.schema.arguments[1:]
        ]
    )


def _program_signature(program: ExportedProgram) -> Signature:
    args, kwargs = program.call_spec.in_spec.children()
    recorded = program.module_call_graph[0].signature
    names = recorded.forward_arg_names if recorded else None
    names = names or [f"arg_{index}" for index in range(args.num_children)]
    positional = names[: args.num_children]
    for key in kwargs.context:
        if key in positional or not is_parameter_name(key):
            raise UnsupportedError(
                f"the program's keyword {key!r} cannot be a parameter name; export it with "
                "exportkit.export, which renames it"
            )
    return Signature(
        [Parameter(name, Parameter.POSITIONAL_OR_KEYWORD) for name in positional]
        + [Parameter(name, Parameter.KEYWORD_ONLY) for name in kwargs.context]
    )
