"""Constant values as strict JSON, for the static fields of classes and for contract files.

Two values are the same constant when `json.dumps` of their encodings is equal: `1`, `1.0` and
`True` all differ, as do `0.0` and `-0.0`, and NaN is the same as NaN. The forms are listed in
docs/classes.md. Only decoding one of torch's own values imports torch.
"""

from __future__ import annotations

import enum
import reprlib
import sys
from collections.abc import Iterable
from typing import Any

from exportkit._errors import FormatError, UnsupportedError
from exportkit._text import full_name, short_type, torch_name

_TORCH_SINGLETONS = ("dtype", "layout", "memory_format")
_TOO_LONG = 10**4300  # Python refuses to write such an int as text.
_KNOWN_ENUMS: dict[str, type[enum.Enum]] = {}
_KNOWN_CLASSES: dict[str, type] = {}


def encode(value: object) -> Any:
    """The JSON data for a constant. Raises `UnsupportedError` for any other value."""
    if type(value) is int and abs(value) >= _TOO_LONG:
        raise UnsupportedError("an int of more than 4,300 digits cannot be stored as a constant")
    if value is None or type(value) in (bool, int, str):
        return value
    if type(value) is float:
        return {"float": repr(value)}
    if type(value) is tuple or type(value) is list:
        return {type(value).__name__: [encode(item) for item in value]}
    if type(value) is dict:
        return {"dict": [[encode(key), encode(item)] for key, item in value.items()]}
    if isinstance(value, enum.Enum):
        return _encode_member(value)
    if isinstance(value, type) and is_known_class(value):
        return {"class": full_name(value)}
    return _encode_torch_value(value)


def decode(data: Any) -> Any:
    """The constant that `data` stands for. Raises `FormatError` if there is none.

    An enum must already be imported, and a class registered, since a file never makes this import
    a module.
    """
    match data:
        case None | bool() | int() | str():
            return data
        case {"float": str(text)}:
            return _float(text)
        case {"tuple": list(items)}:
            return tuple(map(decode, items))
        case {"list": list(items)}:
            return list(map(decode, items))
        case {"dict": list(pairs)}:
            return _decode_dict(pairs)
        case {"enum": str(name)}:
            return _decode_member(_find_enum(name), data)
        case {"class": str(name)}:
            if name not in _KNOWN_CLASSES:
                raise FormatError(
                    f"the class {name} is not registered; first call register_class for each class "
                    "that was registered when the program was saved"
                )
            return _KNOWN_CLASSES[name]
    return _decode_torch_value(data)


# The example inputs in a saved program name this function by the path that it had at first.
decode.__module__ = "exportkit._pytree.constants"


def describe(data: Any) -> str:
    """The constant as a user would type it. Raises `FormatError` if `data` is malformed."""
    match data:
        case None | bool() | int() | str():
            return repr(data)
        case {"float": str(text)}:
            return f"float({text!r})" if text in ("nan", "inf", "-inf") else repr(_float(text))
        case {"tuple": list(items)}:
            return f"({', '.join(map(describe, items))}{',' if len(items) == 1 else ''})"
        case {"list": list(items)}:
            return f"[{', '.join(map(describe, items))}]"
        case {"dict": list(pairs)}:
            entries = (f"{describe(key)}: {describe(item)}" for key, item in _checked(pairs))
            return f"{{{', '.join(entries)}}}"
        case {"enum": str(name), "member": str(member)}:
            return f"{_short_name(name)}.{member}"
        case {"enum": str(name), "bits": int(bits)}:
            return f"{_short_name(name)}({bits})"
        case {"class": str(name)}:
            return short_type(name)
    return _describe_torch_value(data)


def remember_enum(cls: type[enum.Enum], module: str, qualname: str) -> str:
    """Let `decode` find an enum that was saved from this place, and return its saved name."""
    name = f"{module}:{qualname}"
    _KNOWN_ENUMS[name] = cls
    return name


