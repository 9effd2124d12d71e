import collections
import enum
import json
import math
import subprocess
import sys
import tracemalloc
from dataclasses import dataclass
from fractions import Fraction

import jsonschema
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.export import Dim
from transformers import BatchEncoding

import exportkit as ek
from tests.contract.support import error_text
from tests.contract.written import tensor, written
from tests.support.programs import assert_same, module_of
from tests.support.properties import examples


class Mode(enum.Enum):
    FAST = 1
    EXACT = 2


@ek.register_dataclass(name="hosts.Options", static=["mode"])
@dataclass
class Options:
    gain: torch.Tensor
    mode: Mode = Mode.FAST


Pair = collections.namedtuple("Pair", "mask scale")


@pytest.fixture(scope="module")
def contract():
    def forward(self, ids, extras, steps, *, options):
        return (
            self.table(ids).sum(-1) * extras[3].mask * steps * options.gain + extras["xs"][0].sum()
        )

    model = module_of(forward)
    model.table = torch.nn.Embedding(100, 2)
    ids, mask = torch.ones(2, 3, dtype=torch.int64), torch.ones(2, 3, dtype=torch.bool)
    extras = {3: Pair(mask, 2.0), "xs": (torch.ones(2, dtype=torch.bfloat16), None)}
    axes = [Dim("batch", min=1, max=8), Dim("seq", min=1, max=16)]
    shapes = [axes, {3: Pair(axes, None), "xs": (None, None)}, Dim.DYNAMIC, None]
    kwargs = {"options": Options(torch.ones((), dtype=torch.float16))}
    program = ek.export(model, (ids, extras, 4), kwargs, dynamic_shapes=shapes)
    return ek.InputContract.from_program(program)


def request(**changes):
    extras = {"3": {"mask": [[True, False]]}, "xs": [[1.5, 2], None]}
    return {"ids": [[1, 2]], "extras": extras, "steps": 3, "options": {"gain": 0.5}} | changes


def as_json(value):
    if isinstance(value, Options):
        return vars(value)
    return value.tolist() if torch.is_tensor(value) else value.name


def problems(contract, request, **options):
    with pytest.raises(ek.InputError) as error:
        contract.convert(request, **options)
    assert (
        len(json.dumps(error.value.to_dict(), allow_nan=False, ensure_ascii=False).encode()) < 10**5
    )
    return [(each.code, each.path) for each in error.value.violations]


@examples(30)
@given(seed=st.integers(0, 2**32))
def test_the_json_of_a_sampled_call_gives_that_call_back(contract, seed):
    args, kwargs = contract.sample(seed=seed)
    named = dict(zip(["ids", "extras", "steps"], args, strict=True)) | kwargs
    sent = json.loads(json.dumps(named, default=as_json))
    assert_same(contract.convert(sent), (args, kwargs))
    assert_same(contract.convert(named), (args, kwargs))
    jsonschema.Draft202012Validator(contract.json_schema()).validate(sent)


DTYPES = ["bool", "uint8", "int8", "int32", "int64", "uint64", "float16", "float32", "bfloat16"]
edges = st.sampled_from([2**n for n in (0, 1, 7, 8, 16, 31, 53, 63, 64, 128, 1024)])
integers = st.builds(
    lambda sign, x, step: sign * x + step, st.sampled_from([1, -1]), edges, st.integers(-1, 1)
)
numbers = (
    integers | st.booleans() | st.floats() | integers.filter(lambda x: abs(x) < 1e300).map(float)
)


def exactly(number, dtype):
    """The value in that dtype, or None if it would be lost."""
    if dtype.is_floating_point:
        if abs(number) >= 2**1024 - 2**970 and number != math.inf != -number:
            return None
        rounded = torch.tensor(float(number), dtype=torch.float64).to(dtype).item()
        return None if math.isinf(rounded) and not math.isinf(number) else rounded
    if isinstance(number, float) and not math.isfinite(number):
        return None
    low, high = (0, 1) if dtype is torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    return int(number) if Fraction(number).denominator == 1 and low <= number <= high else None


@examples(300)
@given(st.lists(numbers, min_size=1, max_size=3), st.sampled_from(DTYPES), st.booleans())
def test_a_number_is_converted_exactly_if_nothing_is_lost(items, name, as_array):
    contract = written({"x": tensor(len(items), dtype=name)}, {})
    sent = items
    if as_array and np.array(items).dtype != object:
        sent = np.array(items)
        sent, items = sent.astype(sent.dtype.newbyteorder()), sent.tolist()
    expected = [exactly(item, getattr(torch, name)) for item in items]
    if None in expected:
        assert problems(contract, {"x": sent}) == [("dtype", "x")]
    else:
        (made,), _ = contract.convert({"x": sent})
        assert made.dtype is getattr(torch, name)
        np.testing.assert_allclose(made.tolist(), expected, rtol=2e-3 if "f" in name else 0)
        assert "f" in name or made.tolist() == expected


