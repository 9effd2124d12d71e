"""Taking the model's JSON out of a `.pt2` archive. No other member is opened."""

from __future__ import annotations

import json
import zipfile
import zlib
from pathlib import PurePosixPath
from typing import IO, Any

from exportkit._errors import FormatError
from exportkit._formats.file_kinds import guess_zip, wrong_kind
from exportkit._text import listed

MAX_UNPACKED_BYTES = 256 * 2**20

_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError)
"""What `zipfile` raises for a damaged or encrypted archive."""


def read_model_json(file: IO[bytes]) -> Any:
    try:
        with zipfile.ZipFile(file) as archive:
            member = _find_model(archive)
            if member.file_size > MAX_UNPACKED_BYTES:
                raise FormatError(
                    f"the program's JSON unpacks to more than {MAX_UNPACKED_BYTES >> 20} MiB, "
                    "which is the limit; use InputContract.from_program"
                )
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise FormatError("the archive is compressed in a way that torch cannot read")
            with archive.open(member) as stream:
                return json.loads(stream.read(member.file_size))
    except _ZIP_ERRORS as error:
        raise FormatError(f"the archive is damaged or cut short: {error!s:.200}") from None


def _find_model(archive: zipfile.ZipFile) -> zipfile.ZipInfo:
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
    if len(models) > 1 and "model" not in models:
        raise FormatError(
            f"the archive holds several programs, {listed(sorted(models))}; "
            "save the one that you mean with torch.export.save"
        )
    return models.get("model") or models.popitem()[1]