def remember_class(cls: type, former_names: Iterable[str]) -> None:
    """Let a class be a constant. A file can name no other classes than these."""
    _KNOWN_CLASSES.update(dict.fromkeys([*former_names, full_name(cls)], cls))


def is_known_class(cls: type) -> bool:
    return full_name(cls) in _KNOWN_CLASSES


def _encode_member(member: enum.Enum) -> Any:
    cls = type(member)
    name = remember_enum(cls, cls.__module__, cls.__qualname__)
    if member.name in cls.__members__:
        return {"enum": name, "member": member.name}
    if isinstance(member, enum.Flag):
        return {"enum": name, "bits": member.value}
    raise UnsupportedError(f"{member!r} cannot be stored, as it is not a declared member")


def _find_enum(name: str) -> type[enum.Enum]:
    if name in _KNOWN_ENUMS:
        return _KNOWN_ENUMS[name]
    module, _, qualname = name.partition(":")
    found: object = sys.modules.get(module)
    for part in qualname.split("."):
        # getattr could run a module's __getattr__, which may import.
        found = getattr(found, "__dict__", {}).get(part)
    if isinstance(found, type) and issubclass(found, enum.Enum):
        return found
    raise FormatError(f"the enum {qualname} is not defined; import {module} first")


def _decode_member(cls: type[enum.Enum], data: Any) -> enum.Enum:
    match data:
        case {"member": str(member)} if member in cls.__members__:
            return cls[member]
        case {"bits": int(bits)} if issubclass(cls, enum.Flag):
            try:
                return cls(bits)
            except ValueError:
                pass
    raise FormatError(f"{describe(data)} was saved, but {cls.__name__} has no such member")


def _short_name(name: str) -> str:
    return name.partition(":")[2].rpartition("<locals>.")[2]


def _encode_torch_value(value: Any) -> Any:
    if torch := sys.modules.get("torch"):
        if type(value) is torch.device:
            return {"device": str(value)}
        if type(value) is torch.Size and all(type(size) is int for size in value):
            return {"size": list(value)}
        for kind in _TORCH_SINGLETONS:
            if type(value) is getattr(torch, kind):
                return {kind: torch_name(value)}
    raise UnsupportedError(
        f"a value of type {type(value).__qualname__} cannot be stored as a constant; use None, a "
        "bool, int, float or str, an enum member, a registered class, a torch dtype, device, "
        "layout, memory_format or Size, or a tuple, list or dict of these"
    )


def _decode_torch_value(data: Any) -> Any:
    description = _describe_torch_value(data)
    import torch

    if "size" in data:
        return torch.Size(data["size"])
    ((kind, name),) = data.items()
    if kind == "device":
        try:
            return torch.device(name)
        except RuntimeError:
            pass
    elif type(value := vars(torch).get(name)) is getattr(torch, kind):
        return value
    raise FormatError(f"{description} is not a {kind} in torch {torch.__version__}")


def _describe_torch_value(data: Any) -> str:
    match list(data.items()) if isinstance(data, dict) else None:
        case [("device", str(name))]:
            return f"torch.device({name!r})"
        case [("size", list(sizes))] if all(type(size) is int for size in sizes):
            return f"torch.Size({sizes})"
        case [(kind, str(name))] if kind in _TORCH_SINGLETONS:
            return f"torch.{name}"
    raise _malformed(data)


def _float(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise _malformed({"float": text}) from None


def _decode_dict(pairs: list[Any]) -> dict[Any, Any]:
    try:
        return {decode(key): decode(item) for key, item in _checked(pairs)}
    except TypeError:
        raise _malformed({"dict": pairs}) from None


def _checked(pairs: list[Any]) -> list[Any]:
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise _malformed({"dict": pairs})
    return pairs


def _malformed(data: object) -> FormatError:
    return FormatError(f"{reprlib.repr(data)} is not a stored constant")
