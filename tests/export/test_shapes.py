"""The forms of `dynamic_shapes`."""

import collections
import re
from dataclasses import dataclass

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.export import AdditionalInputs, Dim, ShapesCollection
from torch.utils import _pytree as pytree

import exportkit as ek
from tests.pytree.strategies import Mode
from tests.support.programs import assert_same, assert_sound, module_of
from tests.support.properties import examples
from tests.support.sources import IN_DEPTH

N = {0: Dim("n")}
Point = collections.namedtuple("Point", "x y")
pytree._register_namedtuple(Point, serialized_type_name="tests.shapes.Point")
torch.serialization.add_safe_globals([Point])


@ek.register_dataclass
@dataclass
class Batch:
    ids: torch.Tensor
    mask: torch.Tensor | None = None
    extra: torch.Tensor | None = None
    mode: Mode = Mode.FAST
    scale: float = 2.0


def total(*values):
    return sum(leaf.sum() for leaf in pytree.tree_leaves(values) if torch.is_tensor(leaf))


def dynamic_inputs(program):
    """For each tensor input, whether its first axis is dynamic."""
    assert_sound(program)
    values = [node.meta["val"] for node in program.graph.find_nodes(op="placeholder")]
    return [isinstance(v.shape[0], torch.SymInt) for v in values if torch.is_tensor(v)]


X = torch.ones(3)
BATCH = Batch(X, extra=X)
ONE = module_of(lambda self, batch: total(batch))
VARIADIC = module_of(lambda self, x, *rest, y=None, **options: total(x, rest, y, options))


@pytest.mark.parametrize(
    "spec",
    [{"extra": N}, {"extra": N, "mask": None}, Batch(None, extra=N), [None, N, None]],
    ids=["names", "names with None", "instance", "torch's list"],
)
def test_a_dataclass(spec):
    assert dynamic_inputs(ek.export(ONE, (BATCH,), dynamic_shapes=[spec])) == [False, True]


@pytest.mark.parametrize(
    "spec",
    [
        {"rest": [N], "b": N},
        {"rest": (N,), "options": {"b": N}},
        {"x": None, "rest": (N,), "y": None, "a": None, "options": {"b": (N[0],)}},
        (None, (N,), None, {"a": None, "b": N}),
    ],
    ids=["flat", "nested", "mixed", "in order"],
)
def test_variadic_arguments(spec):
    program = ek.export(VARIADIC, (X, X), {"b": X, "y": X, "a": X}, dynamic_shapes=spec)
    assert dynamic_inputs(program) == [False, True, True, False, False]


@pytest.mark.parametrize("spec", [{"options": N}, {"options": {"options": N}}])
def test_a_keyword_named_like_the_variadic_parameter(spec):
    program = ek.export(VARIADIC, (X,), {"options": X}, dynamic_shapes=spec)
    assert dynamic_inputs(program) == [False, True]


def test_a_sequence_follows_the_signature_whatever_the_order_of_the_keywords():
    model = module_of(lambda self, a, b: total(a, b))
    program = ek.export(model, kwargs={"b": X, "a": X}, dynamic_shapes=(N, None))
    assert dynamic_inputs(program) == [False, True]


def test_a_shapes_collection():
    batch, shapes = Batch(torch.ones(3), torch.ones(3)), ShapesCollection()
    shapes[batch.mask] = N
    program = ek.export(VARIADIC, (X,), {"batch": batch}, dynamic_shapes=shapes)
    assert dynamic_inputs(program) == [False, False, True]


def test_additional_inputs_are_used_and_verified():
    more = AdditionalInputs()
    more.add((Batch(torch.ones(5), extra=X),))
    assert dynamic_inputs(ek.export(ONE, (BATCH,), dynamic_shapes=more)) == [True, False]
    short = module_of(lambda self, batch: batch.ids + (1 if batch.ids.shape[0] < 4 else 0))
    with pytest.raises(RuntimeError, match="<= 3"):
        ek.export(short, (BATCH,), dynamic_shapes=more)


def test_a_dynamic_int_and_an_axis_from_the_end():
    model = module_of(lambda self, x, k: x * k)
    program = ek.export(model, (torch.ones(2, 3), 4), dynamic_shapes=({-1: N[0]}, Dim.DYNAMIC))
    assert_sound(program)
    assert program.module()(torch.ones(2, 4), 5).tolist() == [[5] * 4] * 2


def test_a_shapes_spec_goes_to_torch():
    specs = pytest.importorskip("torch.fx.experimental.dynamic_spec")
    if "ShapesSpec" not in torch.export.export.__doc__:
        pytest.skip("this torch exports with Dims only")
    shapes = specs.ParamsSpec({"batch": specs.TensorSpec([specs.ShapeVar("n")])})
    assert dynamic_inputs(ek.export(ONE, (X,), dynamic_shapes=shapes)) == [True]


