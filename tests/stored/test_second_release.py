"""The pickles, notes and embedded contracts of 0.2.0, which `saved/write_second.py` made."""

import enum
import pickle
import sys
import types
from pathlib import Path

import pytest
import torch

import exportkit as ek
from tests.contract.support import codes

SAVED = Path(__file__).parent / "saved"


class Sign(enum.Enum):
    __module__ = "stored_library"

    PLUS = 1
    MINUS = -1


@pytest.fixture(scope="module")
def values():
    return pickle.loads((SAVED / "values-2.pickle").read_bytes())


def test_a_checked_module_keeps_its_ties_limits_and_blocks():
    module = torch.load(SAVED / "module-2.pt", weights_only=False)
    (scores, first), (_, second) = (module(torch.tensor([0])) for _ in range(2))
    assert (scores.tolist(), scores.dtype) == ([[1, 3, 5, 7, 9]], torch.bfloat16)
    assert not torch.equal(first, second)
    assert module.head.weight is module.table.weight
    with pytest.raises(ek.InputError, match="between 0 and 4"):
        module(torch.tensor([5]))
    assert module.calls == 2


def test_parts_and_a_module_that_was_packed_and_cast(values):
    assert values["parts"](torch.ones(2)).tolist() == [7]
    assert values["packed"](torch.ones(1, 2).double()).tolist() == [[7]]
    assert values["packed"].contract.dims["rows"].max == 4


def test_contracts(values):
    contract = values["contract"]
    assert codes(contract, torch.tensor([0, 4])) == []
    assert codes(contract, torch.tensor([0, 5])) == ["element"]
    assert codes(contract, torch.tensor([0, 1, 2])) == ["guard"]
    assert contract.outputs["output[0]"].dtype is torch.bfloat16
    assert values["shorthand"] == ek.InputContract.from_file(SAVED / "cache-2.pt2")
    assert isinstance(values["error"], IndexError)
    assert [each.code for each in values["error"].violations] == ["element"]


def test_results(values):
    assert not values["diff"].ok
    assert {"rows": 5} in [change.sizes for change in values["diff"].changes]
    assert values["comparison"].culprit.module == "2"
    assert values["summary"].modules["0"] == ek.ModuleSummary(ops=1, flops=24, weight_bytes=24)
    assert [(each.op, each.nodes) for each in values["unsupported"]] == [
        ("aten.relu.default", ("relu",))
    ]
    assert values["verdict"].mismatches[0].error == pytest.approx(1)
    for name in ("diff", "comparison", "summary", "verdict"):
        assert str(pickle.loads(pickle.dumps(values[name]))) == str(values[name])


def test_an_enum_a_default_and_a_string(monkeypatch):
    monkeypatch.setitem(sys.modules, "stored_library", types.SimpleNamespace(Sign=Sign))
    with torch.serialization.safe_globals([Sign]):  # The example holds a member.
        module = ek.load(SAVED / "notes-2.pt2")
    result, label = module(torch.ones(2), Sign.MINUS)
    assert (result.tolist(), label) == ([-2, -2], "done")
    assert codes(module.contract, torch.ones(2), Sign.PLUS, 2) == ["value"]


def test_an_empty_cache_may_be_left_out():
    module = ek.load(SAVED / "cache-2.pt2")
    assert module(torch.ones(2), module(torch.zeros(1))).tolist() == [0, 1, 1]


@pytest.mark.parametrize("name", ["embedded-2.pt2", "embedded-2.onnx"])
def test_an_embedded_contract(name):
    assert ek.InputContract.from_file(SAVED / name).dims["rows"] == ek.DimRange("rows", 1, 4)
    if name.endswith("onnx"):
        pytest.importorskip("onnxruntime")
    model = ek.load(SAVED / name)
    assert model(torch.ones(1, 2)).tolist() == [[7]]
    with pytest.raises(ek.InputError, match="between 1 and 4"):
        model(torch.ones(5, 2))
