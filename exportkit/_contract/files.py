"""Opening a contract file or a model's file. Its content says which, whatever its name."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from io import BufferedReader
from pathlib import Path

from exportkit._contract.deployed.onnx_file import OnnxFile
from exportkit._contract.deployed.ports import Port
from exportkit._contract.json.read import read_contract
from exportkit._contract.json.write import MAX_BYTES, write_contract
from exportkit._contract.read.archive import Archive
from exportkit._contract.read.saved_program import read_saved_program
from exportkit._contract.spec import Spec
from exportkit._errors import FormatError, UnsupportedError
from exportkit._formats.file_kinds import SAFETENSORS, guess_kind

# An ONNX model starts with its first field, `ir_version`.
_STARTS = (b"PK", b"\x08")


@dataclass(frozen=True)
class Loaded:
    spec: Spec
    unread: frozenset[str] = frozenset()
    """For a saved program, the paths of the tensors whose data the graph never reads."""
    ports: tuple[list[Port], list[Port]] | None = None
    """For an ONNX model, its inputs and outputs, if they were asked for."""


def load(path: str | os.PathLike[str], name: str | None = None, with_ports: bool = False) -> Loaded:
    """`name` picks a model of an archive. Any other file holds only one."""
    with Path(path).open("rb") as file, reading(path):
        if (model := open_model(file, name)) is None:
            return Loaded(read_contract(file.read(MAX_BYTES + 1)))
        if with_ports and isinstance(model, OnnxFile):
            return replace(contract_in(model), ports=model.ports())
        return contract_in(model)


@contextmanager
def reading(path: str | os.PathLike[str]) -> Iterator[None]:
    """Name the file in a `FormatError`."""
    try:
        yield
    except FormatError as error:
        raise FormatError(f"cannot read {path}: {error}") from None


def open_model(file: BufferedReader, name: str | None) -> Archive | OnnxFile | None:
    """None if the file is neither. It has then not been read."""
    start = file.peek(2)
    # A safetensors file starts with a length, which may have any bytes.
    if not start.startswith(_STARTS) or guess_kind(start) == SAFETENSORS:
        return None
    if not file.seekable():
        raise FormatError("an archive cannot be read from a pipe; save it to a file first")
    return Archive(file, name) if start.startswith(b"PK") else OnnxFile(file)


def contract_in(model: Archive | OnnxFile) -> Loaded:
    """The embedded contract, or else that of the saved program."""
    if (text := model.contract()) is not None:
        return Loaded(read_contract(text))
    if isinstance(model, OnnxFile) or not model.has_program:
        kind = "an ONNX model" if isinstance(model, OnnxFile) else "an AOTInductor package"
        raise FormatError(
            f"it is {kind} without a contract; store one in it with "
            "InputContract.from_program(program).embed(path)"
        )
    spec, unread = read_saved_program(model)
    try:
        text = write_contract(spec).encode()
    except UnsupportedError as error:
        raise FormatError(str(error)) from None
    # Writing and reading the spec subjects an archive to all the checks that a contract file gets.
    return Loaded(read_contract(text), unread)
