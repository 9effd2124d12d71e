"""`register_dataclass`, and the checks that keep a failed registration from changing anything."""

from __future__ import annotations

import dataclasses
import inspect
import operator
from collections.abc import Callable, Iterable
from types import NoneType
from typing import Any, TypeVar, overload

import torch

from exportkit._errors import RegistrationError, RegistrationTypeError, require_type
from exportkit._pytree.fields import Fields
from exportkit._pytree.unpickling import allow_unpickling
from exportkit._pytree.unrolled import unroll
from exportkit._text import full_name
from exportkit._torch.patches import mend_guards_for
from exportkit._torch.trees import registry
from exportkit._torch.trees.unpickler import allowed_global

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Options:
    """What a class was registered with. Registering it again is harmless if these are equal."""

    name: str
    static: frozenset[str] = frozenset()
    aliases: frozenset[str] = frozenset()

    def __str__(self) -> str:
        return f"name={self.name!r}, static={sorted(self.static)}, aliases={sorted(self.aliases)}"


_REGISTERED: dict[type, Options] = {}


@overload
def register_dataclass(
    cls: type[T],
    *,
    name: str | None = None,
    static: Iterable[str] = (),
    aliases: Iterable[str] = (),
) -> type[T]: ...


@overload
def register_dataclass(
    cls: None = None,
    *,
    name: str | None = None,
    static: Iterable[str] = (),
    aliases: Iterable[str] = (),
) -> Callable[[type[T]], type[T]]: ...


def register_dataclass(
    cls: type[T] | None = None,
    *,
    name: str | None = None,
    static: Iterable[str] = (),
    aliases: Iterable[str] = (),
) -> type[T] | Callable[[type[T]], type[T]]:
    """Let a dataclass be an input or output of an exported program, and be saved with it.

    Examples:
        >>> from dataclasses import dataclass
        >>> @ek.register_dataclass(static=["scale"])
        ... @dataclass
        ... class Scaled:
        ...     values: torch.Tensor
        ...     scale: float
        >>> class Model(torch.nn.Module):
        ...     def forward(self, x):
        ...         return x.values * x.scale
        >>> program = ek.export(Model(), (Scaled(torch.ones(2), 3.0),))
        >>> program.module()(Scaled(torch.arange(2.0), 3.0))
        tensor([0., 3.])

    Instances are rebuilt field by field, without `__init__` or `__post_init__`. A field that
    holds None, an enum member, or a torch dtype, device, layout or memory format is part of the
    structure, so a program accepts only the value that it was exported with.

    Args:
        cls: The dataclass. Leave it out to get a decorator with these options.
        name: What saved programs call the class. The default is `module.qualname`.
        static: Further fields that are part of the structure.
        aliases: Former values of `name` and of `module.qualname`, for loading old programs.

    Returns:
        `cls` itself, or a decorator if `cls` was left out.

    Raises:
        RegistrationError: `cls` is not a dataclass, a name in `static` is not one of its fields,
            another class has one of its names, or it is already registered with other options.
    """
    require_type("name", name, str, NoneType, error=RegistrationTypeError)
    static_names, former_names = _names("static", static), _names("aliases", aliases)

    def register(cls: type[T]) -> type[T]:
        _check_class(cls)
        (saved_name,) = _names("name", [full_name(cls) if name is None else name])
        options = Options(saved_name, static_names, former_names)
        register_node(cls, _node_functions(cls, static_names), options)
        return cls

    return register if cls is None else register(cls)


def register_node(
    cls: type, functions: registry.NodeFunctions, options: Options, *, replace: bool = False
) -> None:
    """Put a dataclass in every registry, or raise `RegistrationError` and put it in none.

    `replace` gives the behaviour of torch's own function, for `exportkit.compat`. The call then
    overwrites any earlier registration, and `register_dataclass` refuses the class afterwards.
    """
    with registry.LOCK:
        if not replace:
            if _REGISTERED.get(cls) == options:
                return
            _check_unregistered(cls, options)
        for name in (options.name, full_name(cls), *options.aliases):
            _check_name_is_free(name, cls)
        if not replace:  # This can fail on a later torch, so it comes before any other change.
            mend_guards_for([field.name for field in dataclasses.fields(cls)])
        registry.add_node(cls, functions, options.name, options.aliases)
        allow_unpickling(cls, options.aliases)
        if replace:
            _REGISTERED.pop(cls, None)
        else:
            _REGISTERED[cls] = options


def _node_functions(cls: type, static: frozenset[str]) -> registry.NodeFunctions:
    fields = Fields(cls, static)
    if unknown := sorted(static.difference(fields.names)):
        raise RegistrationError(
            f"static names {', '.join(map(repr, unknown))}, but the fields of {cls.__name__} are "
            f"{', '.join(fields.names)}"
        )
    flatten, unflatten = unroll(fields)
    return registry.NodeFunctions(
        flatten,
        unflatten,
        child_names=operator.attrgetter("children"),
        save=operator.methodcaller("saved"),
        load=fields.load,
    )


def _names(option: str, given: Iterable[str]) -> frozenset[str]:
    names = [given] if isinstance(given, str) or not isinstance(given, Iterable) else list(given)
    for name in names:
        if not isinstance(name, str) or not name:
            error = RegistrationError if isinstance(name, str) else RegistrationTypeError
            raise error(f"{option} takes non-empty strings, but got {name!r}")
    return frozenset(names)


def _check_class(cls: type[Any]) -> None:
    advice = "pass the class itself, and options by keyword"
    require_type("cls", cls, type, advice=advice, error=RegistrationTypeError)
    # A subclass that lacks `@dataclass` passes `is_dataclass`, but its new fields would be lost.
    undeclared = "__dataclass_fields__" not in vars(cls) and inspect.get_annotations(cls)
    if undeclared or not dataclasses.is_dataclass(cls):
        raise RegistrationError(
            f"{cls.__name__} is not a dataclass; put @dataclass below @register_dataclass"
        )
    for base in (torch.nn.Module, torch.Tensor, dict, list, tuple, set, BaseException):
        if issubclass(cls, base):
            raise RegistrationError(
                f"{cls.__name__} is also a {base.__name__}, so its fields alone cannot rebuild "
                "it; use a dataclass without that base"
            )


def _check_unregistered(cls: type, options: Options) -> None:
    if cls in _REGISTERED:
        raise RegistrationError(
            f"{cls.__name__} is registered with {_REGISTERED[cls]}, so it cannot also be "
            f"registered with {options}; keep one registration"
        )
    if registry.is_registered(cls):
        raise RegistrationError(
            f"{cls.__name__} is already registered with torch or optree; remove that registration"
        )


def _check_name_is_free(name: str, cls: type) -> None:
    """A class may take a name only from an earlier definition of itself."""
    for holder in (registry.class_saved_as(name), allowed_global(name)):
        if isinstance(holder, type) and full_name(holder) != full_name(cls):
            raise RegistrationError(
                f"{name!r} already stands for {full_name(holder)}, so {full_name(cls)} cannot "
                "use it; choose another name or alias"
            )
