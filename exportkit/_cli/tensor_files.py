"""Reading named tensors from a safetensors or `.npz` file. Nothing is unpickled."""

from __future__ import annotations

import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from exportkit._errors import FormatError
from exportkit._formats.file_kinds import SAFETENSORS, guess_kind, guess_zip

SUFFIXES = (".safetensors", ".npz")
MAX_UNPACKED_BYTES = 2 * 2**30


def read_tensors(path: Path) -> dict[str, Any]:
    if path.suffix.lower() not in SUFFIXES:
        raise FormatError(
            f"cannot read the input {path}; give PATH=SHAPE, or a .safetensors or .npz file"
        )
    try:
        with path.open("rb") as file:
            start = file.read(512)
        if start.startswith((b"PK\x03\x04", b"PK\x05\x06")):  # The second is an empty archive.
            return _read_npz(path)
        if (kind := guess_kind(start)) not in (None, SAFETENSORS):
            raise _wrong_kind(kind)
        return safetensors.torch.load_file(path)
    except Exception as error:  # NumPy lets the errors of Python's own parser through.
        raise FormatError(f"cannot read {path}: {error!s:.200}") from None


def _read_npz(path: Path) -> dict[str, Any]:
    with zipfile.ZipFile(path) as archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
            raise ValueError(
                f"it unpacks to more than {MAX_UNPACKED_BYTES >> 30} GiB, which is the limit; "
                "give the shapes instead"
            )
        # macOS adds a folder of its own to an archive that it zips.
        members = [name for name in archive.namelist() if not name.startswith("__MACOSX/")]
    if others := [name for name in members if not name.endswith(".npy")]:
        raise _wrong_kind(guess_zip(others))
    with np.load(path, allow_pickle=False) as arrays:
        return {x.removesuffix(".npy"): _as_tensor(np.asarray(arrays[x])) for x in members}


def _wrong_kind(kind: str) -> ValueError:
    return ValueError(f"it seems to be {kind}; expected a .safetensors or .npz file")


def _as_tensor(array: np.ndarray[Any, Any]) -> Any:
    """An array of a type that torch lacks, such as text, stays as it is."""
    try:
        return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), copy=False))
    except TypeError:
        return array
