"""Validating a contract file against the published schema, one node at a time.

That keeps the validator from recursing as deep as the inputs nest, and lets a reader stop at a
limit before the rest of the file has been looked at.
"""

from __future__ import annotations

import json
from functools import cache
from importlib import resources
from typing import Any

from jsonschema import Draft202012Validator

from exportkit._errors import FormatError
from exportkit._text import clipped


def validate(data: Any, version: int, definition: str | None, where: str) -> None:
    """Check `data`, but not its children, against a definition or else the whole schema."""
    error = next(_validator(version, definition).iter_errors(data), None)
    if error is None:
        return
    if error.validator == "maxItems":
        problem = f"it has more than {error.validator_value:,} items, which is the limit"
    else:
        problem = error.message.replace(repr(error.instance), clipped(repr(error.instance)))
    raise damaged(where + error.json_path.removeprefix("$"), clipped(problem, 300))


def damaged(where: str, problem: str) -> FormatError:
    place = f" at {where.removeprefix('.')}" if where else ""
    return FormatError(f"the contract is damaged{place}: {problem}")


@cache
def _validator(version: int, definition: str | None) -> Draft202012Validator:
    file = resources.files(__package__) / f"contract-{version}.schema.json"
    schema = json.loads(file.read_bytes())
    definitions = {**schema["$defs"], "child": True}
    root = schema if definition is None else definitions[definition]
    return Draft202012Validator({**root, "$defs": definitions})
