"""Models written as source files, so that tests know their lines and can apply fixes to them."""

import itertools
import re
import subprocess
import sys
import tempfile
import textwrap
import types
from pathlib import Path

import torch

import exportkit as ek

_FOLDER = tempfile.TemporaryDirectory()
_numbers = itertools.count()
HEAD = "import torch\n\nclass Model(torch.nn.Module):\n    def forward(self, {}):\n"
FIRST_LINE = HEAD.count("\n") + 1


def imported(path, package=""):
    """A new module with the code in a file."""
    name = f"{package}draft_test_{next(_numbers)}"
    module = sys.modules[name] = types.ModuleType(name)
    module.__file__, module.__package__ = str(path), package.rstrip(".")
    exec(compile(path.read_bytes(), str(path), "exec", dont_inherit=True), vars(module))
    return module


def load(source):
    path = Path(_FOLDER.name, f"model_{next(_numbers)}.py")
    path.write_bytes(source.encode())
    model = imported(path).Model()
    model.path = path
    return model


def apply(diff, root, command=("git", "apply")):
    subprocess.run(command, input=diff.encode(), cwd=root, check=True, capture_output=True)


def patched(model, *args, **options):
    """The model after applying the patch of its draft to its file, and the draft."""
    result = ek.draft_export(model, args, **options)
    if diff := result.patch(model.path.parent):
        apply(diff, model.path.parent)
    return load(model.path.read_bytes().decode()), result


def model_of(body, parameters="x"):
    """A model whose `forward` has this body, which starts at `FIRST_LINE`."""
    body = textwrap.indent(textwrap.dedent(body).strip("\n"), " " * 8)
    return load(f"{HEAD.format(parameters)}{body}\n")


def only_finding(model, *args, **options):
    (finding,) = ek.draft_export(model, args, **options).findings
    return finding


def option(finding, words):
    """The alternative of a fix whose opening comment has these words."""
    (text,) = (part for part in finding.fix.split("\n\n") if words in part.partition("\n")[0])
    return text


def with_fixes(model, fixes):
    """The model after editing its file as the comment at the top of each fix says."""
    lines = model.path.read_text(encoding="utf-8").splitlines()
    edits = []
    for fix in fixes:
        comment, _, code = fix.partition("\n")
        verb, first, last = re.search(r"(replace|above) lines? (\d+)-?(\d+)?", comment).groups()
        start = int(first) - 1
        edits.append((start, start if verb == "above" else int(last or first), code))
    for start, end, code in sorted(edits, reverse=True):
        indent = re.match(" *", lines[start])[0]
        lines[start:end] = textwrap.indent(code, indent).splitlines()
    return load("\n".join(lines) + "\n")


def new_op(schema, kernel, fake=None):
    """The source text that names a new op. Ops cannot be removed, so each has its own name."""
    name = f"draft_test::op_{next(_numbers)}"
    torch.library.define(name, schema)
    torch.library.impl(name, "cpu", kernel)
    if fake:
        torch.library.register_fake(name, fake)
    return f"torch.ops.{name.replace('::', '.')}"


def pasted(fix):
    namespace = {"torch": torch}
    exec(fix, namespace)
    return namespace
