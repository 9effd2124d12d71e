"""Programs that another process saved, from a module `old_library` that no longer exists."""

import copy
import enum
import io
import json
import pickle
import zipfile
from dataclasses import dataclass, field
from pathlib import Path

import pytest
import torch
from torch.utils import _pytree as pytree

import exportkit as ek
from tests.pytree.strategies import exact
from tests.support.programs import assert_sound, reloaded

SAVED = Path(__file__).parent / "saved"
pytestmark = pytest.mark.usefixtures("weights_only")


class Mode(enum.Enum):
    FAST = 1


@ek.register_dataclass(static=["window"], aliases=["old_library.Pair"])
@dataclass
class Couple:
    x: torch.Tensor
    mode: Mode
    dtype: torch.dtype
    window: tuple
    mask: None
    added_later: None = None


@ek.register_dataclass(name="saved.Plain", aliases=["old_library.Plain"])
@dataclass
class Plain:
    x: torch.Tensor
    mask: None


@ek.register_dataclass(aliases=["saved.Result"])
@dataclass
class Result:
    y: torch.Tensor
    total: torch.Tensor = field(init=False)

    def __post_init__(self):
        self.total = self.y.sum()


def couple(x):
    return Couple(x, Mode.FAST, torch.float16, (2, 0.5), None)


def test_a_class_that_was_moved_and_renamed():
    program = torch.export.load(SAVED / "format_1.pt2")
    assert_sound(program)
    assert exact(program.example_inputs) == exact(((couple(torch.ones(2)),), {}))
    x = torch.arange(2.0)
    assert exact(program.module()(couple(x))) == exact(couple(x * 2))


def test_the_stored_form():
    with zipfile.ZipFile(SAVED / "format_1.pt2") as archive:
        model = json.loads(archive.read("format_1/models/model.json"))
    _, node = json.loads(model["graph_module"]["module_call_graph"][0]["signature"]["out_spec"])
    assert node["type"] == "old_library.Pair"
    assert node["context"] == {
        "exportkit": 1,
        "children": ["x"],
        "static": {
            "mode": {"enum": "old_library:Mode", "member": "FAST"},
            "dtype": {"dtype": "float16"},
            "window": {"tuple": [2, {"float": "0.5"}]},
            "mask": None,
        },
    }


def test_a_program_saved_under_torchs_registration():
    program = torch.export.load(SAVED / "torch_registration.pt2")
    assert_sound(program)
    for loaded in (program, reloaded(program), program.run_decompositions()):
        result = loaded.module()(Plain(torch.arange(2.0), None))
        assert (result.y.tolist(), result.total) == ([1, 2], 3)
        assert len(pytree.tree_leaves(result)) == 2


def test_a_field_that_the_class_has_lost():
    saved = pytree.treespec_dumps(pytree.tree_structure(Plain(1, None)))
    with pytest.raises(ek.FormatError, match="field 'gone', but its fields are now x, mask"):
        pytree.treespec_loads(saved.replace('"mask"', '"gone"'))


class Lookup:
    """Pickles as a call of getattr, as enum members do in some versions of Python."""

    def __init__(self, *arguments):
        self.arguments = arguments

    def __reduce__(self):
        return getattr, self.arguments


def load_restricted(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def test_the_unpickler_may_look_up_enum_members_only():
    assert load_restricted(Lookup(Mode, "FAST")) is Mode.FAST
    for owner in (Mode, Plain):
        with pytest.raises(pickle.UnpicklingError, match="'__name__' is not allowed"):
            load_restricted(Lookup(owner, "__name__"))


@ek.register_dataclass(aliases=["old_library.Image"])
@dataclass
class Image:
    pixels: torch.Tensor
    order: torch.memory_format


def test_examples_that_hold_a_memory_format():
    program = torch.export.load(SAVED / "memory_format.pt2")
    image = Image(torch.ones(1, 2, 2, 2), torch.channels_last)
    for loaded in (program, reloaded(program)):
        assert exact(loaded.example_inputs) == exact(((image,), {}))
        assert loaded.module()(image).is_contiguous(memory_format=torch.channels_last)


@dataclass
class Late:
    value: object


def test_registering_changes_no_pickle_that_worked():
    shared = [1]
    values = [(torch.channels_last, 4), (Late(torch.channels_last), 4)]
    values += [([Late({"k": shared}), shared], protocol) for protocol in range(6)]
    before = [pickle.dumps(*each) for each in values]
    ek.register_dataclass(Late)
    assert [pickle.dumps(*each) for each in values] == before
    assert b"exportkit" not in b"".join(before)
    nested = Late({torch.preserve_format: [(torch.channels_last,)]})
    assert load_restricted(nested) == copy.copy(nested) == nested
