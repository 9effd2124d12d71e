import dataclasses
import sys
import types
from dataclasses import dataclass

import optree
import pytest
import torch
from torch.utils import _pytree as pytree

import exportkit as ek
from tests.support.programs import assert_sound, module_of, reloaded


@pytest.fixture
def new(request):
    """Makes a dataclass with fields `x` and `y`, in a module of this test's own."""

    def make(name="Pair", **options):
        cls = dataclasses.make_dataclass(name, ["x", "y"], **options)
        cls.__module__ = request.node.name
        return cls

    return make


def registries():
    return (
        dict(pytree.SUPPORTED_NODES),
        dict(pytree.SUPPORTED_SERIALIZED_TYPES),
        dict(pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE),
        set(optree.registry._NODETYPE_REGISTRY),
        set(torch.serialization.get_safe_globals()),
    )


def assert_refused(message, cls, **options):
    before = registries()
    with pytest.raises(ek.RegistrationError, match=message):
        ek.register_dataclass(cls, **options)
    assert registries() == before


def test_a_function_and_a_decorator(new):
    first, second, third = new("A"), new("B"), new("C")
    assert ek.register_dataclass(first) is first
    assert ek.register_dataclass()(second) is second
    assert ek.register_dataclass(static=["y"])(third) is third
    assert [pytree.tree_leaves(cls(1, 2)) for cls in (first, second, third)] == [[1, 2]] * 2 + [[1]]


def test_the_saved_name(new):
    plain, named = ek.register_dataclass(new()), ek.register_dataclass(new("B"), name="lib.B")
    saved = pytree.treespec_dumps(pytree.tree_structure([plain(1, 2), named(1, 2)]))
    assert '"test_the_saved_name.Pair"' in saved
    assert '"lib.B"' in saved


def test_the_same_registration_twice_is_harmless(new):
    cls = ek.register_dataclass(new(), static=["x", "y"], aliases=["twice.Old"])
    before = registries()
    assert ek.register_dataclass(cls, static=("y", "x"), aliases="twice.Old") is cls
    assert registries() == before


def test_a_lone_string_is_one_name():
    cls = ek.register_dataclass(dataclasses.make_dataclass("Lone", ["x", "mode"]), static="mode")
    assert pytree.tree_leaves(cls(1, 2)) == [1]


@pytest.mark.parametrize("options", [{"name": "other"}, {"static": ["x"]}, {"aliases": ["a.B"]}])
def test_conflicting_options(new, options):
    assert_refused("keep one registration", ek.register_dataclass(new()), **options)


def test_a_name_held_by_another_class(new):
    first = ek.register_dataclass(new("First"), name="held.Name", aliases=["held.Alias"])
    for name in ("held.Name", "held.Alias", f"{first.__module__}.First"):
        assert_refused("already stands for .*First", new(), name=name)
        assert_refused("already stands for .*First", new(), aliases=["held.Free", name])
    assert_refused("builtins.dict", new(), name="builtins.dict")


def test_a_class_that_is_registered_elsewhere(new):
    with_torch, with_optree = new("A"), new("B")
    torch.export.register_dataclass(with_torch)
    optree.register_pytree_node(with_optree, lambda _: ((), None), min, namespace="torch")
    assert_refused("remove that registration", with_torch)
    assert_refused("remove that registration", with_optree)


def test_what_is_no_dataclass(new):
    class Undecorated(new()):
        z: int

    assert_refused("int is not a dataclass", int)
    assert_refused("put @dataclass below", Undecorated)
    assert_refused("must be a class, but got a Pair", new()(1, 2))
    assert_refused("cls must be a class, but got a str", "lib.Pair")
    assert_refused("is also a dict", new(bases=(dict,)))
    assert_refused("is also a Module", new(bases=(torch.nn.Module,)))


def test_bad_options(new):
    assert_refused("static names 'z', but the fields of Pair are x, y", new(), static=["x", "z"])
    assert_refused("name takes non-empty strings", new(), name="")
    assert_refused("aliases takes non-empty strings", new(), aliases=[int])


def test_a_subclass_is_registered_on_its_own(new):
    @dataclass
    class Child(ek.register_dataclass(new())):
        z: int

    assert pytree.tree_is_leaf(Child(1, 2, 3))
    assert pytree.tree_leaves(ek.register_dataclass(Child)(1, 2, 3)) == [1, 2, 3]


CELL = """
import dataclasses, enum, exportkit

class Mode(enum.Enum):
    FAST = 1

@exportkit.register_dataclass(aliases=["notebook.Former"])
@dataclasses.dataclass
class Pair:
    x: object
    mode: Mode
"""


@pytest.mark.usefixtures("weights_only")
def test_redefining_a_class_in_a_notebook(monkeypatch):
    notebook = types.ModuleType("notebook")
    monkeypatch.setitem(sys.modules, "notebook", notebook)
    model = module_of(lambda self, p: notebook.Pair(p.x + (p.mode is notebook.Mode.FAST), p.mode))
    examples = []
    for _ in range(3):
        exec(CELL, vars(notebook))
        examples.append(notebook.Pair(torch.ones(1), notebook.Mode.FAST))
        program = ek.export(model, (examples[-1],))
        assert_sound(program)
        loaded = reloaded(program)
        assert loaded.example_inputs[0][0] == examples[-1]
        assert loaded.module()(examples[-1]) == notebook.Pair(2, notebook.Mode.FAST)
    assert pytree.tree_map(torch.clone, examples[0]) == examples[0]
