"""Putting a class in the registries, after the checks that keep a failure from changing any."""

from __future__ import annotations

import dataclasses
import inspect
import operator

from exportkit._errors import RegistrationError
from exportkit._formats.constants import remember_class
from exportkit._formats.layout import is_field_name
from exportkit._pytree.fields import REGISTERED, Fields
from exportkit._pytree.storage import FieldStorage, has_dict, is_named_tuple, slots_of
from exportkit._pytree.unpickling import allow_unpickling
from exportkit._pytree.unrolled import unroll
from exportkit._text import full_name
from exportkit._torch.patches import honour_registration_of, mend_guards_for
from exportkit._torch.trees import registry
from exportkit._torch.trees.unpickler import allowed_global


@dataclasses.dataclass(frozen=True)
class Options:
    """What a class was registered with. Registering it again is harmless if these are equal."""

    name: str
    fields: tuple[str, ...] | None = None
    static: frozenset[str] = frozenset()
    ignore: frozenset[str] = frozenset()
    aliases: frozenset[str] = frozenset()

    def __str__(self) -> str:
        given = {key: value for key, value in vars(self).items() if value and key != "name"}
        others = (
            f", {key}={list(x) if key == 'fields' else sorted(x)}" for key, x in given.items()
        )
        return f"name={self.name!r}{''.join(others)}"


_OPTIONS: dict[type, Options] = {}


def register_fields(storage: FieldStorage, options: Options) -> None:
    """Put a class in every registry, or raise `RegistrationError` and put it in none."""
    cls = storage.cls
    _check_fields(storage, options)
    fields = Fields(storage, options.static, options.ignore)
    flatten, unflatten = unroll(fields)
    children, save = operator.attrgetter("children"), operator.methodcaller("saved")
    with registry.LOCK:
        if _OPTIONS.get(cls) == options:
            return
        _check_unregistered(cls, options)
        _check_names_are_free(cls, options)
        # These can fail on a later torch, so they come before any other change.
        mend_guards_for(fields.names)
        if is_named_tuple(cls):
            honour_registration_of(cls)
        register_node(
            cls, registry.NodeFunctions(flatten, unflatten, children, save, fields.load), options
        )
        remember_class(cls, options.aliases)
        _OPTIONS[cls], REGISTERED[cls] = options, fields


def register_node(cls: type, functions: registry.NodeFunctions, options: Options) -> None:
    """Register a class with these functions, in place of any earlier registration of it."""
    with registry.LOCK:
        _check_names_are_free(cls, options)
        registry.add_node(cls, functions, options.name, options.aliases)
        allow_unpickling(cls, options.aliases)
        _OPTIONS.pop(cls, None)
        REGISTERED.pop(cls, None)


def _check_fields(storage: FieldStorage, options: Options) -> None:
    cls, declared = storage.cls, storage.declared
    if both := sorted(options.static & options.ignore):
        raise RegistrationError(f"{both[0]!r} is in both static and ignore; keep it in one")
    for name in options.fields or ():
        _check_is_stored(cls, name)
    if declared is None:
        return
    if options.fields is not None and (lost := {*declared} - {*options.fields, *options.ignore}):
        raise RegistrationError(
            f"fields leaves out {min(lost)!r}, but a tuple needs all its items; name it in ignore="
        )
    # An attribute that is no field may be ignored too, where it is clearly no misspelt field.
    others = {x for x in options.ignore.difference(declared) if options.fields or hasattr(cls, x)}
    for name in sorted(others):
        _check_is_stored(cls, name)
    for option, names in (("static", options.static), ("ignore", options.ignore - others)):
        if unknown := sorted(names.difference(declared)):
            raise RegistrationError(
                f"{option} names {', '.join(map(repr, unknown))}, but the fields of "
                f"{cls.__name__} are {', '.join(declared)}"
            )


def _check_is_stored(cls: type, name: str) -> None:
    """Refuse a name under which an instance cannot hold a value."""
    if name in slots_of(cls) or name in getattr(cls, "_fields", ()):
        return
    if hasattr(inspect.getattr_static(cls, name, None), "__set__"):
        raise RegistrationError(
            f"{cls.__name__}.{name} is a property, which could change a value that is put back; "
            "name the attribute in which it keeps the value"
        )
    if not is_field_name(name) or not has_dict(cls):
        raise RegistrationError(f"{cls.__name__} can have no attribute {name!r}; leave it out")


def _check_unregistered(cls: type, options: Options) -> None:
    if cls in _OPTIONS:
        raise RegistrationError(
            f"{cls.__name__} is registered with {_OPTIONS[cls]}, so it cannot also be "
            f"registered with {options}; keep one registration"
        )
    if registry.is_registered(cls):
        raise RegistrationError(
            f"{cls.__name__} is already registered with torch or optree; remove that registration"
        )


def _check_names_are_free(cls: type, options: Options) -> None:
    """A class may take a name only from an earlier definition of itself."""
    names = (options.name, full_name(cls), *options.aliases)
    finders = (registry.class_saved_as, allowed_global)
    for name, holder in ((name, find(name)) for name in names for find in finders):
        if isinstance(holder, type) and full_name(holder) != full_name(cls):
            raise RegistrationError(
                f"{name!r} already stands for {full_name(holder)}, so {full_name(cls)} cannot "
                "use it; choose another name or alias"
            )
