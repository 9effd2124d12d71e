"""Storing a contract inside the file of its model."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO

from exportkit._contract.contract import InputContract
from exportkit._contract.deployed.onnx_file import OnnxFile
from exportkit._contract.deployed.onnx_ports import match_onnx
from exportkit._contract.deployed.package import require_same_source
from exportkit._contract.deployed.ports import misfit
from exportkit._contract.diff.api import diff
from exportkit._contract.diff.result import UNDECIDED
from exportkit._contract.files import open_model, reading
from exportkit._contract.json.write import write_contract
from exportkit._contract.plan import Plan
from exportkit._contract.read.archive import Archive
from exportkit._contract.read.saved_program import MALFORMED, read_saved_program
from exportkit._errors import FormatError


def embed(plan: Plan, path: str | os.PathLike[str], name: str | None) -> None:
    text = write_contract(plan.spec).encode()
    target = Path(path).resolve()  # Replacing a link would leave its file without the contract.
    target.stat()  # For a file that is missing, this raises the error that names it.
    with tempfile.TemporaryDirectory(prefix=".exportkit-", dir=target.parent) as folder:
        copy = Path(folder, target.name)
        with target.open("rb") as file, reading(path):
            write = _writer(plan, open_model(file, name), text)
            with copy.open("wb") as out:
                write(out)
                out.flush()
                os.fsync(out.fileno())
        shutil.copymode(target, copy)
        copy.replace(target)


def _writer(
    plan: Plan, model: Archive | OnnxFile | None, text: bytes
) -> Callable[[IO[bytes]], None]:
    """Raises `GraphError` unless the contract fits the model."""
    if model is None:
        raise FormatError("it is no saved program, AOTInductor package or ONNX model")
    if isinstance(model, OnnxFile):
        match_onnx(plan, *model.ports())
    else:
        if model.has_package:
            try:
                require_same_source(plan, model.wrapper_source())
            except MALFORMED as error:
                raise FormatError(f"the package's source is damaged: {error!r:.200}") from None
        if model.has_program:
            _require_as_narrow(plan, model)
    return partial(model.copy_with, text)


def _require_as_narrow(plan: Plan, archive: Archive) -> None:
    """A saved program has a contract of its own, which must accept all that this one does.

    What `diff` cannot decide is let through, as `load` holds each call to both contracts.
    """
    own, _ = read_saved_program(archive)
    given = InputContract(replace(plan.spec, ignore=frozenset()))
    changes = (x for x in diff(given, InputContract(own)).changes if x.kind != UNDECIDED)
    if breaks := [str(each) for each in changes if each.breaking or each.kind == "output"]:
        raise misfit("saved program", ["compared with the contract, the program differs:", *breaks])