junk = st.recursive(
    st.none() | numbers | st.text(st.characters(), max_size=3) | st.just(10**400),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["3", "xs", "mask"]), inner)
    ),
    max_leaves=6,
)


@examples(200)
@given(changes=st.dictionaries(st.sampled_from([*request(), "other"]), junk, max_size=2))
def test_whatever_is_sent_gives_a_good_call_or_our_error(contract, changes):
    try:
        args, kwargs = contract.convert(request(**changes))
    except ek.InputError:
        assert problems(contract, request(**changes))
    else:
        contract.check(*args, **kwargs)


@pytest.mark.parametrize(
    "ids",
    [
        [[1.0, 2.0]],
        ((1, np.int16(2)),),
        [np.array([1, 2])],
        [torch.tensor([1, 2])],
        np.array([[2, 1]], ">i4")[:, ::-1],
        np.broadcast_to(np.array([1, 2]), (1, 2)),
        np.array([[1, 2]], object),
        np.array([[1, 2]])[::-1],
        torch.tensor([[1.0, 2.0]], dtype=torch.bfloat16, requires_grad=True),
    ],
)
def test_each_way_to_send_a_tensor(contract, ids):
    assert_same(contract.convert(BatchEncoding(request(ids=ids))), contract.convert(request()))


@pytest.mark.parametrize(
    ("ids", "words"),
    [
        ([[1, 101.7]], "element [0, 1] is 101.7, but must be a whole number"),
        pytest.param([[1, 10**5000]], "element [0, 1] is a huge number", id="huge"),
        ([[1, None]], "element [0, 1] is null"),
        ([["1", 2]], "element [0, 0] is '1'"),
        ([[1, [2]]], "element [0, 1] is a list of 1 item"),
        ([[1, 100]], "element [0, 1] is 100, but must be between 0 and 99"),
        ([[1, 2], [3]], "row [1] is a list of 1 item, but the first has 2 items"),
        (np.ma.array([[1, 2]], mask=[[0, 1]]), "element [0, 1] is null"),
        ([[1, np.ma.masked]], "element [0, 1] is null"),
        ([[1, np.timedelta64(5, "ns")]], "element [0, 1] is a timedelta64"),
        ([[1, torch.tensor([[4]])]], "element [0, 1] is a Tensor"),
        (torch.ones(1, 2).to_sparse(), "cannot be read"),
        (torch.empty(1, 2, dtype=torch.float4_e2m1fn_x2), "cannot be read"),
        (np.array([["1", "2"]]), "not numbers"),
        ([1, 2], "expected i64[batch, seq], got 1 axis"),
        ("text", "got 'text'"),
    ],
)
def test_a_bad_tensor_is_explained(contract, ids, words):
    assert words in error_text(contract.convert, request(ids=ids))


def test_one_error_lists_every_problem(contract):
    extras = {"3": {"mask": [[1, 2, 0]], "scale": 3}, "xs": [[1e39, 2], None]}
    bad = request(ids=[[1, 100]], extras=extras, steps=1.5, options={"mode": "EXACT"}, idz=1)
    assert sorted(problems(contract, bad)) == [
        ("dtype", "extras['xs'][0]"),
        ("dtype", "extras[3].mask"),
        ("element", "ids"),
        ("signature", "idz"),
        ("size", "extras[3].mask"),
        ("structure", "options.gain"),
        ("type", "steps"),
        ("value", "extras[3].scale"),
        ("value", "options.mode"),
    ]
    assert problems(contract, [1]) == [("signature", "")]


def test_unknown_keys_can_be_dropped(contract):
    more = request(options={"gain": 0.5, "id": 1}, **{f"k{i}" * 999: i for i in range(999)})
    assert len(problems(contract, more)) == 14
    assert_same(contract.convert(more, extra="drop"), contract.convert(request()))
    with pytest.raises(ValueError, match="extra must be 'refuse' or 'drop'"):
        contract.convert(more, extra="ignore")


def test_a_huge_request_is_refused_before_it_is_made(contract):
    unbounded, endless = written({"x": tensor("n", "m")}, dict.fromkeys("nm", (0, None))), []
    endless.append(endless)
    rows, wide = [[1] * 10**4] * 10**4, np.broadcast_to(1.0, (10**5, 10**5))
    for each in (contract, unbounded):
        problems(each, {})
    tracemalloc.start()
    try:
        assert ("range", "ids") in problems(contract, request(ids=rows[:1000]))
        assert [problems(unbounded, {"x": x}) for x in (rows, wide)] == [[("size", "x")]] * 2
        assert problems(unbounded, {"x": endless}) == [("rank", "x")]
        assert tracemalloc.get_traced_memory()[1] < 10**6
    finally:
        tracemalloc.stop()


