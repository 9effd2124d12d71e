import itertools
import math
import re

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch.export import Dim

import exportkit as ek
from exportkit._symbolic.expressions import holds
from exportkit._symbolic.parse import parse
from tests.contract.support import codes, error_text
from tests.contract.written import accepts, tensor, written
from tests.support.conditions import condition_texts, intervals
from tests.support.programs import module_of
from tests.support.properties import examples

VECTORS = {"x": tensor("a"), "y": tensor("b")}
GRID = list(itertools.product(range(14), repeat=2))


def python_says(text, a, b):
    try:
        return bool(eval(text, dict(vars(math), pow=pow), {"a": a, "b": b}))
    except ZeroDivisionError:  # It does not hold, unless the divisor cancels, as in `a // a`.
        return holds(parse(text), {"a": a, "b": b})


ends = st.tuples(st.none() | st.integers(0, 5), st.none() | st.integers(5, 14))
texts = st.lists(condition_texts("ab"), max_size=2)


@examples(15)
@given(intervals(), intervals(), texts, st.dictionaries(st.sampled_from("ab"), ends), texts)
def test_a_restriction_accepts_what_brute_force_does(a, b, own, dims, conditions):
    contract = written(VECTORS, {"a": a, "b": b}, own)
    asked = [*conditions, *(f"{lo or 0} <= {x} <= {hi or 99}" for x, (lo, hi) in dims.items())]
    before = [point for point in GRID if accepts(contract, *point)]
    expected = [point for point in before if all(python_says(text, *point) for text in asked)]
    if not expected and (before or asked):
        try:
            restricted = contract.restrict(dims=dims, conditions=conditions)
        except ValueError as error:
            assert "no call would be left" in str(error)
            return
        assert not before, "the restriction left no call, and was accepted"
    restricted = contract.restrict(dims=dims, conditions=conditions)
    for each in (restricted, ek.InputContract.from_json(restricted.to_json())):
        assert [point for point in GRID if accepts(each, *point)] == expected
        assert each == restricted


@examples(60)
@example(
    (0, 3),
    (0, 9),
    ["not (b <= floor(sqrt(abs(a % (b - 2)))) and a % 2 == 0)", "a % 2 == 0", "b % 2 == 1"],
)
@given(intervals(), intervals(), st.lists(condition_texts("ab"), max_size=4))
def test_the_conditions_that_are_shown_give_the_same_verdicts(a, b, own):
    contract = written(VECTORS, {"a": a, "b": b}, own)
    inside = list(itertools.product(range(a[0], a[1] + 1), range(b[0], b[1] + 1)))

    def passing(tests):
        return [point for point in inside if all(python_says(text, *point) for text in tests)]

    shown = contract.conditions
    assert passing(shown) == passing(own)
    for left_out in shown if passing(own) else ():
        assert passing([text for text in shown if text != left_out]) != passing(own)


@pytest.fixture(scope="module")
def contract():
    model = module_of(lambda self, ids, mask, x: self.table(ids) * mask[..., None] + x)
    model.table = torch.nn.Embedding(100, 4)
    axes = [Dim("batch", min=1, max=64), Dim("seq", min=1, max=512)]
    program = ek.export(model, call(2, 3), dynamic_shapes=[axes, axes, None])
    return ek.InputContract.from_program(program)


def call(batch, seq, token=1, mask=1):
    return torch.full((batch, seq), token), torch.full((batch, seq), mask), torch.ones(4)


def test_a_deployment_takes_less_than_its_program(contract):
    before = contract.to_json()
    narrow = contract.restrict(
        dims={"batch": (1, 16)}, values={"mask": (0, 1)}, conditions=["batch*seq <= 4096"]
    )
    assert codes(narrow, *call(16, 256)) == []
    assert codes(narrow, *call(17, 2)) == ["range"]
    assert codes(narrow, *call(16, 257)) == ["guard"]
    assert codes(narrow, *call(2, 2, token=100, mask=2)) == ["element", "element"]
    assert narrow.conditions == ("batch*seq <= 4096",)
    assert narrow.outputs["output"].max_shape == (16, 512, 4)
    assert all(not narrow.violations(*narrow.sample(seed=seed)[0]) for seed in range(5))
    assert contract.to_json() == before


def test_a_restriction_never_widens(contract):
    wider = contract.restrict(dims={"seq": (0, 9999)}, values={"ids": (-5, 500)})
    assert wider == ek.InputContract.from_json(contract.to_json(), values=True)


