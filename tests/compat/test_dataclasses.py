import dataclasses
import json
from dataclasses import dataclass, field

import optree
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch._export import utils
from torch.utils import _pytree as pytree

import exportkit as ek
from exportkit import compat
from tests.compat.support import both, outcome
from tests.support.programs import assert_sound, module_of, reloaded

register = compat.register_dataclass_as_pytree_node
pytestmark = pytest.mark.filterwarnings("ignore:.*already registered")


@given(st.lists(st.sampled_from([None, 1, [2, None], torch.int8]), max_size=4), st.booleans())
def test_leaves_paths_and_saved_form_are_torchs(values, keep_none):
    def flattened(helpers):
        cls = dataclasses.make_dataclass("Record", "abcd"[: len(values)], frozen=True)
        options = {"serialized_type_name": "compat.Record", "return_none_fields": keep_none}
        helpers.register_dataclass_as_pytree_node(cls, **options)
        entries, structure = pytree.tree_flatten_with_path(cls(*values))
        assert structure.unflatten([leaf for _, leaf in entries]) == cls(*values)
        return entries, pytree.treespec_dumps(structure)

    assert flattened(compat) == flattened(utils)


@dataclass
class Halved:
    x: torch.Tensor
    mask: None = None
    count: int = field(init=False, default=0)

    def __post_init__(self):
        self.x = self.x / 2
        self.rank = self.x.dim()


@pytest.mark.parametrize("strict", [False, True])
def test_init_runs_again_but_changes_no_field(strict):
    register(Halved)
    value = Halved(torch.tensor([8.0]))
    value.count = 5
    model = module_of(lambda self, h: h.x + h.count + h.rank)
    program = torch.export.export(model, (value,), strict=strict)
    assert_sound(program)
    assert reloaded(program).module()(value) == 4 + 5 + 1
    assert optree.tree_leaves(value, namespace="torch") == [4, 5]
    ek.InputContract.from_program(program).check(value)


@dataclass
class Tagged:
    x: torch.Tensor
    tags: set


def test_custom_functions():
    register(
        Tagged,
        lambda value: ([value.x], value.tags),
        lambda children, tags: Tagged(*children, tags),
        serialized_type_name="compat.Tagged",
        to_dumpable_context=lambda tags: json.dumps(sorted(tags)),
        from_dumpable_context=lambda text: set(json.loads(text)),
    )
    value = Tagged(torch.ones(1), {"a", "b"})
    program = torch.export.export(module_of(lambda self, t: Tagged(-t.x, t.tags)), (value,))
    assert_sound(program)
    assert reloaded(program).module()(value) == Tagged(-1, {"a", "b"})


@both
def test_a_second_registration_replaces_the_first(helpers):
    cls = dataclasses.make_dataclass("Twice", ["x", "y"])
    helpers.register_dataclass_as_pytree_node(cls)
    with pytest.warns(UserWarning, match="already registered"):
        helpers.register_dataclass_as_pytree_node(cls, return_none_fields=True)
    assert pytree.tree_leaves(cls(1, None)) == [1, None]


@both
def test_misuse(helpers):
    cls, attempt = (
        dataclasses.make_dataclass("Unused", ["x"]),
        helpers.register_dataclass_as_pytree_node,
    )
    assert outcome(attempt, int) is AssertionError
    assert outcome(attempt, cls, to_dumpable_context=str) is ValueError
    assert cls not in pytree.SUPPORTED_NODES


def test_a_name_that_another_class_holds():
    first, second = (dataclasses.make_dataclass(name, ["x"]) for name in ("Holder", "Taker"))
    register(first, serialized_type_name="compat.Held")
    with pytest.raises(ValueError, match=r"already stands for .*Holder"):
        register(second, serialized_type_name="compat.Held")
    assert second not in pytree.SUPPORTED_NODES
