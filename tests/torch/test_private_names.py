"""torch's private names stay in one folder, and a missing one fails only what needs it."""

import ast
import subprocess
import sys
from pathlib import Path

import exportkit

PACKAGE = Path(exportkit.__file__).parent


def private_imports(node):
    """The private names of torch that are imported outside a `with private_names():`."""
    match node:
        case ast.With([ast.withitem(ast.Call(ast.Name("private_names")))]):
            return []
        case ast.Import(aliases) | ast.ImportFrom(names=aliases):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = (prefix + alias.name for alias in aliases)
            return [name for name in names if name.startswith("torch.") and "._" in name]
    return [name for child in ast.iter_child_nodes(node) for name in private_imports(child)]


def test_every_private_import_is_guarded_and_in_one_folder():
    for path in PACKAGE.rglob("*.py"):
        source = path.read_text(encoding="utf-8")
        assert private_imports(ast.parse(source)) == [], path
        assert "private_names" not in source or "_torch" in path.parts, path


LATER_TORCH = """
import torch, torch._library.fake_impl, exportkit as ek
program = torch.export.export(torch.nn.ReLU(), (torch.ones(2),))
del torch._library.fake_impl.allocate_size
print(ek.checked_module(program)(-torch.ones(2)))
try:
    ek.draft_export
except ek.UnsupportedError as error:
    print(error)
"""


def test_a_missing_name_fails_only_its_feature():
    output = subprocess.check_output([sys.executable, "-c", LATER_TORCH], text=True)
    assert output.startswith("tensor([0., 0.])\nthis feature needs a part of torch")
    assert "'allocate_size'" in output
