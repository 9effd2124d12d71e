"""The rules of the layout that import-linter cannot see."""

import ast
from collections import Counter
from pathlib import Path

import torch
from torch.export import graph_signature

import exportkit

PACKAGE = Path(exportkit.__file__).parent
FOLDERS = [path.parent for path in PACKAGE.rglob("__init__.py")]


def test_a_folder_is_small_and_says_what_belongs_in_it():
    for folder in FOLDERS:
        assert ast.get_docstring(ast.parse((folder / "__init__.py").read_bytes())), folder
        assert len(list(folder.glob("*.py"))) <= 16, folder


def test_the_tests_mirror_the_package():
    names = {folder.name.lstrip("_") for folder in FOLDERS if folder.parent == PACKAGE}
    assert names <= {path.parent.name for path in Path(__file__).parent.glob("*/test_*.py")}


def test_a_class_name_means_one_thing():
    trees = (ast.parse(path.read_bytes()) for path in PACKAGE.rglob("*.py"))
    classes = (node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.ClassDef))
    names = Counter(node.name.lstrip("_") for node in classes)
    for module in (torch, torch.nn, torch.fx, torch.export, graph_signature):
        names.update(name for name in list(names) if isinstance(vars(module).get(name), type))
    assert [name for name, count in names.items() if count > 1] == []