GRID = torch.ones(3, 3)
AXIS_SPECS = st.sampled_from([Dim("n"), Dim.AUTO, Dim.DYNAMIC, Dim.STATIC, None, 3])


@st.composite
def leaves(draw):
    """(value, spec, which axes are dynamic) for one tensor, in each way of writing its spec."""
    sizes = [draw(AXIS_SPECS), draw(AXIS_SPECS)]
    dynamic = [size not in (Dim.STATIC, None, 3) for size in sizes]
    given_ = {axis: size for axis, size in enumerate(sizes) if size is not None}
    from_the_end = {axis - 2: size for axis, size in given_.items()}
    spec = draw(st.sampled_from([given_ or None, from_the_end, sizes, tuple(sizes)]))
    return GRID, spec, dynamic


@st.composite
def containers(draw, inner):
    """Such a triple for a container of two."""
    values, specs, (left, right) = zip(draw(inner), draw(inner), strict=True)
    kinds = [tuple, list, dict, collections.OrderedDict, Point, Batch]
    kind = draw(st.sampled_from(kinds))
    keys = {Point: "xy", Batch: ["ids", "extra"], dict: "ba", collections.OrderedDict: "ba"}
    if kind not in keys:
        return kind(values), draw(st.sampled_from([specs, list(specs)])), left + right
    by_key = dict(zip(keys[kind], specs, strict=True))
    spellings = [
        {key: item for key, item in by_key.items() if item is not None} or None,
        dict(reversed(by_key.items())),
        kind(**by_key),
    ]
    value = kind(**dict(zip(keys[kind], values, strict=True)))
    return value, draw(st.sampled_from(spellings)), left + right


TREES = leaves() | containers(leaves() | containers(leaves()))
CALLS = {
    "positional": lambda value, spec: ((value,), {}, [spec]),
    "by name": lambda value, spec: ((), {"x": value}, {"x": spec}),
    "in *rest": lambda value, spec: ((1, value), {}, {"rest": [spec]}),
    "keyword only": lambda value, spec: ((1,), {"y": value}, (None, spec)),
    "flat in **options": lambda value, spec: ((1,), {"z": value}, {"z": spec}),
    "nested in **options": lambda value, spec: ((1,), {"z": value}, {"options": {"z": spec}}),
}


@examples(25)
@given(TREES, st.sampled_from(list(CALLS)), IN_DEPTH)
def test_exactly_the_addressed_axes_are_dynamic(case, call, in_depth):
    value, spec, expected = case
    args, kwargs, shapes = CALLS[call](value, spec)
    program = ek.export(VARIADIC, args, kwargs, dynamic_shapes=shapes)
    values = [node.meta["val"] for node in program.graph.find_nodes(op="placeholder")]
    sizes = [size for value in values if torch.is_tensor(value) for size in value.shape]
    assert [isinstance(size, torch.SymInt) for size in sizes] == expected
    shape = iter(4 if dynamic else 3 for dynamic in expected)
    args, kwargs = pytree.tree_map_only(
        torch.Tensor, lambda _: torch.randn(next(shape), next(shape)), (args, kwargs)
    )
    assert_same(program.module()(*args, **kwargs), VARIADIC(*args, **kwargs))
    if in_depth:
        assert_sound(program)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"z": N}, "the arguments: there is no 'z'; the choices are 'x', 'options', 'xs', 'k'"),
        ([None], "the arguments: got 1 entries; give one for each of 'x', 'options'"),
        ({"x": {"idz": N}}, "x: there is no 'idz'; the choices are 'ids', 'mask', 'extra', "),
        ({"x": {"mask": N}}, "x.mask: the example, None, is static"),
        ({"x": Batch(None, mask=N)}, "x.mask: the example, None, is static"),
        ({"x": {"scale": Dim.AUTO}}, "x.scale: the example, 2.0, is static"),
        ({"x": {"ids": {1: N[0]}}}, "x.ids: it has no axis 1; the choices are 0"),
        ({"x": {"ids": {0: N[0], -1: 3}}}, "x.ids: 0, -1 name one axis twice"),
        ({"x": {"ids": {0: 1.5}}}, "x.ids: axis 0 got 1.5; give a Dim"),
        ({"x": {"ids": (None, None)}}, "x.ids: got (None, None); give {axis: Dim}"),
        ({"xs": [N, N]}, "options['xs']: got 2 entries; give one for each of 0"),
        ({"xs": [N], "options": {"xs": [N]}}, "xs: it is given both on its own and under"),
        ({"options": [None]}, "options: got [None]; give a dict with keys from 'xs', 'k'"),
        ({"k": N[0]}, "an int takes Dim.AUTO, Dim.DYNAMIC"),
    ],
)
def test_a_spec_that_does_not_fit(spec, message):
    with pytest.raises(ek.InputError, match=re.escape(message)):
        ek.export(VARIADIC, (BATCH,), {"xs": [X], "k": 2}, dynamic_shapes=spec)
