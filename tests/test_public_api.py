"""The public API is kept for good. Additions go into public_api.txt; nothing leaves it.

`python -m tests.test_public_api > tests/public_api.txt` writes the list.
"""

import dataclasses
import inspect
import re
import subprocess
import sys
from functools import cached_property
from pathlib import Path

import click
import pytest

import exportkit
import exportkit.compat
import exportkit.testing
from exportkit._cli.commands import main

ROOT = Path(__file__).parent.parent


def signature(function):
    """Names, kinds and defaults. Annotations may be refined."""
    parameters = inspect.signature(function).parameters.values()
    bare = [parameter.replace(annotation=parameter.empty) for parameter in parameters]
    return str(inspect.Signature(bare))


def describe(name, value):
    if not inspect.isclass(value):
        yield name + (signature(value) if callable(value) else "")
        return
    bases = [base.__name__ for base in value.__bases__ if base is not object]
    yield f"class {name}({', '.join(bases)})"
    fields = [f.name for f in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
    yield from (f"{name}.{field}" for field in fields if not field.startswith("_"))
    for key, member in sorted(vars(value).items()):
        if not key.startswith("_") and key not in fields:
            is_attribute = isinstance(member, property | cached_property)
            yield f"{name}.{key}{'' if is_attribute else signature(getattr(value, key))}"


def public_api():
    for module in (exportkit, exportkit.compat, exportkit.testing):
        for name in sorted(module.__all__):
            yield from describe(f"{module.__name__}.{name}", getattr(module, name))
    for command in (main, *main.commands.values()):
        words = [p.opts[-1] if isinstance(p, click.Option) else p.name for p in command.params]
        yield " ".join(["$", command.name, *words])


def test_the_api_is_the_listed_one():
    assert list(public_api()) == (ROOT / "tests/public_api.txt").read_text().splitlines()


def test_the_reference_has_every_name():
    listed = re.findall(r"^::: exportkit\.(\w+)$", (ROOT / "docs/api.md").read_text(), re.M)
    assert sorted(listed) == sorted(exportkit.__all__)


def test_importing_does_not_import_torch():
    code = "import sys, exportkit; exportkit.InputContract; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


def test_an_unknown_name_is_an_attribute_error():
    with pytest.raises(AttributeError, match="no_such_name"):
        exportkit.no_such_name  # noqa: B018


if __name__ == "__main__":
    print(*public_api(), sep="\n")
