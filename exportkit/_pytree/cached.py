"""Telling whether the value that an instance keeps for a `cached_property` may be dropped.

That value is no field, so a traced model computes it from the fields. The program is then wrong for
an instance on which another value was assigned, or whose fields have changed since. Python does not
record either, so the only way to tell is to compute the value again.
"""

from __future__ import annotations

import enum
from contextlib import suppress
from types import MemberDescriptorType
from typing import Any

import torch

from exportkit._pytree.storage import FieldStorage
from exportkit._tensors.compare import compare, leaves_by_path
from exportkit._torch.modes import has_values

_COMPARED = (torch.Tensor, int, float, str, enum.Enum, torch.dtype, torch.device)


def differing_cached(storage: FieldStorage, instance: object, names: list[str]) -> dict[str, Any]:
    """The value that the instance keeps under each of these names, where its fields give another.

    Nothing is found during a trace, where tensors have no values.
    """
    found = {}
    for name in () if torch.compiler.is_compiling() else names:
        with suppress(KeyError, AttributeError):  # No value is kept.
            is_slot = isinstance(getattr(type(instance), name), MemberDescriptorType)
            kept = object.__getattribute__(instance, name) if is_slot else vars(instance)[name]
            if not _follows_from_fields(storage, instance, name, kept):
                found[name] = kept
    return found


def _follows_from_fields(storage: FieldStorage, instance: object, name: str, kept: Any) -> bool:
    values = storage.read(instance)
    leaves = leaves_by_path([*values.values(), kept], "").values()
    if not all(has_values(leaf) for leaf in leaves if isinstance(leaf, torch.Tensor)):
        return True
    try:
        with torch.no_grad():
            computed = getattr(storage.build(values), name)
    except AttributeError:  # It needs more than the fields, so no traced model has read it.
        return True
    except Exception:
        return False
    return not compare(_comparable(kept), _comparable(computed))


def _comparable(value: Any) -> dict[str, Any]:
    """The leaves of a value. An object may equal only itself, so its class stands for it."""
    leaves = leaves_by_path(value, "").items()
    return {path: leaf if isinstance(leaf, _COMPARED) else type(leaf) for path, leaf in leaves}
