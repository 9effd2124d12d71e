"""Flattening, unflattening, exporting, saving and loading give back exactly what went in."""

import copy
import dataclasses
import enum
import pickle
from dataclasses import InitVar, dataclass, field
from functools import cached_property
from typing import Generic, TypeVar

import optree
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch.utils import _cxx_pytree as cxx_pytree
from torch.utils import _pytree as pytree

import exportkit as ek
from tests.pytree.strategies import Access, Level, Mode, exact, instances
from tests.support.programs import assert_sound, module_of, reloaded
from tests.support.properties import examples

T = TypeVar("T")
pytestmark = pytest.mark.usefixtures("weights_only")


@ek.register_dataclass
@dataclass
class Enums:
    """Allows the enums that generated classes hold in fields annotated with `object`."""

    members: tuple[Mode, Level, Access]


@ek.register_dataclass(static=["window"])
@dataclass(frozen=True)
class Config:
    class Pooling(enum.Enum):
        SUM = "sum"

    x: torch.Tensor
    mode: "Mode | None" = None
    pooling: Pooling = Pooling.SUM
    dtype: torch.dtype = torch.float64
    device: torch.device = torch.device("cpu")  # noqa: RUF009
    window: object = (2, 3)


@ek.register_dataclass
@dataclass
class Halved:
    x: torch.Tensor
    divisor: InitVar[int] = 2
    count: int = field(init=False, default=0)

    def __post_init__(self, divisor):
        self.x = self.x / divisor


@ek.register_dataclass
@dataclass(init=False)
class Box(Generic[T]):
    item: T

    def __init__(self, *parts):
        self.item = sum(parts)

    @cached_property
    def doubled(self):
        return self.item * 2


@ek.register_dataclass
@dataclass
class Picture:
    image: torch.Tensor
    image_mask: torch.Tensor


def round_trip(value):
    return pytree.tree_unflatten(*pytree.tree_flatten(value))


@examples(100)
@given(instances())
def test_every_pytree_sees_the_same_fields(case):
    instance, expected = case
    entries, structure = pytree.tree_flatten_with_path(instance)
    assert [(pytree.keystr(path), id(leaf)) for path, leaf in entries] == [
        (path, id(leaf)) for path, leaf in expected.items()
    ]
    accessors = optree.tree_accessors(instance, namespace="torch")
    assert [accessor.codify("") for accessor in accessors] == list(expected)
    for module, options in [(pytree, {}), (cxx_pytree, {}), (optree, {"namespace": "torch"})]:
        leaves, own = module.tree_flatten(instance, **options)
        assert list(map(id, leaves)) == list(map(id, expected.values()))
        assert exact(own.unflatten(leaves)) == exact(instance)
    saved = pytree.treespec_loads(pytree.treespec_dumps(structure))
    for other in (saved, copy.deepcopy(structure), pickle.loads(pickle.dumps(structure))):
        assert other == structure
        assert exact(other.unflatten(expected.values())) == exact(instance)


def double(value):
    return pytree.tree_map_only(torch.Tensor, lambda tensor: tensor * 2, value)


@examples(20)
@given(instances(), st.sampled_from([torch.export.export, ek.export]), st.booleans())
@example((Config(torch.ones(2), Mode.FAST, window=[torch.channels_last]), {}), ek.export, True)
def test_a_saved_program_takes_and_returns_an_instance(case, export, by_keyword):
    instance, _ = case
    model = module_of(lambda self, x, value: (x + 1, double(value)))
    x, other = torch.ones(1), double(instance)
    args, kwargs = ((x,), {"value": instance}) if by_keyword else ((x, instance), {})
    loaded = reloaded(export(model, args, kwargs))
    assert exact(loaded.example_inputs) == exact((args, kwargs))
    expected = exact(model(x, other))
    stock, checked = loaded.module(), ek.checked_module(loaded)
    assert exact(stock(x, value=other) if by_keyword else stock(x, other)) == expected
    assert exact(checked(x, value=other)) == expected

    contract = ek.InputContract.from_json(ek.InputContract.from_program(loaded).to_json())
    contract.bind(x, value=other)
    for name in (each.name for each in dataclasses.fields(other)):
        changed = copy.copy(other)
        object.__setattr__(changed, name, "another value")
        with pytest.raises(ek.InputError) as error:
            contract.bind(x, value=changed)
        assert [violation.path for violation in error.value.violations] == [f"value.{name}"]


