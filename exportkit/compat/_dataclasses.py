"""Registering a dataclass in the form that torch gives it, so that saved files carry over."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from exportkit._pytree.register import Options, register_node
from exportkit._text import full_name
from exportkit._torch.trees.pytree import pytree
from exportkit._torch.trees.registry import NodeFunctions
from exportkit.compat._errors import raising


def register_dataclass_as_pytree_node(
    cls: type[Any],
    flatten_fn: Callable[[Any], tuple[list[Any], Any]] | None = None,
    unflatten_fn: Callable[[Iterable[Any], Any], Any] | None = None,
    *,
    serialized_type_name: str | None = None,
    to_dumpable_context: Callable[[Any], Any] | None = None,
    from_dumpable_context: Callable[[Any], Any] | None = None,
    return_none_fields: bool = False,
) -> None:
    """Make a dataclass a pytree node. A second call for one class warns, and replaces the first.

    Args:
        cls: The dataclass.
        flatten_fn: Returns the children and the context of an instance. The default context is two
            lists: the names of the children, and of the fields that were left out for being None.
        unflatten_fn: Builds an instance from children and a context.
        serialized_type_name: What saved programs call the class; by default `module.qualname`.
        to_dumpable_context: Turns a context into JSON data, if it is not JSON data already.
        from_dumpable_context: Its inverse.
        return_none_fields: Whether a field that is None is a child too.

    Raises:
        AssertionError: `cls` is not a dataclass.
        ValueError: Only one of the two context functions is given, or another class has the name.
    """
    if not dataclasses.is_dataclass(cls):
        raise AssertionError(f"{cls} is not a dataclass; put @dataclass above its definition")
    if (to_dumpable_context is None) != (from_dumpable_context is None):
        raise ValueError("give both to_dumpable_context and from_dumpable_context, or neither")
    fields = dataclasses.fields(cls)
    names, derived = [f.name for f in fields], {f.name for f in fields if not f.init}
    functions = NodeFunctions(
        flatten_fn or functools.partial(_flatten, names, return_none_fields),
        unflatten_fn or functools.partial(_unflatten, cls, derived),
        _child_names,
        to_dumpable_context,
        from_dumpable_context,
        key=pytree.MappingKey,
    )
    with raising(ValueError):
        register_node(cls, functions, Options(serialized_type_name or full_name(cls)))


def _flatten(names: list[str], keep_none: bool, instance: object) -> tuple[list[Any], Any]:
    children = [name for name in names if keep_none or getattr(instance, name) is not None]
    nones = [name for name in names if name not in children]
    return [getattr(instance, name) for name in children], [children, nones]


def _unflatten(cls: type[Any], derived: set[str], children: Iterable[Any], context: Any) -> Any:
    """Run `__init__`, which the class may rely on, and then undo any change it made to a field."""
    names, nones = context
    values = {**dict.fromkeys(nones), **dict(zip(names, children, strict=True))}
    instance = cls(**{name: value for name, value in values.items() if name not in derived})
    for name, value in values.items():
        if name in derived or getattr(instance, name) is not value:
            object.__setattr__(instance, name, value)
    return instance


def _child_names(context: Any) -> Sequence[str]:
    """A custom flatten function names its children only if its context has the default form."""
    match context:
        case [list() | tuple() as names, list() | tuple()]:
            return names
    return ()
