"""Shapes as strings."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.export import Dim

import exportkit as ek
from tests.export.test_shapes import Batch, total
from tests.support.programs import assert_same, assert_sound, module_of, reloaded
from tests.support.properties import examples

TOTAL = module_of(lambda self, x, y=None, **more: total(x, y, more))


def shapes_of(program):
    inputs = ek.InputContract.from_program(program).inputs
    return {path: str(spec).partition("[")[2][:-1] for path, spec in inputs.items()}


axes = st.none() | st.tuples(st.sampled_from("ab"), st.sampled_from([1, 1, 2]), st.integers(0, 1))


@examples(8)
@given(
    shapes=st.lists(st.lists(axes, min_size=1, max_size=3), min_size=2, max_size=2),
    values=st.fixed_dictionaries(dict.fromkeys("ab", st.integers(1, 4))),
    limits=st.dictionaries(st.sampled_from("ab"), st.sampled_from([(1, 9), (1, None), (0, 6)])),
    separator=st.sampled_from([" ", ", ", "\t "]),
)
def test_a_string_and_its_dims_give_equal_contracts(shapes, values, limits, separator):
    used = {axis[0] for shape in shapes for axis in shape if axis}
    limits = {name: ends for name, ends in limits.items() if name in used}
    dims = {x: Dim(x, **dict(zip(("min", "max"), limits.get(x, ()), strict=False))) for x in used}

    def each(fixed, dynamic):
        return [[fixed if axis is None else dynamic(*axis) for axis in shape] for shape in shapes]

    args = tuple(map(torch.randn, each(3, lambda name, k, c: k * values[name] + c)))
    written = list(map(separator.join, each("_", lambda name, k, c: f"{k}*{name} + {c}")))
    derived = each(None, lambda x, k, c: (k * dims[x] if k > 1 else dims[x], c))
    derived = [
        [axis and (axis[0] + axis[1] if axis[1] else axis[0]) for axis in x] for x in derived
    ]
    ours = ek.export(TOTAL, args, dynamic_shapes=written, dims=limits)
    contract = ek.InputContract.from_program(reloaded(ours))
    assert contract == ek.InputContract.from_program(
        reloaded(ek.export(TOTAL, args, dynamic_shapes=derived))
    )
    assert contract.sizes(*args) == {name: values[name] for name in used}
    assert_same(ek.checked_module(ours)(*args), TOTAL(*args))


@pytest.mark.parametrize("strict", [False, True])
def test_a_sum_holds_from_zero_through_saving_and_decomposition(strict):
    def forward(self, mask, cache, ids):
        return torch.cat([cache["k"] + cache["v"][0], ids], 1) * mask

    def call(past, seq, total):
        cache = {"k": torch.randn(2, past), "v": [torch.randn(2, past)], "layer": 3}
        return {"ids": torch.randn(2, seq), "cache": cache, "mask": torch.randn(2, total)}

    shapes = {"ids": "_ seq", "mask": "_ past+seq", "cache": "... past"}
    options = {"dynamic_shapes": shapes, "dims": {"seq": (1, 8)}, "strict": strict}
    program = ek.export(module_of(forward), (), call(0, 1, 1), **options)
    assert_sound(program)
    for variant in (program, reloaded(program).run_decompositions()):
        assert shapes_of(variant)["mask"] == "2, past + seq"
        module = ek.checked_module(variant)
        for good in (call(0, 1, 1), call(5, 8, 13)):
            assert_same(module(**good), forward(None, **good))
        with pytest.raises(ek.InputError, match="mask"):
            module(**call(2, 2, 5))


def test_strings_mix_with_torchs_forms():
    args = (Batch(torch.ones(3, 4), extra=torch.ones(6)), torch.ones(3, 5, 2))
    shapes = {"x": Batch("(n, 4)", extra="2 * n"), "y": (Dim("n", max=9), "m", None), "more": "m"}
    program = ek.export(TOTAL, args, {"z": torch.ones(5)}, dynamic_shapes=shapes, dims={"m": 5})
    found = shapes_of(program)
    assert [found[x] for x in ("x.ids", "x.extra", "y", "z")] == ["n, 4", "2*n", "n, 5, 2", "5"]
    assert ek.InputContract.from_program(program).dims["n"].max == 9


def test_an_int_can_be_a_formula():
    model = module_of(lambda self, x, end: x + torch.arange(1, end))
    program = ek.export(model, (torch.ones(3), 4), dynamic_shapes=["n", "n+1"])
    assert ek.checked_module(program)(torch.ones(2), 3).tolist() == [2, 3]
    assert ek.InputContract.from_program(program).violations(torch.ones(2), 4)


@pytest.mark.parametrize("export", [ek.export, lambda *a, **k: ek.draft_export(*a, **k).program])
def test_the_model_may_narrow_a_name_that_has_no_maximum(export):
    model = module_of(
        lambda self, x: x.view(-1, 4) + self.table[: x.shape[0] // 4], table=torch.ones(9, 1)
    )
    contract = ek.InputContract.from_program(export(model, (torch.ones(12),), dynamic_shapes="n"))
    assert list(contract.dims) == ["n"]
    assert [n for n in range(8, 50) if not contract.violations(torch.ones(n))][:3] == [8, 12, 16]
    assert contract.violations(torch.ones(40))


def test_a_range_that_the_model_cannot_keep_is_an_error_or_a_finding():
    model = module_of(lambda self, x: x + 1 if x.shape[0] < 6 else x)
    options = {"dynamic_shapes": ["n"], "dims": {"n": (2, 9)}}
    with pytest.raises(Exception, match="Constraints violated"):
        ek.export(model, (torch.ones(3),), **options)
    assert (
        'Dim("n", min=2, max=5)'
        in ek.draft_export(model, (torch.ones(3),), **options).findings[0].fix
    )


@pytest.mark.parametrize(
    ("shapes", "dims", "message"),
    [
        ({"x": "a"}, None, r"x\['k'\]: got 'a' for f32\[3, 4\].*axis 1 is left out"),
        ({"y": "a ... b c"}, None, r"y: .*there is no axis 1"),
        ({"x": "... a ..."}, None, r"\.\.\. twice"),
        ({"x": "a 5"}, None, "axis 1 is 4, which is not 5"),
        (
            {"x": "a a"},
            None,
            r"axis 1 is 4, which is not a, where a is 3 \(from axis 0 of x\['k'\]\)",
        ),
        ({"x": "2*a _"}, None, r"axis 0 is 3, which is not 2\*a"),
        ({"x": "a b", "y": "a+b"}, None, "y: axis 0 is 6, which is not a . b, where a is 3"),
        ({"y": "a+b"}, None, "no axis gives a alone"),
        ({"x": "a *b"}, None, r"\*b would name several axes"),
        ({"x": "_ #b"}, None, "at axis 1, '#b' is no size"),
        ({"x": "_ in"}, None, "'in' is a Python keyword"),
        ({"x": "_ __import__('os')"}, None, "is no size"),
        ({"x": "a " * 600}, None, "longer than 1,000 characters"),
        ({"x": "a _"}, {"a": (4, 9)}, "axis 0 makes a 3, but it is between 4 and 9"),
        ({"x": "batch _"}, {"bach": (1, 9)}, "did you mean batch"),
        ({"x": "a _"}, {"a": (9, 1)}, r"write \(min, max\)"),
        ({"x": "a _", "y": [2 * Dim("a")]}, {"a": (1, 9)}, "a is a Dim"),
        ({"z": "a"}, None, "holds no tensor"),
        (None, {"a": (1, 9)}, "no string in dynamic_shapes"),
    ],
)
def test_a_string_that_does_not_fit(shapes, dims, message):
    args = ({"k": torch.ones(3, 4)}, torch.ones(6))
    with pytest.raises(ek.InputError, match=message):
        ek.export(TOTAL, args, {"z": [None]}, dynamic_shapes=shapes, dims=dims)
