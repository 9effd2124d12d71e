import collections
import dataclasses
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import exportkit as ek
from exportkit._tensors.compare import Tolerance, compare

Pair = collections.namedtuple("Pair", "low high")
NAN, INF = math.nan, math.inf


@ek.register_dataclass
@dataclasses.dataclass
class Scores:
    logits: torch.Tensor
    extra: torch.Tensor | None = None


def texts(actual, expected, **tolerance):
    return [str(found) for found in compare(actual, expected, Tolerance(**tolerance))]


def test_each_difference_has_its_path_and_largest_error():
    def result(shift):
        grid = torch.tensor([[1.0, 2 + shift], [3 + 2 * shift, 4.0]])
        return {"same": torch.ones(2), "rest": [Pair(1, 2 + 4 * shift), Scores(grid)]}

    assert compare(result(0.0), result(0.0)) == []
    found = compare(result(0.25), result(0.0))
    assert [difference.error for difference in found] == [1, 0.5]
    assert list(map(str, found)) == [
        "output['rest'][0].high is 3, not 2",
        "output['rest'][1].logits is off by up to 0.5: at [1, 0] it is 3.5, not 3",
    ]


@pytest.mark.parametrize(
    ("actual", "expected", "message"),
    [
        (torch.ones(1), torch.ones(2), "is f32[1], not f32[2]"),
        (torch.ones(2).double(), torch.ones(2), "is f64[2], not f32[2]"),
        (torch.ones(2, device="meta"), torch.ones(2), "is f32[2] on meta, not f32[2]"),
        (torch.ones(2).to_sparse(), torch.ones(2), "is sparse_coo f32[2], not f32[2]"),
        (None, torch.ones(()), "is None, not f32[]"),
        (1, True, "is int, not bool"),
        ([1], (1,), "is list, not tuple"),
        ([], [1, 2], "has no items, not [0] and [1]"),
        ({"a": 1}, {"b": 1}, "has ['a'], not ['b']"),
        ("sum", "mean", "is 'sum', not 'mean'"),
    ],
)
def test_outputs_of_another_form_have_no_error(actual, expected, message):
    (found,) = compare(actual, expected)
    assert (found.path, found.error, found.message) == ("output", None, message)


def test_static_fields_of_a_dataclass_are_compared():
    @ek.register_dataclass(static=["unit"])
    @dataclasses.dataclass
    class Length:
        value: int
        unit: str

    assert texts(Length(1, "m"), Length(1, "km")) == ["output.unit is 'm', not 'km'"]


def test_key_order_and_look_alike_containers_do_not_matter():
    assert compare({"a": (2, 3), "b": 1}, {"b": 1, "a": torch.Size([2, 3])}) == []


@pytest.mark.parametrize("actual", [NAN, INF, -INF, 1.0])
@pytest.mark.parametrize("expected", [NAN, INF, -INF, 1.0])
def test_nan_and_infinity_agree_only_with_themselves(actual, expected):
    errors = [] if repr(actual) == repr(expected) else [INF]
    for wrap in (float, lambda value: torch.tensor([0.0, value])):
        assert [found.error for found in compare(wrap(actual), wrap(expected))] == errors


@pytest.mark.parametrize(
    ("dtype", "rounding", "wrong"),
    [
        (torch.float64, 1e-11, 1e-7),
        (torch.float32, 1e-5, 1e-3),
        (torch.complex64, 1e-5, 1e-3),
        (torch.float16, 4e-3, 0.05),
        (torch.bfloat16, 3e-2, 0.2),
        (torch.float8_e4m3fn, 0.125, 1.0),
    ],
)
def test_tolerances_follow_the_dtype(dtype, rounding, wrong):
    def near_one(error):
        return torch.tensor([1 + error], dtype=torch.float64).to(dtype)

    assert not compare(near_one(rounding), near_one(0))
    assert compare(near_one(wrong), near_one(0))


def test_rounding_of_large_sums_is_no_difference():
    left, right = torch.randn(64, 512) * 100, torch.randn(512, 64)
    exact = (left.double() @ right.double()).float()
    assert not torch.allclose(left @ right, exact, rtol=1e-4, atol=1e-5)
    assert not compare(left @ right, exact)


def test_a_large_fill_value_hides_nothing():
    expected = torch.tensor([-1e9, -1e9, -1e9, 1.0])
    assert compare(expected + torch.tensor([0, 0, 0, 0.01]), expected)


def test_integers_are_exact_whatever_the_tolerance():
    large = torch.tensor([2**62])
    assert [found.error for found in compare(large + 1, large, Tolerance(1, 5))] == [1]
    assert texts(torch.tensor(True), torch.tensor(False)) == ["output is True, not False"]


def test_an_error_is_found_anywhere_in_a_large_tensor():
    actual = torch.zeros(3, 2**19)
    actual[0, 1], actual[2, 7] = 1, -2
    assert texts(actual, torch.zeros(3, 2**19)) == [
        "output is off by up to 2: at [2, 7] it is -2, not 0"
    ]


def test_sparse_empty_and_meta_tensors():
    assert compare(torch.eye(2).to_sparse() * 2, torch.eye(2).to_sparse())[0].error == 1
    assert not compare(torch.ones(0, 2), torch.ones(0, 2))
    assert not compare(torch.ones(2, device="meta"), torch.ones(2, device="meta"))


@pytest.mark.parametrize("value", [-1, NAN, INF, "1e-3"])
def test_a_bad_tolerance_is_refused(value):
    with pytest.raises(ek.UnsupportedError, match="atol must be a number of 0 or more"):
        Tolerance(atol=value)


quarters = st.integers(-20, 20).map(lambda count: count / 4)


@given(st.lists(st.tuples(quarters, quarters), min_size=1), quarters.map(abs), quarters.map(abs))
def test_set_tolerances_mean_what_they_say(pairs, rtol, atol):
    errors = [abs(a - e) for a, e in pairs if abs(a - e) > atol + rtol * abs(e)]
    found = compare(*torch.tensor(pairs).T, Tolerance(rtol, atol))
    assert [difference.error for difference in found] == ([max(errors)] if errors else [])


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize(
    "dtype", [torch.complex32, torch.float4_e2m1fn_x2, torch.bits16, torch.uint4]
)
def test_dtypes_that_have_few_kernels(dtype):
    first, same, second = (torch.tensor([1, 2, 3, last]).half().view(dtype) for last in (4, 4, 9))
    assert compare(first, same) == []
    assert "is off by" in compare(first, second)[0].message
