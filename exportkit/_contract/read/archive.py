"""Reading the members of a `.pt2` archive: the model's JSON, and buffers that hold indices."""

from __future__ import annotations

import itertools
import json
import math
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
from exportkit._text import listed

MAX_UNPACKED_BYTES = 256 * 2**20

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
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError)
"""What `zipfile` raises for a damaged or encrypted archive."""


class Archive:
    """An open archive.

    Args:
        name: Which of its programs to read. It is not needed if there is only one.

    Attributes:
        model: The JSON of that program.
    """

    def __init__(self, file: IO[bytes], name: str | None = None) -> None:
        with _reporting_damage():
            self._zip = zipfile.ZipFile(file)
            member = _find_model(self._zip, name)
            self._path = PurePosixPath(member.filename)
            self.model = json.loads(self._read(member, "the program's JSON"))

    def member_of(self, name: str) -> str | None:
        """The member that holds the storage of a stored tensor, if it is known."""
        return self._tensors[name][0] if name in self._tensors else None

    def elements(self, name: str) -> list[int] | None:
        """The elements of a stored integer tensor in row-major order, or None if there are none.

        That is so for a tensor that was pickled, for a fake one, and in torch's older layout.
        """
        path, entry = self._tensors.get(name, ("", {}))
        member, order = self._member(path), self._member(str(self._root / "byteorder"))
        if member is None or entry["use_pickle"] or not 0 < member.file_size <= MAX_UNPACKED_BYTES:
            return None
        if order is not None and self._read(order, "the byte order") != sys.byteorder.encode():
            return None
        meta = entry["tensor_meta"]
        sizes, strides = ([each["as_int"] for each in meta[key]] for key in ("sizes", "strides"))
        if math.prod(sizes) > MAX_STORED_ELEMENTS or not all(sizes):
            return None
        storage = memoryview(self._read(member, name)).cast(_ITEM_FORMATS[DTYPES[meta["dtype"]]])  # type: ignore[call-overload]
        axes = (
            [index * step for index in range(n)] for n, step in zip(sizes, strides, strict=True)
        )
        start = meta["storage_offset"]["as_int"]
        return [storage[start + sum(steps)] for steps in itertools.product(*axes)]

    @property
    def _root(self) -> PurePosixPath:
        return self._path.parent.parent

    @cached_property
    def _tensors(self) -> dict[str, tuple[str, Any]]:
        """The member and the description of each stored tensor, by its qualified name."""
        found: dict[str, tuple[str, Any]] = {}
        for kind in ("constants", "weights"):
            folder = self._root / "data" / kind
            if member := self._member(str(folder / f"{self._path.stem}_{kind}_config.json")):
                entries = json.loads(self._read(member, f"the list of {kind}"))["config"]
                found |= {key: (str(folder / x["path_name"]), x) for key, x in entries.items()}
        return found

    def _member(self, path: str) -> zipfile.ZipInfo | None:
        return self._zip.NameToInfo.get(path)

    def _read(self, member: zipfile.ZipInfo, title: str) -> bytes:
        if member.file_size > MAX_UNPACKED_BYTES:
            raise FormatError(
                f"{title} unpacks to more than {MAX_UNPACKED_BYTES >> 20} MiB, which is the limit; "
                "use InputContract.from_program"
            )
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise FormatError("the archive is compressed in a way that torch cannot read")
        with _reporting_damage(), self._zip.open(member) as stream:
            return stream.read(member.file_size)


@contextmanager
def _reporting_damage() -> Iterator[None]:
    try:
        yield
    except _ZIP_ERRORS as error:
        raise FormatError(f"the archive is damaged or cut short: {error!s:.200}") from None


def _find_model(archive: zipfile.ZipFile, name: str | None) -> zipfile.ZipInfo:
    paths = {PurePosixPath(member.filename): member for member in archive.infolist()}
    # The user's extra files may have any names, those of an archive's own members included.
    extras = {path.with_name("extra") for path in paths if path.name == "archive_format"}
    found = [
        path
        for path in paths
        if path.match("models/*.json")
        and not path.name.startswith(".")
        and extras.isdisjoint(path.parents)
    ]
    if not found:
        raise wrong_kind(guess_zip(archive.namelist()))
    if len(roots := {str(path.parent.parent) for path in found}) > 1:
        raise FormatError(
            f"the archive holds several saved programs, in {listed(sorted(roots))}; "
            "zip one of them alone"
        )
    models = {path.stem: paths[path] for path in found}
    if name is not None and name not in models:
        raise FormatError(f"the archive has no program {name!r}; it holds {listed(sorted(models))}")
    if name is None and len(models) > 1 and "model" not in models:
        raise FormatError(
            f"the archive holds several programs, {listed(sorted(models))}; "
            "pick one with name= or --name"
        )
    # `torch.export.load` too takes the one called "model".
    return models.get("model" if name is None else name) or models.popitem()[1]
