"""Adding to what `torch.load(weights_only=True)` accepts."""

from __future__ import annotations

import inspect
import itertools
import traceback
from typing import Any

from torch.serialization import add_safe_globals

from exportkit._torch import private_names

with private_names():
    from torch import _weights_only_unpickler

_ALLOWED: dict[str, Any] = {}


def allow_global(name: str, value: Any) -> None:
    """Let a pickle name this global, and load it as `value`, even if it had another value."""
    if name in _ALLOWED:
        # torch keeps a set of (value, name) pairs, and might pick the old value for this name.
        _weights_only_unpickler._remove_safe_globals([(_ALLOWED[name], name)])
    _ALLOWED[name] = value
    add_safe_globals([(value, name)])


def allowed_global(name: str) -> Any:
    """The value that `allow_global` last gave this name, or None."""
    return _ALLOWED.get(name)


def is_saving_examples() -> bool:
    """Whether the caller is being pickled by `torch.export.save`."""
    callers = itertools.islice(traceback.walk_stack(inspect.currentframe()), 20)
    return any(frame.f_code.co_name == "serialize_torch_artifact" for frame, _ in callers)
