"""torch's registry of container classes, for code that must not be the first to import torch.

Until torch is imported no class is registered, and each goes by its `module.qualname`.
"""

from __future__ import annotations

import sys
from functools import cache
from typing import Any

from exportkit._text import full_name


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
