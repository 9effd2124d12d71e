"""torch's private names stay in one folder, and a missing one fails only what needs it."""

import ast
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import pytest

import exportkit
from exportkit._torch import patches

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
        assert "private_names" not in source or "_torch" in path.relative_to(PACKAGE).parts, path


PUBLIC_PYTREE = re.compile(r"tree_\w+|keystr|key_get|TreeSpec|\w+Key")
INSIDE_A_SYMBOL = {"expr", "hint", "shape_env", "pytype", "has_hint"}
NAMED_TUPLE_API = {"_fields", "_replace", "_asdict"}


def own_names(tree):
    """The methods and attributes that a module defines, which the rest of it may use."""
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef(name) | ast.Attribute(ast.Name("self"), name, ast.Store()):
                yield name


def internals_in(source):
    """The private attributes that the source reads, and the strings in it that name one."""
    tree = ast.parse(source)
    own = {*own_names(tree), *NAMED_TUPLE_API}
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(ast.Attribute(attr="node"), name) if name in INSIDE_A_SYMBOL:
                yield name
            case ast.Attribute(ast.Name("pytree"), name) if not PUBLIC_PYTREE.fullmatch(name):
                yield name
            case ast.Call(ast.Attribute(ast.Name("pytree"), "TreeSpec" as name)):
                yield name
            case ast.alias("pytree", str(name)):  # Another name would hide it from the case above.
                yield name
            case ast.Call(ast.Name("getattr" | "vars" as name), [ast.Name("pytree"), *_]):
                yield name
            case ast.Attribute(ast.Name("self" | "cls")):
                pass
            case ast.Attribute(attr=name) | ast.Call(_, [_, ast.Constant(str(name)), *_]) if (
                re.fullmatch(r"_(?!_|exportkit)[A-Za-z]\w*", name)
                and name not in own
                and (isinstance(node, ast.Attribute) or "attr" in ast.unparse(node.func))
            ):
                yield name
            case ast.Constant("flat_args" | "_guards_fn" | "_in_spec" | "_out_spec" as name):
                yield name


def test_private_attributes_are_read_in_one_folder():
    for path in PACKAGE.rglob("*.py"):
        if "_torch" not in path.relative_to(PACKAGE).parts:
            assert list(internals_in(path.read_bytes())) == [], path


@pytest.mark.parametrize(
    "source",
    [
        "program._guards_code",
        "self.graph._codegen",
        "torch.ops.aten._assert_scalar",
        "size.node.expr",
        "pytree.SUPPORTED_NODES",
        "pytree.TreeSpec(tuple, None, [])",
        "getattr(pytree, 'SUPPORTED_NODES')",
        "from exportkit._torch.trees.pytree import pytree as trees",
        "getattr(module, '_orig_mod', None)",
        "name == 'flat_args'",
    ],
)
def test_the_rule_sees_each_way_in(source):
    assert list(internals_in(source))


def test_each_listed_patch_is_made_by_a_function_that_exists():
    paths = re.findall(r"\(`([\w.]+)`\)", patches.__doc__)
    assert len(paths) == patches.__doc__.count("\n- ")
    assert all(callable(pkgutil.resolve_name(f"exportkit.{path}")) for path in paths)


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


@pytest.mark.long
def test_a_missing_name_fails_only_its_feature():
    output = subprocess.check_output([sys.executable, "-c", LATER_TORCH], text=True)
    assert output.startswith("tensor([0., 0.])\nthis feature needs a part of torch")
    assert "'allocate_size'" in output
