"""How tensors, lists and errors read in messages. Nothing here imports torch."""

from __future__ import annotations

import dataclasses
import difflib
import math
import re
import sys
from collections.abc import Iterable, Sequence
from typing import Any

MAX_SHOWN = 12
"""The most problems that the text of an error shows, and the most items that a message lists."""

_SHORT_KINDS = {"float": "f", "bfloat": "bf", "int": "i", "uint": "u", "complex": "c"}


def torch_name(value: object) -> str:
    """The name of a dtype, layout or device: `float32` for `torch.float32`."""
    return str(value).removeprefix("torch.")


def short_dtype(dtype: object) -> str:
    """`f32` for `float32`, `bf16` for `bfloat16`, `bool` for `bool`."""
    return re.sub(r"^\D*", lambda kind: _SHORT_KINDS.get(kind[0], kind[0]), torch_name(dtype))


def tensor_type(dtype: object, sizes: Iterable[object]) -> str:
    """A dtype and a shape, such as `f32[batch, 8]`."""
    return f"{short_dtype(dtype)}[{', '.join(map(str, sizes))}]"


def type_of(value: Any) -> str:
    """`f32[2, 8]` for a tensor, and the name of its class for anything else."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.is_tensor(value):
        return type(value).__name__
    return tensor_type(value.dtype, ["nested"] if value.is_nested else value.shape)


def full_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def short_type(name: str) -> str:
    """The name of a class without its module."""
    return name.rpartition(".")[2]


def clipped(text: str, length: int = 80) -> str:
    return text if len(text) <= length else f"{text[: length - 3]}..."


def listed(items: Iterable[str]) -> str:
    """`a, b and c`, cut short if there are many."""
    items = list(items)
    if len(items) > MAX_SHOWN:
        items[MAX_SHOWN:] = [f"{len(items) - MAX_SHOWN:,} more"]
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def table(rows: Sequence[Sequence[str]], numbers: int) -> str:
    """Rows as lines with aligned columns. The last `numbers` columns are aligned on the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    aligns = ["<"] * (len(widths) - numbers) + [">"] * numbers
    cells = (zip(row, aligns, widths, strict=True) for row in rows)
    return "\n".join(
        "  ".join(f"{x:{to}{width}}" for x, to, width in row).rstrip() for row in cells
    )


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {plural or f'{noun}s'}"


def did_you_mean(name: str, choices: Iterable[str], otherwise: str) -> str:
    """A question that offers the choice most like `name`, or `otherwise` if none is close."""
    close = difflib.get_close_matches(name[:100], list(choices), n=1)
    return f"did you mean {close[0]}?" if close else otherwise


def error_summary(error: BaseException, length: int = 200) -> str:
    """An error's type and first paragraph. torch goes on with pages of hints for its developers."""
    paragraph = re.split(r"(?<!:)\n\n|\nFor more help|\n +Hint:", str(error).strip())[0]
    return f"{type(error).__name__}: {clipped(paragraph, length)}".removesuffix(": ")


def because(reason: str) -> str:
    """A reason in parentheses, to follow a statement, or nothing if there is none."""
    return f" ({reason})" if reason else ""


def octal_escaped(text: str, also: str = "") -> str:
    """The text for a string literal of C or of protobuf. `?` could start a trigraph in C."""
    special = f'"\\?{also}'.encode()
    encoded = text.encode(errors="backslashreplace")
    return "".join(chr(x) if 32 <= x < 127 and x not in special else f"\\{x:03o}" for x in encoded)


def json_safe(value: object, depth: int = 2) -> Any:
    """The value as strict JSON of bounded size. What JSON cannot hold becomes text."""
    if isinstance(value, bool | None) or (isinstance(value, float) and math.isfinite(value)):
        return value
    if isinstance(value, int):
        return value if value.bit_length() <= 64 else "a huge number"
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, dict | list | tuple):
        if not depth or len(value) > MAX_SHOWN:
            return f"a {type(value).__name__} of {len(value):,}"
        if isinstance(value, dict):
            return {str(json_safe(key, 0)): json_safe(x, depth - 1) for key, x in value.items()}
        return [json_safe(item, depth - 1) for item in value]
    text = value if isinstance(value, str) else torch_name(value)
    return clipped(text, 300).encode(errors="backslashreplace").decode()
