"""Where each kind of class keeps its values, and how to put them back without running its code.

Values are read and written where they are stored. A property, a validator or an overridden
`__setitem__` has already done its work on them, and must not do it again.
"""

from __future__ import annotations

import dataclasses
from collections import OrderedDict, UserDict
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from types import MemberDescriptorType, SimpleNamespace
from typing import Any

Values = dict[Any, Any]
"""The value of each field that is set, by its `FieldName`."""

_UNSET = object()
_ATTRS_HASH = "_attrs_cached_hash"


class FieldStorage:
    """Attributes that the class declares. An instance may leave some unset, but has no others.

    Attributes:
        declared: The fields of every instance, or None if each instance has its own.
        listed: The only attributes that are read, or None if all are.
    """

    def __init__(self, cls: type[Any], declared: tuple[str, ...] | None) -> None:
        self.cls, self.declared, self.listed = cls, declared, declared

    def read(self, instance: Any) -> Values:
        found = [(name, getattr(instance, name, _UNSET)) for name in self.declared or ()]
        return {name: value for name, value in found if value is not _UNSET}

    def build(self, values: Values) -> Any:
        instance = object.__new__(self.cls)
        for name, value in values.items():
            object.__setattr__(instance, name, value)
        return instance


class HashCaching(FieldStorage):
    """An attrs class with `cache_hash=True`, whose `__hash__` fails if the cache is unset."""

    def build(self, values: Values) -> Any:
        return super().build({**values, _ATTRS_HASH: None})


class Attributes(FieldStorage):
    """Whatever an instance has in its slots and its `__dict__`.

    Attributes:
        derived: The attributes that are no fields, because Python or the class computes them.
    """

    def __init__(self, cls: type[Any], listed: tuple[str, ...] | None) -> None:
        super().__init__(cls, None)
        self.listed, self.slots = listed, slots_of(cls)
        self.has_dict = has_dict(cls)
        # `Box[int]()` notes its alias in `__orig_class__`.
        self.derived = frozenset({"__orig_class__", *cached_properties(cls)})
        self.base: Any = SimpleNamespace if issubclass(cls, SimpleNamespace) else object

    def read(self, instance: Any) -> Values:
        values = dict(instance.__dict__) if self.has_dict else {}
        if self.slots:
            values = {**self._in_slots(instance), **values}
        return self.only_fields(values)

    def only_fields(self, values: Values) -> Values:
        if self.listed is not None:
            return {name: values[name] for name in self.listed if name in values}
        if self.derived.isdisjoint(values):
            return values
        return {name: value for name, value in values.items() if name not in self.derived}

    def _in_slots(self, instance: Any) -> Values:
        values = {}
        for name, slot in self.slots.items():
            with suppress(AttributeError):
                values[name] = slot.__get__(instance)
        return values

    def build(self, values: Values) -> Any:
        return self.fill(self.base.__new__(self.cls), values)

    def fill(self, instance: Any, values: Values) -> Any:
        if self.has_dict and not self.slots:
            instance.__dict__.update(values)
            return instance
        for name, value in values.items():
            if name in self.slots:
                self.slots[name].__set__(instance, value)
            elif self.has_dict:
                instance.__dict__[name] = value
        return instance


class TupleFields(Attributes):
    """A named tuple. A subclass without `__slots__` may have attributes too."""

    def __init__(self, cls: type[Any], listed: tuple[str, ...] | None) -> None:
        super().__init__(cls, listed)
        self.declared = None if self.has_dict else cls._fields

    def read(self, instance: Any) -> Values:
        values = dict(zip(self.cls._fields, tuple.__iter__(instance), strict=True))
        return values | super().read(instance) if self.has_dict else values

    def build(self, values: Values) -> Any:
        items = [values.get(name) for name in self.cls._fields]
        rest = {name: value for name, value in values.items() if name not in self.cls._fields}
        return self.fill(tuple.__new__(self.cls, items), rest)


class Items(Attributes):
    """A subclass of `dict` or `UserDict`, which has its items and then its attributes.

    Some make their keys attributes with `self.__dict__ = self`. That is the field `__dict__` with
    the value `"self"`.
    """

    def __init__(self, cls: type[Any], listed: tuple[str, ...] | None) -> None:
        super().__init__(cls, listed)
        self.base = next((base for base in (OrderedDict, dict) if issubclass(cls, base)), object)

    def read(self, instance: Any) -> Values:
        if self.base is object:
            attributes = super().read(instance)
            attributes.pop("data", None)
            keys, values = instance.data.keys(), instance.data.values()
        else:
            is_own_dict = self.has_dict and instance.__dict__ is instance
            attributes = {"__dict__": "self"} if is_own_dict else super().read(instance)
            keys, values = self.base.keys(instance), self.base.values(instance)
        return dict(zip(zip(keys), values, strict=True)) | attributes

    def build(self, values: Values) -> Any:
        items, attributes = {}, {}
        for name, value in values.items():
            if type(name) is tuple:
                items[name[0]] = value
            else:
                attributes[name] = value
        instance = self.base.__new__(self.cls)
        if self.base is object:
            return self.fill(instance, {"data": items, **attributes})
        if self.base is dict:
            dict.update(instance, items)
        else:  # The `update` of an `OrderedDict` would call the subclass's `__setitem__`.
            for key, value in items.items():
                self.base.__setitem__(instance, key, value)
        if "__dict__" in attributes:
            object.__setattr__(instance, "__dict__", instance)
            return instance
        return self.fill(instance, attributes)


