"""Taking the instances of one dataclass apart, and putting them together without `__init__`.

A field is either a *child*, which torch flattens further, or *static*: its value is then part of
the structure, and a program accepts no other. A `Layout` lists the fields of one instance and holds
its static values. It is the context of the pytree node.
"""

from __future__ import annotations

import dataclasses
import enum
import inspect
from collections.abc import Iterable
from typing import Any

import torch

from exportkit._errors import FormatError, UnsupportedError
from exportkit._formats.constants import decode, encode
from exportkit._formats.layout import Layout, read_saved

STRUCTURAL = (type(None), enum.Enum, torch.dtype, torch.device, torch.layout, torch.memory_format)
"""A field that holds a value of one of these types is static without being declared so."""

_SCALARS = (bool, int, float, str)
_UNSET = object()


class Fields:
    """The fields of a dataclass. These methods handle every case; `unrolled` speeds them up.

    Attributes:
        names: Every field, in order.
        static: The fields that were declared static.
        class_values: The class attributes that are neither fields nor methods.
        traced: The instances that `__init__` rebuilt during an export, with their layouts, by id.
            That happens only for a program that torch's own registration saved. `__init__` sets
            fields that the saved layout lacks, so these instances must flatten to the layout that
            they came from, or the program would gain outputs.
    """

    def __init__(self, cls: type[Any], static: frozenset[str]) -> None:
        self.cls = cls
        self.static = static
        self.names = tuple(field.name for field in dataclasses.fields(cls))
        self.traced: dict[int, tuple[object, Layout]] = {}
        self.class_values = tuple(
            name
            for name in dir(cls)
            if name not in self.names
            and not name.startswith(("__", "_abc_"))
            and not hasattr(inspect.getattr_static(cls, name, None), "__get__")
        )

    def flatten(self, instance: object) -> tuple[list[Any], Layout]:
        if self.traced and not torch.compiler.is_exporting():
            self.traced.clear()
        if self.traced and id(instance) in self.traced:
            _, layout = self.traced[id(instance)]
            return [getattr(instance, name) for name in layout.children], layout
        self.refuse_overrides(instance)
        present, children, values = [], [], {}
        for name in self.names:
            value = getattr(instance, name, _UNSET)
            if value is _UNSET:
                continue
            present.append(name)
            if name in self.static or isinstance(value, STRUCTURAL):
                values[name] = self.constant(name, value)
            else:
                children.append(value)
        return children, Layout(tuple(present), values)

    def unflatten(self, children: Iterable[Any], layout: Layout) -> Any:
        values = dict(zip(layout.children, children, strict=True))
        for name, value in layout.values.items():
            values[name] = self.constant(name, value)
        if layout.needs_init:
            instance = self.cls(**values)
            if torch.compiler.is_exporting():
                self.traced[id(instance)] = instance, layout
            return instance
        instance = object.__new__(self.cls)
        for name in layout.fields:
            object.__setattr__(instance, name, values[name])
        return instance

    def load(self, context: object) -> Layout:
        """The layout for a saved context, which an earlier version of the class may have made."""
        saved = read_saved(context)
        if saved is None:
            raise FormatError(f"{self.cls.__name__} was saved with a custom flatten function")
        children, static = saved
        if gone := [name for name in (*children, *static) if name not in self.names]:
            raise FormatError(
                f"{self.cls.__name__} was saved with the field {gone[0]!r}, but its fields are "
                f"now {', '.join(self.names)}; restore the field, or export the model again"
            )
        values = {name: decode(data) for name, data in static.items()}
        absent = [f for f in dataclasses.fields(self.cls) if f.name not in (*children, *static)]
        values |= {field.name: None for field in absent if field.init and field.default is None}
        # A string context comes from torch's registration, which saves no `init=False` field.
        needs_init = isinstance(context, str) and not all(field.init for field in absent)
        return Layout((*children, *values), values, needs_init)

    def constant(self, name: str, value: Any) -> Any:
        """The value of a static field, with its containers copied so that no later edit reaches it.

        Raises `UnsupportedError` if the value could not be saved with a program.
        """
        kind = type(value)
        if kind in _SCALARS or isinstance(value, STRUCTURAL):
            return value
        if kind is tuple or kind is list:
            return kind([self.constant(name, item) for item in value])
        if kind is dict:
            return {self.constant(name, k): self.constant(name, v) for k, v in value.items()}
        try:
            encode(value)
        except UnsupportedError as error:
            raise UnsupportedError(f"{self.cls.__name__}.{name} is static, but {error}") from None
        return value

    def refuse_overrides(self, instance: object) -> None:
        """Refuse an attribute that unflattening would silently replace with the class's value."""
        for name in self.class_values:
            if name in getattr(instance, "__dict__", ()):
                raise UnsupportedError(
                    f"{self.cls.__name__}.{name} is set on this instance but is not a field, so "
                    "a traced model would see the class's value instead; make it a field, with "
                    "dataclasses.field(init=False) if __post_init__ sets it"
                )
