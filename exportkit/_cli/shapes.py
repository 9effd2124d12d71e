"""Reading a tensor's type as people write it: `i64[4,600]`, `int64[4, 600]` or `4x600`."""

from __future__ import annotations

import re

import torch

from exportkit._errors import FormatError
from exportkit._text import clipped, short_dtype

_DTYPES = {name: value for name, value in vars(torch).items() if isinstance(value, torch.dtype)}
_DTYPES |= {short_dtype(name): dtype for name, dtype in _DTYPES.items() if name[-1].isdigit()}
_DTYPES |= {f"fp{bits}": _DTYPES[f"float{bits}"] for bits in (16, 32, 64)}

_TIMES = "[x*,\N{MULTIPLICATION SIGN}]"
_SIZES = rf"\d+(?:{_TIMES}\d+)*"
_DTYPE = r"[a-z]\w*"
_FORMS = (
    rf"(?:(?P<dtype>{_DTYPE}):?)?[\[(]{{1,2}}(?P<sizes>{_SIZES})?,?[\])]{{1,2}}",
    rf"(?:(?P<dtype>{_DTYPE}):)?(?P<sizes>{_SIZES})",
    rf"[\[(]?(?P<sizes>{_SIZES})[\])]?[x:](?P<dtype>{_DTYPE})",
)


def tensor_of(name: str, text: str, default_dtype: str) -> torch.Tensor:
    """A tensor of the type that `text` spells, which takes no memory."""
    plain = re.sub(r"torch\.(size)?|\s+(?!\d)|(?<!\d)\s+", "", text.lower())
    found = next(filter(None, (re.fullmatch(form, plain, re.ASCII) for form in _FORMS)), None)
    if found is None:
        raise FormatError(
            f"cannot read the shape in {name}={clipped(text)}; write it as i64[4,600] or 4x600, "
            "or give a .safetensors or .npz file of named tensors instead"
        )
    dtype = found["dtype"] or default_dtype.removeprefix("torch.")
    if dtype not in _DTYPES:
        raise FormatError(
            f"{name} has the unknown dtype {clipped(dtype)}; write it as f32, bf16, i64 or bool, "
            "or as torch does"
        )
    sizes = re.findall(r"\d+", found["sizes"] or "")
    if any(re.match(r"0\d", size) for size in sizes):
        raise FormatError(
            f"a size in {name}={clipped(text)} starts with 0; leave out thousands separators"
        )
    try:
        return torch.empty(tuple(map(int, sizes)), dtype=_DTYPES[dtype], device="meta")
    except (RuntimeError, TypeError, ValueError):
        raise FormatError(f"no tensor can be as large as {name}={clipped(text)}") from None
