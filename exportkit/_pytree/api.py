"""`register_class` and `register_dataclass`, and the classes that each refuses."""

from __future__ import annotations

import dataclasses
import enum
import inspect
from collections import UserDict
from collections.abc import Callable, Iterable
from types import NoneType, SimpleNamespace
from typing import Any, TypeVar, overload

import torch

from exportkit._errors import RegistrationError, RegistrationTypeError, require_type
from exportkit._pytree.register import Options, register_fields
from exportkit._pytree.storage import FieldStorage, dataclass_fields, is_named_tuple, storage_of
from exportkit._pytree.unpickling import allow_enum
from exportkit._text import full_name

T = TypeVar("T")

_IMMUTABLE_TYPE = 1 << 8  # The flag of a class that is written in C.


@overload
def register_class(
    cls: type[T],
    *,
    name: str | None = None,
    fields: Iterable[str] | None = None,
    static: Iterable[str] = (),
    ignore: Iterable[str] = (),
    aliases: Iterable[str] = (),
) -> type[T]: ...


@overload
def register_class(
    cls: None = None,
    *,
    name: str | None = None,
    fields: Iterable[str] | None = None,
    static: Iterable[str] = (),
    ignore: Iterable[str] = (),
    aliases: Iterable[str] = (),
) -> Callable[[type[T]], type[T]]: ...


def register_class(
    cls: type[T] | None = None,
    *,
    name: str | None = None,
    fields: Iterable[str] | None = None,
    static: Iterable[str] = (),
    ignore: Iterable[str] = (),
    aliases: Iterable[str] = (),
) -> type[T] | Callable[[type[T]], type[T]]:
    """Let a class be an input or output of an exported program, and be saved with it.

    Examples:
        >>> @ek.register_class(ignore=["request_id"])
        ... class Request:
        ...     def __init__(self, pixels, request_id):
        ...         self._pixels, self.request_id = pixels / 255, request_id
        >>> class Model(torch.nn.Module):
        ...     def forward(self, request):
        ...         return request._pixels.sum()
        >>> program = ek.export(Model(), (Request(torch.ones(2), "first"),))
        >>> program.module()(Request(torch.full((2,), 255), "second"))
        tensor(2.)

    It takes dataclasses, attrs classes, pydantic models, named tuples, subclasses of `dict` and
    `UserDict`, and plain classes with `__dict__` or `__slots__`. Instances are rebuilt field by
    field, so no `__init__`, converter or validator runs again. A field that holds None, an enum
    member, a registered class, or a torch dtype, device, layout or memory format is part of the
    structure, so a program accepts only the value that it was exported with.

    An enum needs no registration, but with one a program that takes it as an argument is loaded by
    torch's restricted unpickler.

    Args:
        cls: The class. Leave it out to get a decorator with these options.
        name: What saved programs call the class. The default is `module.qualname`.
        fields: The attributes to carry. The default is the fields that the class declares, or else
            all that an instance has. The items of a mapping or a tuple are always carried.
        static: Further attributes or keys that are part of the structure.
        ignore: Attributes or keys that are no part of a program, and may differ from call to call.
            An instance that a program returns holds None in them.
        aliases: Former values of `name` and of `module.qualname`, for loading old programs.

    Returns:
        `cls` itself, or a decorator if `cls` was left out.

    Raises:
        RegistrationError: Its fields cannot rebuild the class, an option names a field that it
            cannot have, another class has one of its names, or it is already registered with other
            options.
    """
    listed = None if fields is None else _names("fields", fields)

    def storage(cls: type) -> FieldStorage:
        _check_class(cls)
        return storage_of(cls, listed)

    register = _registrar(storage, name, listed, static, ignore, aliases)
    return register if cls is None else register(cls)


@overload
def register_dataclass(
    cls: type[T],
    *,
    name: str | None = None,
    static: Iterable[str] = (),
    ignore: Iterable[str] = (),
    aliases: Iterable[str] = (),
) -> type[T]: ...


@overload
def register_dataclass(
    cls: None = None,
    *,
    name: str | None = None,
    static: Iterable[str] = (),
    ignore: Iterable[str] = (),
    aliases: Iterable[str] = (),
) -> Callable[[type[T]], type[T]]: ...