def test_tensors_land_on_the_device_and_in_the_strides_of_the_contract():
    (made,), _ = written({"x": tensor(2) | {"device": "meta"}}, {}).convert({"x": [1, 2]})
    assert made.is_meta
    transposed = written({"x": tensor(2, 3) | {"strides": [1, 2]}}, {}, strict=True)
    (made,), _ = transposed.convert({"x": [[1, 2, 3], [4, 5, 6]]})
    assert (made.stride(), made.tolist()) == ((1, 2), [[1, 2, 3], [4, 5, 6]])


def test_a_device_that_is_not_there():
    absent = {"x": tensor(2) | {"device": "cuda:99"}}
    with pytest.raises(ek.UnsupportedError, match="cannot make tensors on cuda:99 here"):
        written(absent, {}).convert({"x": [1, 2]})
    assert written(absent, {}).convert({"x": [1, 2]}, to="numpy")[0][0].tolist() == [1, 2]
    assert written(absent, {}, ignore=["device"]).convert({"x": [1, 2]})[0][0].tolist() == [1, 2]


def test_a_dtype_that_torch_lacks():
    with pytest.raises(ek.UnsupportedError, match="float3 is not a dtype"):
        written({"x": tensor(1, dtype="float3")}, {}).convert({"x": [1]})


def test_an_empty_list_takes_its_later_sizes_from_the_rest():
    contract = written({"a": tensor("n", "m"), "b": tensor("m")}, {"n": (0, 4), "m": (1, 9)})
    (a, _), _ = contract.convert({"a": [], "b": [1, 2, 3]})
    assert a.shape == (0, 3)


def test_an_empty_list_whose_later_size_has_no_value():
    contract = written({"a": tensor(0, "4 // n"), "b": tensor("n")}, {"n": (0, 4)})
    assert problems(contract, {"a": [], "b": []}) == [("size", "a")]


def test_a_huge_number_in_a_constant():
    contract = written({"x": {"kind": "constant", "value": {"list": [1]}}}, {})
    assert problems(contract, {"x": [10**5000]}) == [("value", "x")]


def test_nothing_is_cast_to_float8():
    contract = written({"x": tensor(1, dtype="float8_e4m3fn")}, {})
    assert problems(contract, {"x": [1000.0]}) == [("dtype", "x")]


def test_an_enum_that_is_not_imported():
    constant = {
        "kind": "constant",
        "value": {"enum": "absent:Mode", "member": "A"},
        "static": False,
    }
    contract = written({"mode": constant}, {})
    assert contract.json_schema()["properties"]["mode"] == {"const": "A"}
    with pytest.raises(ek.UnsupportedError, match="import absent first"):
        contract.convert({})


GATEWAY = """
import sys, exportkit as ek
contract = ek.InputContract.from_json(sys.argv[1])
print(repr(contract.convert({"x": [1, 2.0]}, to="numpy")))
try:
    contract.convert({"x": [1, 2, 3.5]}, to="numpy")
except ek.InputError as error:
    print(error.to_dict()["count"], "torch" in sys.modules)
"""


def test_arrays_are_made_without_torch():
    text = written({"x": tensor(2, dtype="int32")}, {}).to_json()
    output = subprocess.check_output([sys.executable, "-c", GATEWAY, text], text=True)
    assert output == "((array([1, 2], dtype=int32),), {})\n2 False\n"


def test_an_error_as_json():
    contract = written({"x": tensor("n")}, {"n": (1, 4)})
    with pytest.raises(ek.InputError) as error:
        contract.check(torch.ones(5, dtype=torch.int8))
    body = error.value.to_dict()
    assert (body["message"], body["count"]) == ("2 problems with the inputs", 2)
    assert [(x["code"], x["axis"], x["expected"], x["actual"]) for x in body["violations"]] == [
        ("dtype", None, "float32", "int8"),
        ("range", 0, {"name": "n", "min": 1, "max": 4}, 5),
    ]


@pytest.mark.parametrize(
    "changes", [{"ids": [[100]]}, {"ids": [[1]] * 9}, {"ids": [1]}, {"steps": 1.5}, {"x": 1}]
)
def test_the_schema_refuses_what_it_can_express(contract, changes):
    schema = contract.json_schema()
    jsonschema.Draft202012Validator.check_schema(schema)
    validator = jsonschema.Draft202012Validator(schema)
    assert validator.is_valid(request())
    assert not validator.is_valid(request(**changes))
