"""The members of a `.pt2` archive: a program's JSON, buffers that hold indices, and a contract."""

from __future__ import annotations

import itertools
import json
import math
import os
import struct
import sys
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import PurePosixPath
from typing import IO, Any

from exportkit._contract.limits.graph import MAX_STORED_ELEMENTS
from exportkit._errors import FormatError
from exportkit._formats.file_kinds import guess_zip, wrong_kind
from exportkit._formats.json_text import require_few_values
from exportkit._text import listed

MAX_UNPACKED_BYTES = 256 * 2**20
_MAX_JSON_VALUES = 2**24
_MAX_VALUES_PER_BYTE = 16
"""A program's JSON has about 2 values for each byte that it is packed in. A zip bomb has 500."""
_MAX_ELEMENTS_READ = 4 * MAX_STORED_ELEMENTS
_ALIGNMENT = 64

DTYPES = {
    1: "uint8",
    2: "int8",
    3: "int16",
    4: "int32",
    5: "int64",
    6: "float16",
    7: "float32",
    8: "float64",
    9: "complex32",
    10: "complex64",
    11: "complex128",
    12: "bool",
    13: "bfloat16",
    28: "uint16",
    29: "float8_e4m3fn",
    30: "float8_e5m2",
    31: "float8_e4m3fnuz",
    32: "float8_e5m2fnuz",
    33: "float8_e8m0fnu",
    34: "uint32",
    35: "uint64",
}
_ITEM_FORMATS = {
    "int8": "b",
    "int16": "h",
    "int32": "i",
    "int64": "q",
    "uint8": "B",
    "uint16": "H",
    "uint32": "I",
    "uint64": "Q",
}
_ZIP_ERRORS = (
    *(zipfile.BadZipFile, zlib.error, EOFError, OSError),
    *(OverflowError, RuntimeError, ValueError),
)
"""What `zipfile` raises for a damaged or encrypted archive."""


