"""Every example in the README, the docs, the docstrings and examples/ runs."""

import doctest
import importlib
import pkgutil
import re
import runpy
import shlex
import sys
import types
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner

import exportkit
from exportkit import compat
from exportkit._cli.commands import main

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"^```(python|pycon|console)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
GUIDES = ROOT / "docs" / "guides"
# The guides download pretrained models, so `make models` runs them.
PAGES = [
    pytest.param(page, id=page.name, marks=[pytest.mark.slow] if page.parent == GUIDES else [])
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
    if BLOCK.search(page.read_text(encoding="utf-8"))
]
# The service downloads a model and the back end is slow, so `make models` runs them.
SLOW = {"serve.py", "backend.py"}
EXAMPLES = sorted(path for path in (ROOT / "examples").glob("*.py") if path.name not in SLOW)
MODULES = [
    module.name
    for module in pkgutil.walk_packages(exportkit.__path__, "exportkit.")
    if not module.name.endswith("__main__")
]
DOCSTRINGS = [
    test
    for name in MODULES
    for test in doctest.DocTestFinder().find(importlib.import_module(name))
    if test.examples
]


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_doctest(test, namespace):
    test.globs = namespace
    report = []
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS, verbose=False)
    assert not runner.run(test, out=report.append, clear_globs=False).failed, "".join(report)


def run_commands(session):
    for command, output in re.findall(r"^\$ exportkit (.*)\n((?:(?!\$ ).*\n)*)", session, re.M):
        assert CliRunner().invoke(main, shlex.split(command)).output == output


@pytest.mark.parametrize("page", PAGES)
def test_page(page, monkeypatch):
    """A page's `python` blocks run, and its `pycon` and `console` blocks print what they show."""
    module = types.ModuleType(page.stem.replace("-", "_") + "_page")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    text = page.read_text(encoding="utf-8")
    for block in BLOCK.finditer(text):
        line = text.count("\n", 0, block.start(2))
        if block[1] == "python":
            exec(compile("\n" * line + block[2], str(page), "exec"), vars(module))
        elif block[1] == "console":
            run_commands(block[2])
        else:
            # A page shows an empty line of output as it is, where doctest needs a marker.
            session = re.sub(r"(?m)^\n(?!>>>)", "<BLANKLINE>\n", block[2])
            test = doctest.DocTestParser().get_doctest(session, {}, page.name, str(page), line)
            run_doctest(test, vars(module))


@pytest.mark.parametrize("test", DOCSTRINGS, ids=lambda test: test.name)
def test_docstring(test):
    """Docstring examples may use `torch` and `ek` without importing them."""
    run_doctest(test, {"torch": torch, "ek": exportkit, "__name__": __name__})


@pytest.mark.long
@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example.name)
def test_example(example, capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", [str(example)])
    runpy.run_path(str(example), run_name="__main__")
    assert capsys.readouterr().out


def test_the_api_page_of_compat_has_every_name():
    page = (ROOT / "docs/api-compat.md").read_text(encoding="utf-8")
    assert sorted(re.findall(r"(?m)^::: exportkit\.compat\.(\w+)$", page)) == sorted(compat.__all__)
