"""Reading named tensors from a safetensors or `.npz` file. Nothing is unpickled."""

from __future__ import annotations

import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from exportkit._errors import FormatError

SUFFIXES = (".safetensors", ".npz")
MAX_UNPACKED_BYTES = 2 * 2**30


def read_tensors(path: Path) -> dict[str, Any]:
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise FormatError(
            f"cannot read the input {path}; give PATH=SHAPE, or a .safetensors or .npz file"
        )
    try:
        return _read_npz(path) if suffix == ".npz" else safetensors.torch.load_file(path)
    except Exception as error:  # NumPy lets the errors of Python's own parser through.
        raise FormatError(f"cannot read {path}: {error!s:.200}") from None


def _read_npz(path: Path) -> dict[str, Any]:
    with zipfile.ZipFile(path) as archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
            raise ValueError(
                f"it unpacks to more than {MAX_UNPACKED_BYTES >> 30} GiB, which is the limit; "
                "give the shapes instead"
            )
    with np.load(path, allow_pickle=False) as arrays:
        return {name: _as_tensor(np.asarray(array)) for name, array in arrays.items()}


def _as_tensor(array: np.ndarray[Any, Any]) -> Any:
    """An array of a type that torch lacks, such as text, stays as it is."""
    try:
        return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), copy=False))
    except TypeError:
        return array
