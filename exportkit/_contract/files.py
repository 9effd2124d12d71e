"""Opening a contract file or an archive. Its content says which, and its name does not matter."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from exportkit._contract.json.read import read_contract
from exportkit._contract.json.write import MAX_BYTES, write_contract
from exportkit._contract.read.archive import Archive
from exportkit._contract.read.saved_program import read_saved_program
from exportkit._contract.spec import Spec
from exportkit._errors import FormatError, UnsupportedError


@dataclass(frozen=True)
class Loaded:
    spec: Spec
    unread: frozenset[str] = frozenset()
    """For an archive, the paths of the tensors whose data the graph never reads."""


def load(path: str | os.PathLike[str], name: str | None = None) -> Loaded:
    """`name` picks a program of an archive. A contract file holds only one."""
    with Path(path).open("rb") as file:
        try:
            return _load(file, name)
        except (FormatError, UnsupportedError) as error:
            raise FormatError(f"cannot read {path}: {error}") from None


def _load(file: IO[bytes], name: str | None) -> Loaded:
    start = file.read(2)
    if start != b"PK":
        return Loaded(read_contract(start + file.read(MAX_BYTES)))
    if not file.seekable():
        raise FormatError("an archive cannot be read from a pipe; save it to a file first")
    spec, unread = read_saved_program(Archive(file, name))
    # Writing and reading the spec subjects an archive to all the checks that a contract file gets.
    return Loaded(read_contract(write_contract(spec)), unread)
