"""Taking the instances of one class apart, and putting them together without `__init__`.

A field is a *child*, which torch flattens further, or *static*, or *ignored*. The value of a static
field is part of the structure, and a program accepts no other. A `Layout` lists the fields of one
instance and holds its static values. It is the context of the pytree node.
"""

from __future__ import annotations

import dataclasses
import enum
import inspect
from collections.abc import Iterable
from typing import Any

import torch

from exportkit._errors import FormatError, UnsupportedError
from exportkit._formats.constants import decode, encode, is_known_class
from exportkit._formats.layout import (
    FieldName,
    Layout,
    is_field_name,
    label,
    read_saved,
    step_to,
)
from exportkit._pytree.cached import differing_cached
from exportkit._pytree.ignored import Ignored, wants_stand_ins
from exportkit._pytree.storage import Attributes, FieldStorage, Values, cached_properties

STRUCTURAL = (type(None), enum.Enum, torch.dtype, torch.device, torch.layout, torch.memory_format)
"""A field that holds one of these, or a registered class, is static without being declared so."""

COMMON = frozenset({torch.Tensor, bool, int, float, str, tuple, list, dict})
"""Types that are not structural. A test for these first saves time."""

_SCALARS = (bool, int, float, str)
_MAX_CHECKED = 256

REGISTERED: dict[type, Fields] = {}
"""The fields of each class that `register_class` or `register_dataclass` has registered."""


def is_structural(value: object) -> bool:
    return isinstance(value, STRUCTURAL) or (isinstance(value, type) and is_known_class(value))


