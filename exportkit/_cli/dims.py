"""From `batch=8 seq=512` on a command line to the value of each dim."""

from __future__ import annotations

import re
from collections.abc import Sequence

from exportkit._errors import FormatError

_PAIR = re.compile(r"(\w+)\s*=\s*(-?\d{1,30})(?:[\s,]+|$)")


def read_dims(words: Sequence[str]) -> dict[str, int]:
    """Pairs may be parted by spaces or commas, and may have spaces around `=`."""
    text, dims = " ".join(words).strip(), dict[str, int]()
    while text:
        if (pair := _PAIR.match(text)) is None:
            raise FormatError(f"cannot read {text!r:.60}; write each size as DIM=NUMBER: batch=8")
        if pair[1] in dims:
            raise FormatError(f"{pair[1]} is given twice")
        dims[pair[1]], text = int(pair[2]), text[pair.end() :]
    return dims
