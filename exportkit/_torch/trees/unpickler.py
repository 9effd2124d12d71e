"""Adding to what `torch.load(weights_only=True)` accepts."""

from __future__ import annotations

from typing import Any

from exportkit._torch import private_names

with private_names():
    from torch import _weights_only_unpickler

_ALLOWED: dict[str, Any] = {}


def allow_global(name: str, value: Any) -> None:
    """Let a pickle that names this global have `value`, in place of any earlier one."""
    if name in _ALLOWED:
        # torch keeps a set of pairs, and would pick either of two with one name.
        _weights_only_unpickler._remove_safe_globals([(_ALLOWED[name], name)])
    _ALLOWED[name] = value
    _weights_only_unpickler._add_safe_globals([(value, name)])


def allowed_global(name: str) -> Any:
    """The value that `allow_global` last gave this name, or None."""
    return _ALLOWED.get(name)