class Fields:
    """The fields of a class. These methods handle every case; `unrolled` speeds them up.

    Attributes:
        names: The declared fields that are not ignored, or None if each instance has its own.
        static: The fields that were declared static. A name stands for the item of that key too.
        ignored: What each ignored field holds during a trace, by name.
        can_override: Whether an instance can hold a value that is no field, and that a traced model
            would take from the class instead: a class attribute, or a `cached_property`.
        traced: The instances that `__init__` rebuilt during an export, with their layouts, by id.
            That happens only for a program that torch's own registration saved. `__init__` sets
            fields that the saved layout lacks, so these instances must flatten to the layout that
            they came from, or the program would gain outputs.
    """

    def __init__(
        self, storage: FieldStorage, static: frozenset[str], ignore: frozenset[str]
    ) -> None:
        cls = self.cls = storage.cls
        self.storage = storage
        self.static = frozenset({*static, *((name,) for name in static), "__dict__"})
        self.ignored = {name: Ignored(f"{cls.__name__}.{name}") for name in sorted(ignore)}
        declared = storage.declared
        self.names = declared and tuple(name for name in declared if name not in ignore)
        self.traced: dict[int, tuple[object, Layout]] = {}
        self._checked: set[tuple[FieldName, ...]] = set()
        kept = storage.listed
        self._class_values = tuple(
            name
            for name in (() if kept is None else dir(cls))
            if name not in (*(kept or ()), *ignore)
            and not name.startswith(("__", "_abc_"))
            and not hasattr(inspect.getattr_static(cls, name, None), "__get__")
        )
        self._cached = [x for x in cached_properties(cls) if x not in (*(kept or ()), *ignore)]
        self.can_override = bool(self._class_values or self._cached)

    def read(self, instance: object) -> Values:
        """The value of each field that is set and is not ignored, for a contract to check.

        Overrides are included, so that the contract refuses them as unexpected fields.
        """
        values = self.storage.read(instance)
        if self.can_override:
            values = values | self._overrides(instance)
        return self._without_ignored(values) if self.ignored else values

    def skipped_in_dict(self) -> frozenset[str] | None:
        """The entries of `__dict__` that are no fields, or None unless all the others are."""
        storage = self.storage
        if type(storage) is not Attributes or storage.slots or storage.listed is not None:
            return None
        return storage.derived.difference(self._cached).union(self.ignored)

    def _without_ignored(self, values: Values) -> Values:
        return {name: value for name, value in values.items() if label(name) not in self.ignored}

    def build(self, values: Values, ignored_items: tuple[FieldName, ...] = ()) -> Any:
        """An instance with these values, and with nothing of use in its ignored fields."""
        if self.ignored:
            names = [*ignored_items, *(x for x in self.ignored if (x,) not in ignored_items)]
            values = values | {name: self.filler(label(name)) for name in names}
        return self.storage.build(values)

    def filler(self, name: Any) -> Ignored | None:
        return (
            self.ignored.get(name) if torch.compiler.is_exporting() or wants_stand_ins() else None
        )

    def flatten(self, instance: object) -> tuple[list[Any], Layout]:
        if self.traced and not torch.compiler.is_exporting():
            self.traced.clear()
        if self.traced and id(instance) in self.traced:
            _, layout = self.traced[id(instance)]
            return [getattr(instance, str(name)) for name in layout.children], layout
        if self.can_override:
            self.refuse_overrides(instance)
        found = self.storage.read(instance)
        ignored_items: tuple[FieldName, ...] = ()
        if self.ignored:
            ignored_items = tuple([(name,) for name in self.ignored if (name,) in found])
            found = self._without_ignored(found)
        children, values, static = [], {}, self.static
        for name, value in found.items():
            if name in static or (type(value) not in COMMON and is_structural(value)):
                values[name] = self.constant(name, value)
            else:
                children.append(value)
        names, is_own = tuple(found), self.names is None
        if is_own and not torch.compiler.is_dynamo_compiling() and names not in self._checked:
            self._check_names(names)
        return children, Layout(names, values, False, is_own, ignored_items)

    def unflatten(self, children: Iterable[Any], layout: Layout) -> Any:
        if layout.values:
            # This is `layout.children`, a property that Dynamo cannot read in torch 2.10.
            names = [name for name in layout.fields if name not in layout.values]
            given = dict(zip(names, children, strict=True))
            given |= {name: self.constant(name, value) for name, value in layout.values.items()}
            values = {name: given[name] for name in layout.fields}
        else:
            values = dict(zip(layout.fields, children, strict=True))
        if not layout.needs_init:
            return self.build(values, layout.ignored_items)
        instance = self.cls(**{str(name): value for name, value in values.items()})
        if torch.compiler.is_exporting():
            self.traced[id(instance)] = instance, layout
        return instance

    def load(self, context: object) -> Layout:
        """The layout for a saved context, which an earlier version of the class may have made."""
        saved = read_saved(context)
        if saved is None:
            raise FormatError(f"{self.cls.__name__} was saved with a custom flatten function")
        values = {name: decode(data) for name, data in saved.values.items()}
        if self.names is None:
            return saved._replace(values=values, is_own=True)
        if gone := [name for name in saved.fields if name not in self.names]:
            raise FormatError(
                f"{self.cls.__name__} was saved with the field {label(gone[0])!r}, but its fields "
                f"are now {', '.join(self.names)}; restore the field, or export the model again"
            )
        declared = dataclasses.fields(self.cls) if dataclasses.is_dataclass(self.cls) else ()
        absent = [f for f in declared if f.name in self.names and f.name not in saved.fields]
        values |= {field.name: None for field in absent if field.init and field.default is None}
        # A string context comes from torch's registration, which saves no `init=False` field.
        needs_init = isinstance(context, str) and not all(field.init for field in absent)
        return Layout((*saved.children, *values), values, needs_init)

    def constant(self, name: FieldName, value: Any) -> Any:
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
            path = self.cls.__name__ + step_to(name)
            raise UnsupportedError(f"{path} is static, but {error}") from None
        return value

    def refuse_overrides(self, instance: object) -> None:
        """Refuse an attribute that unflattening would silently replace with the class's value."""
        for name in self._overrides(instance):
            seen = "compute another value" if name in self._cached else "see the class's value"
            raise UnsupportedError(
                f"{self.cls.__name__}.{name} is set on this instance but is not a field, so a "
                f"traced model would {seen} instead; make it a field, with "
                "dataclasses.field(init=False) or with fields=, or name it in ignore="
            )

    def _overrides(self, instance: object) -> Values:
        own = getattr(instance, "__dict__", {})
        found = {name: own[name] for name in self._class_values if name in own}
        return found | differing_cached(self.storage, instance, self._cached)

    def _check_names(self, names: tuple[FieldName, ...]) -> None:
        """Refuse a field that torch could not write in a guard, or that we could not save."""
        for name in names:
            if not is_field_name(name):
                raise UnsupportedError(
                    f"{self.cls.__name__} has the attribute {name!r}, which is no Python name; "
                    "rename it, or name it in ignore="
                )
            try:
                encode(name)
            except UnsupportedError as error:
                raise UnsupportedError(
                    f"{self.cls.__name__} has the key {label(name)!r}, but {error}"
                ) from None
        if len(self._checked) < _MAX_CHECKED:
            self._checked.add(names)
