"""Custom objects: instances of TorchBind classes, and of Python classes registered with torch."""

from typing import Any

import torch
from torch._library.fake_class_registry import has_fake_class, tracing_with_real
from torch._library.opaque_object import get_opaque_type_name


def object_class(value: Any) -> str | None:
    """The name under which torch knows the class of a custom object, or None for anything else."""
    if isinstance(value, torch.ScriptObject):
        return str(value._type().qualified_name())  # type: ignore[attr-defined]
    try:
        return get_opaque_type_name(type(value))
    except ValueError:
        return None


def is_traceable(value: Any) -> bool:
    """Whether torch can decompose or retrace a program that holds this custom object."""
    if not isinstance(value, torch.ScriptObject) or tracing_with_real(value):
        return True
    return hasattr(value, "__obj_flatten__") and has_fake_class(object_class(value))