def test_a_restriction_counts_even_if_its_code_was_ignored(contract):
    lax = ek.InputContract.from_json(contract.to_json(), ignore=["range", "dtype"])
    assert codes(lax.restrict(dims={"batch": 2}), *call(3, 2)) == ["range"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"dims": {"batch": (100, 200), "seq": (1, 8)}},
            "the restriction says batch is between 100 and 200, but the contract says batch is "
            "between 1 and 64",
        ),
        (
            {"conditions": ["seq % 2 == 0", "batch < 9", "seq % 4 == 1"]},
            "the restriction says seq % 2 == 0 and seq % 4 == 1",
        ),
        ({"values": {"ids": (100, 200)}}, "needs ids between 0 and 99 (the rows of table.weight)"),
        ({"dims": {"bacth": 1}}, "did you mean batch"),
        ({"dims": {"batch": (4, 2)}}, "min is above its max"),
        ({"values": {"masks": (0, 1)}}, "did you mean mask"),
        ({"values": {"x": (0, 1)}}, "only the elements of dense integer tensors"),
        ({"conditions": ["batch*seq"]}, "is no test"),
        ({"conditions": ["seq % (batch or 1) == 0"]}, "and, or must join tests"),
        ({"conditions": ["seq^2 < 9"]}, "write ** for a power"),
        ({"conditions": ["length < 9"]}, "'length', which is no dim"),
        ({"conditions": ["batch = 1"]}, "conditions: "),
        ({"conditions": ["open('made', 'w') == 1"]}, "conditions: "),
    ],
)
def test_a_mistake_is_named(contract, options, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match=re.escape(message)):
        contract.restrict(**options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "options", [{"dims": [1, 2]}, {"dims": {"seq": (1.5, 2)}}, {"conditions": [1]}]
)
def test_an_argument_of_the_wrong_type_is_named(contract, options):
    with pytest.raises(TypeError, match=next(iter(options))):
        contract.restrict(**options)


def test_renaming_reaches_every_use_of_a_dim():
    limit = {"path": "x", "min": 0, "max": "s1 - 1", "stretch": None}
    limit |= {"ignore_index": None, "offsets": False}
    contract = written(
        {"x": tensor("s0", dtype="int64"), "y": tensor("2*s1")},
        {"s0": (1, 8), "s1": (1, 9)},
        ["s0 < s1"],
        tensor("s0 + s1"),
        elements=[limit],
    )
    swapped = contract.rename({"s0": "s1", "s1": "nodes"})
    assert not re.search("s0", swapped.to_json())
    assert (swapped.conditions, swapped.inputs["x"].max_value) == (("s1 < nodes",), "nodes - 1")
    assert "nodes must be" in error_text(swapped.check, torch.tensor([1]), torch.ones(20))
    assert swapped.rename({"s1": "s0", "nodes": "s1"}) == contract


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ({"sek": "n"}, "did you mean seq"),
        ({"seq": "batch"}, "batch and seq all batch"),
        ({"seq": "sequence length"}, "needs a Python name"),
        ({"seq": "lambda"}, "needs a Python name"),
    ],
)
def test_a_name_that_cannot_work_is_refused(contract, names, message):
    with pytest.raises(ValueError, match=message):
        contract.rename(names)


@pytest.mark.parametrize("name", ["min", "torch", "len", "längd"])
def test_a_name_that_python_or_torch_also_uses(contract, name):
    renamed = contract.rename({"seq": name}).restrict(conditions=[f"min({name}, batch) < 4"])
    renamed = ek.InputContract.from_json(renamed.to_json())
    assert [codes(renamed, *call(5, seq)) for seq in (3, 4)] == [[], ["guard"]]


def test_offsets_must_still_start_at_0():
    example = torch.tensor([1, 2, 3]), torch.tensor([0, 2])
    contract = ek.InputContract.from_program(ek.export(torch.nn.EmbeddingBag(9, 2), example))
    with pytest.raises(ValueError, match="no call would be left"):
        contract.restrict(values={"offsets": (1, 5)})


def test_a_dim_of_zero_is_not_reported_again_for_a_division_by_it():
    contract = written({"x": tensor("n", "m")}, {"n": (1, 9), "m": (0, 9)})
    divisible = contract.restrict(conditions=["m % n == 0"])
    assert [each.code for each in divisible.violations(torch.ones(0, 4))] == ["range"]
