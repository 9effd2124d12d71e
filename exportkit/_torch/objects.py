"""Custom objects: instances of TorchBind classes, and of Python classes registered with torch."""

from typing import Any

import torch

from exportkit._torch import private_names
from exportkit._torch.trees.nodes import script_type_name
from exportkit._torch.versions import is_at_least

with private_names():
    from torch._library.fake_class_registry import has_fake_class, tracing_with_real
    from torch._library.opaque_object import get_opaque_type_name

KEEPS_PYTHON_OBJECT_NAMES = is_at_least("2.16")
"""Whether `run_decompositions` keeps the name of a weight that is a Python object."""


def object_class(value: Any) -> str | None:
    """The name under which torch knows the class of a custom object, or None for anything else."""
    if isinstance(value, torch.ScriptObject):
        return script_type_name(value)
    try:
        return get_opaque_type_name(type(value))
    except ValueError:
        return None


def why_not_addable(value: Any) -> str | None:
    """Why a program that is given this custom object could not be decomposed, and the way out."""
    name = object_class(value)
    if not isinstance(value, torch.ScriptObject):
        if KEEPS_PYTHON_OBJECT_NAMES:
            return None
        return f"this torch loses the name of a Python object such as {name}. Use torch 2.16"
    if tracing_with_real(value) or (hasattr(value, "__obj_flatten__") and has_fake_class(name)):
        return None
    return f"torch cannot trace it. Give {name} an __obj_flatten__ method and a fake class"
