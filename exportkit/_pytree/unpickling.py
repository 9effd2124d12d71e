"""Letting torch save and load example inputs that hold a registered class.

`torch.export.load` reads the examples with the restricted unpickler of `weights_only=True`, before
it reads anything else. So every class and function that they may name has to be allowed when the
class is registered.

A dataclass is pickled as usual. The usual pickle of another class may call its `__setitem__` or
`__new__`, or hold an ignored field. So in a saved program, and only there, it is its fields alone.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import inspect
import operator
import pickle
import re
import sys
import typing
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

import torch

from exportkit import _stored
from exportkit._formats.constants import decode, encode, remember_enum
from exportkit._formats.layout import Layout
from exportkit._pytree.fields import REGISTERED
from exportkit._text import full_name
from exportkit._torch.trees.unpickler import allow_global, allowed_global, is_saving_examples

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
        _wrap_reduce_(holder)
    # Saved files name `decode` by this path, which `_stored` keeps importable.
    allow_global("exportkit._pytree.constants.decode", decode)
    allow_global("exportkit._stored.example", _stored.example)
    # Pickle reaches a nested class, and in some Pythons an enum member, through getattr.
    if enums or "." in cls.__qualname__:
        allow_global("builtins.getattr", _restricted_getattr)


def allow_enum(kind: type[enum.Enum], former_names: Iterable[str] = ()) -> None:
    """Allow an enum whose members are arguments themselves."""
    for name in former_names:
        module, _, qualname = name.rpartition(".")
        _allow_enum(kind, module, qualname)
    _allow_enum(kind, kind.__module__, kind.__qualname__)
    allow_global("builtins.getattr", _restricted_getattr)


def _wrap_reduce_(cls: Any) -> None:
    """Let instances be saved as examples, and be pickled with a memory format in them.

    In torch 2.13 a memory format can only be pickled from protocol 4 on, and `torch.save` uses 2.
    Only memory formats are replaced, so a pickle that worked without this stays the same.
    """
    if cls not in _WRAPPED_CLASSES:
        _WRAPPED_CLASSES.add(cls)
        cls.__reduce_ex__ = functools.partialmethod(_reduce, cls.__reduce_ex__)


def _reduce(instance: object, own: Callable[[object, int], Any], protocol: int) -> Any:
    cls = type(instance)
    fields = REGISTERED.get(cls)
    is_usual = fields is None or (dataclasses.is_dataclass(cls) and fields.names is not None)
    if fields is not None and (fields.ignored or not is_usual) and is_saving_examples():
        parts = (cls, fields.read(instance), fields.flatten(instance)[1].ignored_items)
        return _stored.example, _with_stand_ins(
            parts, (torch.memory_format, enum.Enum, type), set()
        )
    recipe = own(instance, protocol)
    return recipe if protocol >= 4 else _with_stand_ins(recipe, (torch.memory_format,), set())


def rebuild_example(cls: type, values: dict[Any, Any], ignored_items: tuple[Any, ...]) -> Any:
    """The instance that `_reduce` took apart. It builds no class but a registered one."""
    fields = REGISTERED[cls]
    known = values if fields.names is None else [name for name in fields.names if name in values]
    return fields.build({name: values[name] for name in known}, ignored_items)


def _with_stand_ins(value: Any, kinds: tuple[type, ...], seen: set[int]) -> Any:
    """The value with a stand-in for each constant of these kinds, or itself if it has none."""
    if isinstance(value, kinds):
        return _StandIn(value)
    if type(value) not in (tuple, list, dict) or id(value) in seen:
        return value
    old = [*value, *value.values()] if type(value) is dict else value
    seen.add(id(value))
    new = [_with_stand_ins(item, kinds, seen) for item in old]
    seen.remove(id(value))
    if all(map(operator.is_, old, new)):
        return value
    if type(value) is dict:
        return dict(zip(new, new[len(value) :], strict=False))
    return type(value)(new)


@dataclasses.dataclass(frozen=True)
class _StandIn:
    """Is pickled in place of a constant, and is loaded as that constant."""

    value: object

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
    """The enums that a class's annotations and defaults name, and those of its `__init__`."""
    for base in cls.__mro__:
        module = sys.modules.get(base.__module__)
        scope = {**getattr(module, "__dict__", {}), **vars(base)}
        hints: list[Any] = [value for value in vars(base).values() if isinstance(value, enum.Enum)]
        for field in vars(base).get("__dataclass_fields__", {}).values():
            hints += [field.type, type(field.default)]
        for holder in (base, vars(base).get("__init__")):
            # Since Python 3.14 this evaluates the annotations, and a class may have no `__init__`.
            with suppress(NameError, TypeError):
                hints += inspect.get_annotations(holder).values()  # type: ignore[arg-type]
        for hint in hints:
            yield from _enums_in(hint, scope)


def _enums_in(annotation: Any, scope: dict[str, Any]) -> Iterator[type[enum.Enum]]:
    if isinstance(annotation, typing.ForwardRef):
        annotation = annotation.__forward_arg__
    if isinstance(annotation, str):
        # Evaluating the annotation would fail on a name that is imported under TYPE_CHECKING.
        for dotted in _DOTTED_NAME.findall(annotation):
            first, *rest = dotted.split(".")
            with suppress(KeyError, AttributeError):
                yield from _enums_in(functools.reduce(getattr, rest, scope[first]), {})
    elif isinstance(annotation, enum.Enum):
        yield type(annotation)
    elif isinstance(annotation, enum.EnumMeta):
        yield typing.cast("type[enum.Enum]", annotation)
    else:
        for argument in typing.get_args(annotation):
            yield from _enums_in(argument, scope)