def register_dataclass(
    cls: type[T] | None = None,
    *,
    name: str | None = None,
    static: Iterable[str] = (),
    ignore: Iterable[str] = (),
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
        ignore: Fields that are no part of a program, and may differ from call to call. An
            instance that a program returns holds None in them.
        aliases: Former values of `name` and of `module.qualname`, for loading old programs.

    Returns:
        `cls` itself, or a decorator if `cls` was left out.

    Raises:
        RegistrationError: `cls` is not a dataclass, a name in `static` or `ignore` is not one of
            its fields, another class has one of its names, or it is already registered with other
            options.
    """
    register = _registrar(_dataclass_storage, name, None, static, ignore, aliases)
    return register if cls is None else register(cls)


def _registrar(
    storage: Callable[[type], FieldStorage],
    name: str | None,
    fields: tuple[str, ...] | None,
    static: Iterable[str],
    ignore: Iterable[str],
    aliases: Iterable[str],
) -> Callable[[type[T]], type[T]]:
    require_type("name", name, str, NoneType, error=RegistrationTypeError)
    given = {"static": static, "ignore": ignore, "aliases": aliases}
    sets = {option: frozenset(_names(option, names)) for option, names in given.items()}

    def register(cls: type[T]) -> type[T]:
        advice = "pass the class itself, and options by keyword"
        require_type("cls", cls, type, advice=advice, error=RegistrationTypeError)
        if issubclass(cls, enum.Enum) and storage is not _dataclass_storage:
            if name or fields or sets["static"] or sets["ignore"]:
                raise RegistrationError(f"{cls.__name__} is an enum; give no option but aliases")
            allow_enum(cls, sets["aliases"])
            return cls
        found = storage(cls)
        (saved_name,) = _names("name", [full_name(cls) if name is None else name])
        register_fields(found, Options(saved_name, fields=fields, **sets))
        return cls

    return register


def _names(option: str, given: Iterable[str]) -> tuple[str, ...]:
    names = [given] if isinstance(given, str) or not isinstance(given, Iterable) else list(given)
    for name in names:
        if not isinstance(name, str) or not name:
            error = RegistrationError if isinstance(name, str) else RegistrationTypeError
            raise error(f"{option} takes non-empty strings, but got {name!r}")
    return tuple(dict.fromkeys(sorted(names) if isinstance(given, set | frozenset) else names))


def _dataclass_storage(cls: type[Any]) -> FieldStorage:
    # A subclass that lacks `@dataclass` passes `is_dataclass`, but its new fields would be lost.
    undeclared = "__dataclass_fields__" not in vars(cls) and inspect.get_annotations(cls)
    if undeclared or not dataclasses.is_dataclass(cls):
        raise RegistrationError(
            f"{cls.__name__} is not a dataclass; put @dataclass below @register_dataclass, or use "
            "register_class"
        )
    for base in (torch.nn.Module, torch.Tensor, dict, list, tuple, set, BaseException):
        if issubclass(cls, base):
            way = "use register_class" if base is dict else "use a dataclass without that base"
            raise RegistrationError(
                f"{cls.__name__} is also a {base.__name__}, so its fields alone cannot rebuild "
                f"it; {way}"
            )
    return FieldStorage(cls, dataclass_fields(cls))


def _check_class(cls: type[Any]) -> None:
    name = cls.__name__
    if issubclass(cls, torch.nn.Module):
        raise RegistrationError(
            f"{name} is a Module, whose code and weights belong in the program; make it a "
            "submodule of the model, or pass its tensors"
        )
    if cls.__flags__ & _IMMUTABLE_TYPE:
        way = "derive a class from it, and register that"
        way = way if cls is SimpleNamespace else "keep its values in a class of your own"
        raise RegistrationError(f"{name} is written in C, so it cannot be registered; {way}")
    if not (issubclass(cls, dict | UserDict | SimpleNamespace) or is_named_tuple(cls)):
        for base in cls.__mro__[:-1]:
            if inspect.isbuiltin(vars(base).get("__new__")):
                raise RegistrationError(
                    f"{name} is also a {base.__name__}, so its fields alone cannot rebuild it; "
                    f"keep the {base.__name__} in a field of a class without that base"
                )
