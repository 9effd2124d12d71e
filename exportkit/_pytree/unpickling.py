"""Letting torch save and load example inputs that hold a registered dataclass.

`torch.export.load` reads the examples with the restricted unpickler of `weights_only=True`, before
it reads anything else. So every class and function that they may name has to be allowed when the
class is registered.
"""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import functools
import operator
import pickle
import re
import sys
import typing
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from exportkit._formats.constants import decode, encode, remember_enum
from exportkit._formats.layout import Layout
from exportkit._text import full_name
from exportkit._torch.trees.unpickler import allow_global, allowed_global

_DOTTED_NAME = re.compile(r"[\w.]+")
_WRAPPED_CLASSES: weakref.WeakSet[type] = weakref.WeakSet()


def allow_unpickling(cls: type, former_names: Iterable[str]) -> None:
    """Allow the class and the enums of its fields, as they are named now and as they were."""
    enums = set(_enums_of(cls))
    for name in former_names:
        allow_global(name, cls)
        module, _, qualname = name.rpartition(".")
        for kind in enums:
            # The enum is taken to have moved with the class, and to be renamed with it if nested.
            nested = kind.__qualname__.removeprefix(f"{cls.__qualname__}.")
            former = nested if nested == kind.__qualname__ else f"{qualname}.{nested}"
            holder = allowed_global(f"{module}.{former}")
            if holder is None or full_name(holder) == full_name(kind):
                _allow_enum(kind, module, former)
    allow_global(full_name(cls), cls)
    for kind in enums:
        _allow_enum(kind, kind.__module__, kind.__qualname__)
    for holder in (cls, Layout):
        _pickle_memory_formats_(holder)
    # Saved files name `decode` by this path, which `_stored` keeps importable.
    allow_global("exportkit._pytree.constants.decode", decode)
    # Pickle reaches a nested class, and in some Pythons an enum member, through getattr.
    if enums or "." in cls.__qualname__:
        allow_global("builtins.getattr", _restricted_getattr)


def _pickle_memory_formats_(cls: Any) -> None:
    """Let instances be pickled with a memory format in them, by `torch.save` too.

    In torch 2.13 a memory format can only be pickled from protocol 4 on, and `torch.save` uses 2.
    Only memory formats are replaced, so a pickle that worked without this stays the same.
    """
    if cls not in _WRAPPED_CLASSES:
        _WRAPPED_CLASSES.add(cls)
        cls.__reduce_ex__ = functools.partialmethod(_reduce, cls.__reduce_ex__)


def _reduce(instance: object, own: Callable[[object, int], Any], protocol: int) -> Any:
    recipe = own(instance, protocol)
    return recipe if protocol >= 4 else _with_stand_ins(recipe, set())


def _with_stand_ins(value: Any, seen: set[int]) -> Any:
    """The value with a stand-in for each memory format, or the value itself if it has none."""
    if isinstance(value, torch.memory_format):
        return _StandIn(value)
    if type(value) not in (tuple, list, dict) or id(value) in seen:
        return value
    old = [*value, *value.values()] if type(value) is dict else value
    seen.add(id(value))
    new = [_with_stand_ins(item, seen) for item in old]
    seen.remove(id(value))
    if all(map(operator.is_, old, new)):
        return value
    if type(value) is dict:
        return dict(zip(new, new[len(value) :], strict=False))
    return type(value)(new)


@dataclasses.dataclass(frozen=True)
class _StandIn:
    """Is pickled in place of a memory format, and is loaded as that memory format."""

    value: torch.memory_format

    def __reduce__(self) -> tuple[Any, ...]:
        return decode, (encode(self.value),)


def _allow_enum(kind: type[enum.Enum], module: str, qualname: str) -> None:
    remember_enum(kind, module, qualname)
    allow_global(f"{module}.{qualname}", kind)


def _restricted_getattr(owner: Any, name: str) -> Any:
    """`getattr` for the members of an enum and for nested classes that are allowed themselves."""
    if getattr in torch.serialization.get_safe_globals():
        return getattr(owner, name)
    if isinstance(owner, enum.EnumMeta) and name in owner.__members__:
        return owner[name]
    if isinstance(owner, type) and (nested := allowed_global(f"{full_name(owner)}.{name}")):
        return nested
    raise pickle.UnpicklingError(f"the attribute {name!r} is not allowed")


def _enums_of(cls: type[Any]) -> Iterator[type[enum.Enum]]:
    """The enums that the defaults and annotations of a dataclass's fields name."""
    for field in dataclasses.fields(cls):
        yield from _enums_in(type(field.default), {})
    for base in cls.__mro__:
        module = sys.modules.get(base.__module__)
        scope = {**getattr(module, "__dict__", {}), **vars(base)}
        for field in vars(base).get("__dataclass_fields__", {}).values():
            yield from _enums_in(field.type, scope)


def _enums_in(annotation: Any, scope: dict[str, Any]) -> Iterator[type[enum.Enum]]:
    if isinstance(annotation, typing.ForwardRef):
        annotation = annotation.__forward_arg__
    if isinstance(annotation, str):
        # Evaluating the annotation would fail on a name that is imported under TYPE_CHECKING.
        for dotted in _DOTTED_NAME.findall(annotation):
            first, *rest = dotted.split(".")
            with contextlib.suppress(KeyError, AttributeError):
                yield from _enums_in(functools.reduce(getattr, rest, scope[first]), {})
    elif isinstance(annotation, enum.Enum):
        yield type(annotation)
    elif isinstance(annotation, enum.EnumMeta):
        yield typing.cast("type[enum.Enum]", annotation)
    else:
        for argument in typing.get_args(annotation):
            yield from _enums_in(argument, scope)