class PydanticFields(Attributes):
    """A pydantic model, which keeps its fields, extra fields and private attributes apart."""

    def read(self, instance: Any) -> Values:
        values = {
            **instance.__dict__,
            **(instance.__pydantic_extra__ or {}),
            **(instance.__pydantic_private__ or {}),
        }
        values.pop("__pydantic_private__", None)  # A `RootModel` has it in its `__dict__`.
        return self.only_fields(values)

    def build(self, values: Values) -> Any:
        cls, own = self.cls, dict(values)
        instance = object.__new__(cls)
        private = {name: own.pop(name) for name in cls.__private_attributes__ if name in own}
        extra = None
        if cls.model_config.get("extra") == "allow":
            names = [name for name in own if name not in cls.model_fields and name[0] != "_"]
            extra = {name: own.pop(name) for name in names}
        instance.__dict__.update(own)
        object.__setattr__(instance, "__pydantic_fields_set__", {*own, *(extra or ())})
        if not cls.__pydantic_root_model__:
            object.__setattr__(instance, "__pydantic_extra__", extra)
        if cls.__pydantic_post_init__ or not cls.__pydantic_root_model__:
            private_or_none = private if cls.__private_attributes__ else None
            object.__setattr__(instance, "__pydantic_private__", private_or_none)
        return instance


def storage_of(cls: type[Any], fields: tuple[str, ...] | None) -> FieldStorage:
    """The storage of a class, of which only `fields` count if they are given."""
    if issubclass(cls, dict | UserDict):
        return Items(cls, fields)
    if is_named_tuple(cls):
        return TupleFields(cls, fields)
    if hasattr(cls, "__pydantic_fields_set__"):
        return PydanticFields(cls, fields)
    if issubclass(cls, SimpleNamespace):
        return Attributes(cls, fields)
    declared = _declared_fields(cls) if fields is None else fields
    if declared is None:
        return Attributes(cls, None)
    caches_hash = _ATTRS_HASH in _names_used_by(cls.__hash__)
    return (HashCaching if caches_hash else FieldStorage)(cls, declared)


def _declared_fields(cls: type[Any]) -> tuple[str, ...] | None:
    """A subclass that lacks the decorator of its base is an ordinary class."""
    if "__dataclass_fields__" in vars(cls):
        return dataclass_fields(cls)
    if "__attrs_attrs__" in vars(cls):
        return tuple(field.name for field in cls.__attrs_attrs__)
    return None if has_dict(cls) else tuple(slots_of(cls))


def dataclass_fields(cls: type[Any]) -> tuple[str, ...]:
    return tuple(field.name for field in dataclasses.fields(cls))


def _names_used_by(function: object) -> Iterable[str]:
    return getattr(getattr(function, "__code__", None), "co_names", ())


def cached_properties(cls: type) -> list[str]:
    """The name of each `cached_property`. In a slotted class, attrs turns one into a slot."""
    members = {name: each for base in cls.__mro__[::-1] for name, each in vars(base).items()}
    names = [name for name, each in members.items() if isinstance(each, cached_property)]
    if "__attrs_attrs__" in vars(cls) and "__getattr__" in members:
        declared = {_ATTRS_HASH, *(_declared_fields(cls) or ())}
        names += [name for name in slots_of(cls) if name not in declared]
    return names


def is_named_tuple(cls: type) -> bool:
    return issubclass(cls, tuple) and isinstance(getattr(cls, "_fields", None), tuple)


def has_dict(cls: type) -> bool:
    return any("__dict__" in vars(base) for base in cls.__mro__)


def slots_of(cls: type) -> dict[str, Any]:
    """The descriptor of each slot, from the first base on and in the order of `__slots__`."""
    slots: dict[str, Any] = {}
    for base in reversed(cls.__mro__):
        own = {k: v for k, v in vars(base).items() if isinstance(v, MemberDescriptorType)}
        listed = vars(base).get("__slots__", ())
        # Python adds the name of the class to a private name, so such a slot is not in the list.
        first = [] if isinstance(listed, str) else [name for name in listed if name in own]
        slots |= {name: own[name] for name in (*first, *own) if not name.endswith("__")}
    return slots
