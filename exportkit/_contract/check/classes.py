"""torch's registry of container classes, for code that must not be the first to import torch.

Until torch is imported no class is registered, and each goes by its `module.qualname`.
"""

from __future__ import annotations

import sys
from functools import cache
from typing import TYPE_CHECKING, Any

from exportkit._text import full_name

if TYPE_CHECKING:
    from exportkit._pytree.fields import Fields


@cache
def registry() -> Any:
    """The module `_torch.trees.nodes`. It imports torch, as any user of a registered class has."""
    from exportkit._torch.trees import nodes

    return nodes


def type_name(cls: type) -> str:
    return str(registry().type_name(cls)) if "torch" in sys.modules else full_name(cls)


def has_type(value: object, name: str) -> bool:
    if "torch" in sys.modules:
        return bool(registry().has_type(value, name))
    return full_name(type(value)) == name


def is_node(value: object) -> bool:
    return "torch" in sys.modules and bool(registry().is_node(value))


def node_class(name: str) -> type | None:
    found: type | None = registry().node_class(name) if "torch" in sys.modules else None
    return found


def registered_fields(cls: type) -> Fields | None:
    """How to read and build a class, if `register_class` or `register_dataclass` registered it."""
    module = sys.modules.get("exportkit._pytree.fields")
    return None if module is None else module.REGISTERED.get(cls)


def build_record(cls: type, values: dict[Any, Any]) -> Any:
    """An instance with these fields. `__init__` could change the values, or refuse random ones."""
    if fields := registered_fields(cls):
        return fields.build(values)
    if issubclass(cls, tuple):
        return tuple.__new__(cls, values.values())
    record: object = object.__new__(cls)
    for name, value in values.items():
        object.__setattr__(record, name, value)
    return record
