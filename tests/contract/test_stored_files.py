"""Files that other versions of torch and of exportkit saved. They are never written again."""

import itertools
import json
import zipfile

import pytest
import torch

import exportkit as ek
from tests.contract.saved.make_archive import Model
from tests.contract.support import codes
from tests.contract.test_files import SAVED, SCHEMA, places, zipped
from tests.support.programs import assert_same

TORCHES = ["2.9.1", "2.10.0", "2.11.0", "2.12.1", "2.13.0", "2.14.1", "2.15.0", "2.16.0"]


def call(batch=2, seq=3, pairs=7, token=49, scale=0.5):
    extra = {"masks": [torch.ones(batch, seq)], "pairs": torch.ones(pairs)}
    return torch.full((batch, seq), token), extra, scale


@pytest.mark.parametrize("version", TORCHES)
def test_the_archive_of_each_torch(version):
    contract = ek.InputContract.from_file(SAVED / f"torch-{version}.pt2", strict=True, values=True)
    for batch, seq in itertools.product([1, 2, 5, 8, 9], [2, 8, 9, 12, 13]):
        is_good = 2 <= batch <= 8 and seq <= 12 and batch * seq <= 40
        assert (not contract.violations(*call(batch, seq))) == is_good
    assert [n for n in range(15) if not contract.violations(*call(pairs=n))] == [5, 7, 9, 11]
    assert codes(contract, *call(token=50, scale=1.0)) == ["element", "value"]
    assert list(contract.outputs) == ["output['hidden']", "output['pairs']"]
    assert contract.unproven == ()


def test_an_archive_from_before_torch_saved_guards_says_so(tmp_path):
    with zipfile.ZipFile(SAVED / "torch-2.9.1.pt2") as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    model = json.loads(members[name := "torch-2.9.1/models/model.json"])
    del model["guards_code"]
    (tmp_path / "old.pt2").write_bytes(zipped(members | {name: json.dumps(model)}))
    with pytest.warns(UserWarning, match="torch saved none before 2.9"):
        contract = ek.InputContract.from_file(tmp_path / "old.pt2")
    assert "Unproven\n  the conditions on sizes: torch saved none" in str(contract)


@pytest.mark.parametrize("name", ["embedded-2.pt2", "embedded-2.onnx"])
def test_an_embedded_contract_of_version_2_still_opens(name):
    contract, served = ek.InputContract.from_file(SAVED / name), ek.load(SAVED / name)
    assert [str(dim) for dim in contract.dims.values()] == [
        "batch: between 1 and 4",
        "seq: between 1 and 12",
        "half: between 2 and 5",
    ]
    assert (contract.conditions, contract.inputs["ids"].max_value) == (("batch*seq <= 40",), 49)
    torch.manual_seed(0)
    assert_same(served(*call(4, 10)), Model().requires_grad_(False)(*call(4, 10)))
    with pytest.raises(ek.InputError, match="batch must be between 1 and 4"):
        served(*call(5))


def test_no_key_of_version_2_is_lost():
    text = (SAVED / "contract-2-every-key.json").read_text()
    stored, contract = json.loads(text), ek.InputContract.from_json(text)
    keys = {name for holder, key in places(SCHEMA) if key == "properties" for name in holder[key]}
    assert keys <= {key for _, key in places(stored)}
    assert json.loads(contract.to_json()) == stored