class Archive:
    """An open archive.

    Args:
        name: Which of its models to read. It is not needed if there is only one.

    Attributes:
        name: The name of that model.
        has_program: Whether the archive holds it as a saved program.
        has_package: Whether it holds it as an AOTInductor package. It may hold both.
    """

    def __init__(self, file: IO[bytes], name: str | None = None) -> None:
        with _reporting_damage():
            self._zip = zipfile.ZipFile(file)
        self._size, self._elements_left = file.seek(0, os.SEEK_END), _MAX_ELEMENTS_READ
        self._root, programs, packages = _find_models(self._zip)
        self.name = _chosen(programs if name is None and programs else programs | packages, name)
        self.has_program, self.has_package = self.name in programs, self.name in packages
        self._contract = str(self._root / "extra" / f"exportkit.{self.name}.contract.json")

    @cached_property
    def model(self) -> Any:
        """The JSON of the saved program."""
        member = self._members[self._root / "models" / f"{self.name}.json"]
        return self._json(member, "the program's JSON")

    def contract(self) -> bytes | None:
        """The contract that was embedded for the model."""
        member = self._member(self._contract)
        return None if member is None else self._read(member, "the contract")

    def wrapper_source(self) -> str:
        """The C++ source of the package's wrapper, or "" if it is not there."""
        folder = self._root / "data" / "aotinductor" / self.name
        found = (x for x in self._members if x.parent == folder and x.name.endswith("wrapper.cpp"))
        sources = (self._read(self._members[path], "the package's source") for path in found)
        return next(sources, b"").decode(errors="replace")

    def copy_with(self, contract: bytes, out: IO[bytes]) -> None:
        """Write the archive with this contract for the model, in place of any other."""
        with zipfile.ZipFile(out, "w") as copy:
            for path, member in self._members.items():
                if path != PurePosixPath(self._contract):
                    new = _aligned(member.filename, member.file_size, out.tell())
                    with copy.open(new, "w", force_zip64=True) as target:
                        target.writelines(self._pieces(member))
            copy.writestr(zipfile.ZipInfo(self._contract), contract)

    def member_of(self, name: str) -> str | None:
        """The member that holds the storage of a stored tensor, if it is known."""
        return self._tensors[name][0] if name in self._tensors else None

    def elements(self, name: str) -> list[int] | None:
        """The elements of a stored integer tensor in row-major order, or None if they are not read.

        That is so for a tensor that was pickled, for a fake one, in torch's older layout, and once
        too many elements have been read. An op that needs them is then unproven.
        """
        path, entry = self._tensors.get(name, ("", {}))
        member, order = self._member(path), self._member(str(self._root / "byteorder"))
        if member is None or entry["use_pickle"] or not member.file_size:
            return None
        if order is not None and self._read(order, "the byte order") != sys.byteorder.encode():
            return None
        meta = entry["tensor_meta"]
        sizes, strides = ([each["as_int"] for each in meta[key]] for key in ("sizes", "strides"))
        start, count = meta["storage_offset"]["as_int"], math.prod(map(int, sizes))
        cost = max(count, member.file_size // 8)
        is_valid = min((start, *sizes, *strides)) >= 0 and 0 < count <= MAX_STORED_ELEMENTS
        if not is_valid or cost > self._elements_left:
            return None
        self._elements_left -= cost
        storage = memoryview(self._read(member, name)).cast(_ITEM_FORMATS[DTYPES[meta["dtype"]]])  # type: ignore[call-overload]
        axes = (
            [index * step for index in range(n)] for n, step in zip(sizes, strides, strict=True)
        )
        return [storage[start + sum(steps)] for steps in itertools.product(*axes)]

    @cached_property
    def _members(self) -> dict[PurePosixPath, zipfile.ZipInfo]:
        return {PurePosixPath(member.filename): member for member in self._zip.infolist()}

    @cached_property
    def _tensors(self) -> dict[str, tuple[str, Any]]:
        """The member and the description of each stored tensor, by its qualified name."""
        found: dict[str, tuple[str, Any]] = {}
        for kind in ("constants", "weights"):
            folder = self._root / "data" / kind
            if member := self._member(str(folder / f"{self.name}_{kind}_config.json")):
                entries = self._json(member, f"the list of {kind}")["config"]
                found |= {key: (str(folder / x["path_name"]), x) for key, x in entries.items()}
        return found

    def _member(self, path: str) -> zipfile.ZipInfo | None:
        return self._members.get(PurePosixPath(path))

    def _json(self, member: zipfile.ZipInfo, title: str) -> Any:
        text = self._read(member, title)
        require_few_values(text, min(_MAX_JSON_VALUES, _MAX_VALUES_PER_BYTE * self._size), title)
        with _reporting_damage():
            return json.loads(text)

    def _read(self, member: zipfile.ZipInfo, title: str) -> bytes:
        if member.file_size > MAX_UNPACKED_BYTES:
            raise FormatError(
                f"{title} unpacks to more than {MAX_UNPACKED_BYTES >> 20} MiB, which is the limit; "
                "use InputContract.from_program"
            )
        return b"".join(self._pieces(member))

    def _pieces(self, member: zipfile.ZipInfo) -> Iterator[bytes]:
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise FormatError("the archive is compressed in a way that torch cannot read")
        with _reporting_damage(), self._zip.open(member) as stream:
            while piece := stream.read(2**20):
                yield piece


@contextmanager
def _reporting_damage() -> Iterator[None]:
    try:
        yield
    except _ZIP_ERRORS as error:
        raise FormatError(f"the archive is damaged or cut short: {error!s:.200}") from None


def _find_models(archive: zipfile.ZipFile) -> tuple[PurePosixPath, set[str], set[str]]:
    """The folder that holds the archive's members, and the names of its programs and packages."""
    paths = [PurePosixPath(name) for name in archive.namelist()]
    # The user's extra files may have any names, those of an archive's own members included.
    extras = {path.with_name("extra") for path in paths if path.name == "archive_format"}
    paths = [x for x in paths if not x.name.startswith(".") and extras.isdisjoint(x.parents)]
    programs = {(x.parents[1], x.stem) for x in paths if x.match("models/*.json")}
    packages = {(x.parents[3], x.parent.name) for x in paths if x.match("data/aotinductor/*/*")}
    if not (roots := {root for root, _ in programs | packages}):
        raise wrong_kind(guess_zip(archive.namelist()))
    if len(roots) > 1:
        raise FormatError(
            f"the archive holds several saved programs, in {listed(sorted(map(str, roots)))}; "
            "zip one of them alone"
        )
    return roots.pop(), {name for _, name in programs}, {name for _, name in packages}


def _chosen(names: set[str], name: str | None) -> str:
    if name is not None and name not in names:
        raise FormatError(f"the archive has no program {name!r}; it holds {listed(sorted(names))}")
    if name is None and len(names) > 1 and "model" not in names:
        raise FormatError(
            f"the archive holds several programs, {listed(sorted(names))}; "
            "pick one with name= or --name"
        )
    # `torch.export.load` too takes the one called "model".
    return name or ("model" if "model" in names else min(names))


def _aligned(name: str, size: int, position: int) -> zipfile.ZipInfo:
    """A member to write at this position, padded as torch does so that its data can be mapped."""
    member = zipfile.ZipInfo(name)
    member.file_size = size
    # The header has 30 bytes, the name, 4 bytes to announce the padding, and 20 for 64-bit sizes.
    padding = -(position + 30 + len(name.encode()) + 4 + 20) % _ALIGNMENT
    member.extra = struct.pack("<2sH", b"FB", padding) + bytes(padding)
    return member
