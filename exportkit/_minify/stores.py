"""Where the values of a run are kept until they are needed: in memory, or in files.

A store takes a value and returns a function that loads it.
"""

from __future__ import annotations

import os
import tempfile
import uuid
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch

Load = Callable[[], Any]
Store = Callable[[Any], Load]


@contextmanager
def open_store(folder: str | os.PathLike[str] | None) -> Iterator[Store]:
    """A store that keeps tensors under `folder` until the block ends, or else in memory."""
    if folder is None:
        yield in_memory
        return
    parent = Path(folder).expanduser().resolve()
    parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="minify-", dir=parent) as own:
        yield partial(_on_disk, Path(own))


def in_memory(value: Any) -> Load:
    return lambda: value


def _on_disk(folder: Path, value: Any) -> Load:
    """Save a tensor in a file of its own, which is deleted when its loader is freed."""
    if not isinstance(value, torch.Tensor):
        return in_memory(value)
    path = folder / f"{uuid.uuid4().hex}.pt"
    torch.save(value, path)
    load = partial(torch.load, path, weights_only=False)
    weakref.finalize(load, path.unlink, missing_ok=True)
    return load