@pytest.mark.parametrize("export", [torch.export.export, ek.export])
def test_post_init_does_not_run_again_and_other_fields_are_kept(export):
    value = Halved(torch.tensor(8.0))
    value.count = 5
    assert (round_trip(value).x, round_trip(value).count) == (4, 5)
    program = export(module_of(lambda self, h: (h.x + h.count, Halved(h.x))), (value,))
    assert_sound(program)
    total, returned = reloaded(program).module()(value)
    assert (total, returned.x) == (9, 2)


def test_a_generic_class_with_its_own_init():
    box = Box[torch.Tensor](torch.ones(2), torch.ones(2))
    assert box.doubled.tolist() == [4, 4]
    program = ek.export(module_of(lambda self, box: Box(box.doubled, 1)), (box,))
    assert_sound(program)
    assert program.module()(Box(torch.zeros(2))).item.tolist() == [1, 1]


@pytest.mark.parametrize("strict", [False, True])
def test_structure_survives_saving_and_is_checked(strict):
    def forward(self, cfg):
        scale = cfg.window[0] if cfg.mode is Mode.FAST else 0
        return Config(cfg.x.to(cfg.device, cfg.dtype) * scale, Mode.EXACT)

    x = torch.ones(2)
    program = torch.export.export(module_of(forward), (Config(x, Mode.FAST),), strict=strict)
    assert_sound(program)
    module = reloaded(program).module()
    assert exact(module(Config(x, Mode.FAST))) == exact(Config(x.double() * 2, Mode.EXACT))
    changes = {"mode": "junk", "dtype": torch.int8, "device": "meta", "window": (2.0, 3)}
    for name, value in [*changes.items(), ("mode", Mode.EXACT), ("mode", Level.LOW)]:
        with pytest.raises(ValueError, match="tree spec"):
            module(Config(x, **{"mode": Mode.FAST, name: value}))


def test_a_field_whose_name_begins_another():
    def forward(self, p):
        return p.image.sum() + (p.image_mask if p.image_mask.shape[0] != 5 else 0)

    shapes = [[None, {0: torch.export.Dim.DYNAMIC}]]
    example = Picture(torch.ones(2), torch.ones(3))
    program = torch.export.export(module_of(forward), (example,), dynamic_shapes=shapes)
    assert_sound(program)
    assert program.module()(Picture(torch.ones(2), torch.ones(4))).tolist() == [3] * 4
    with pytest.raises(AssertionError, match=r"p\.image_mask\.size\(\)\[0\] != 5"):
        program.module()(Picture(torch.ones(2), torch.ones(5)))


def test_compiled_code_can_map_over_an_instance():
    value = Config(torch.ones(2), Mode.FAST)
    compiled = torch.compile(double, backend="eager", fullgraph=True)
    assert exact(compiled(value)) == exact(double(value))


def test_an_unset_field_stays_unset():
    @ek.register_dataclass
    @dataclass(slots=True)
    class Lazy:
        x: int
        later: int = field(init=False)

    assert round_trip(Lazy(1)).x == 1
    assert not hasattr(round_trip(Lazy(1)), "later")


def test_a_static_container_is_not_shared():
    value = Config(torch.ones(1), window=[[1]])
    leaves, structure = pytree.tree_flatten(value)
    value.window[0].append(2)
    structure.unflatten(leaves).window[0].append(3)
    assert structure.unflatten(leaves).window == [[1]]


def test_a_static_value_that_cannot_be_saved_is_refused():
    with pytest.raises(ek.UnsupportedError, match=r"Config\.window is static, but .* type Tensor"):
        pytree.tree_flatten(Config(torch.ones(1), window=(torch.ones(1),)))


def test_an_attribute_that_would_revert_to_the_class_value_is_refused():
    value = Halved(torch.ones(1), divisor=3)
    value.divisor = 3
    with pytest.raises(ek.UnsupportedError, match=r"Halved\.divisor .* make it a field"):
        pytree.tree_flatten(value)
