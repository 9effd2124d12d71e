"""Saying what a file seems to be, when it is not of the kind that was expected."""

from __future__ import annotations

import re
from collections.abc import Iterable

from exportkit._errors import FormatError

SAFETENSORS = "a safetensors file"
_STARTS = {
    rb"\s*\Z": "empty",
    rb"PK\x03\x04": "a zip archive, which from_file can open",
    rb"version https://git-lfs": "a Git LFS pointer, for `git lfs pull` to replace",
    rb"(?s)....\x00\x00\x00\x00\{": SAFETENSORS,
    rb"\x93NUMPY": "a NumPy array",
    rb"\x80[\x02-\x05]": "a pickle",
    rb"\x08[\x01-\x20][\x12\x3a]": "an ONNX model, which from_file can open",
    rb"GGUF": "a GGUF model",
    rb"(?s)....ET\d\d": "an ExecuTorch program",
    rb"\x1f\x8b": "compressed with gzip",
    rb"(?s).{257}ustar[\0 ]": "a tar archive that has to be unpacked first",
    rb"\0{8}": "filled with zeros, as an unfinished download is",
    rb"\s*<": "a web page or XML",
}
_MEMBERS = {
    r"^serialized_exported_program\.json$": "a program in torch's old format, to be saved again",
    r"/constants\.pkl$": "a TorchScript module",
    r"/data\.pkl$": "a checkpoint from torch.save",
    r"\.npy$": "a NumPy .npz file",
    r"\\models\\.*\.json$": "a program with backslashes in its paths, which torch cannot read",
    r"(?i)\.(pt2|onnx|json|npz|safetensors)$": "a zip archive that has to be unpacked first",
}


def guess_kind(content: bytes) -> str | None:
    """None if the content does not start as any known kind does."""
    return next((kind for start, kind in _STARTS.items() if re.match(start, content)), None)


def guess_zip(members: Iterable[str]) -> str:
    names = "\n".join(members)
    kinds = (kind for name, kind in _MEMBERS.items() if re.search(name, names, re.MULTILINE))
    return next(kinds, "a zip archive of other files")


def guess_json(document: object) -> str:
    match document:
        case {"graph_module": _}:
            return "the model.json from inside a .pt2 archive"
        case {"model_type": _}:
            return "the configuration of a transformers model"
    return 'JSON that lacks "format": "exportkit.contract"'


def wrong_kind(kind: str) -> FormatError:
    return FormatError(f"it seems to be {kind}; expected a contract file, a .pt2 or an .onnx file")
