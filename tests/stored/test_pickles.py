"""Pickles name classes by their module paths, so a move of the code could lock them out."""

import pickle
import pickletools
import re
import subprocess
import sys
import types
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from torch.utils import _pytree as pytree

import exportkit as ek
from exportkit import _stored
from tests.contract.support import codes

SAVED = Path(__file__).parent / "saved"


@dataclass
class Pair:
    __module__ = "stored_library"

    first: torch.Tensor
    mode: str = "fast"


ek.register_dataclass(Pair, static=["mode"])


@pytest.fixture
def stored(monkeypatch):
    """The values that the first release pickled, and how each printed then, with newer fields."""
    monkeypatch.setitem(sys.modules, "stored_library", types.SimpleNamespace(Pair=Pair))
    values, texts = pickle.loads((SAVED / "values-1.pickle").read_bytes())
    newer = ", min_value=None, max_value=None, ignore_index=None"
    texts["inputs"] = re.sub(r"max_shape=\(.*?\)", rf"\g<0>{newer}", texts["inputs"])
    implied = "  4*(s17 // 4) >= 2\n"
    texts["contract"] = (
        texts["contract"].replace(implied, "").replace("Dims\n", "Outputs\n  not known\nDims\n")
    )
    return values, texts


def test_the_first_releases_contract_checks_as_it_did(stored):
    values, _ = stored
    contract, y = values["contract"], torch.ones(8)
    contract.check(torch.ones(4), y, y, {"pair": Pair(torch.ones(8))}, 7, flag=True)
    refused = contract.violations(torch.ones(9), y, y, {"pair": Pair(torch.ones(18))}, 5, flag=True)
    assert refused == values["error"].violations
    assert (contract.inputs, contract.dims) == (values["inputs"], values["dims"])


def test_the_first_releases_values_print_as_they_did(stored):
    values, texts = stored
    assert {name: str(value) for name, value in values.items()} == texts
    assert values["structure"] == pytree.tree_structure(Pair(torch.ones(1)))


def test_the_first_releases_parts_run():
    split = pickle.loads((SAVED / "part-1.pickle").read_bytes())
    assert split(torch.ones(2)).tolist() == [7]
    assert len(split.state_dict()) == 4


def test_a_contract_that_the_first_release_pickled():
    contract = pickle.loads((SAVED / "contract-1.pickle").read_bytes())
    assert contract.dims["rows"].max == 8
    assert codes(contract, torch.ones(9, 2, device="meta"), torch.ones(9, 2)) == ["range"]


def paths_in(data):
    found = (name for op, name, _ in pickletools.genops(data) if op.name == "GLOBAL")
    return {name.replace(" ", ".") for name in found if name.startswith("exportkit")}


def test_a_new_pickle_names_only_paths_that_stay(stored):
    values, texts = stored
    layers = torch.nn.Sequential(torch.nn.Linear(2, 2))
    module = ek.checked_module(ek.export(layers, (torch.ones(2),)))
    split = ek.split_sequential(torch.fx.symbolic_trace(layers), lambda node: True)
    with pytest.raises(TypeError) as misuse:
        ek.InputContract.from_program(layers)
    data = pickle.dumps((values, module, split, misuse.value), protocol=2)
    assert paths_in(data) == {
        "exportkit.InputError",
        "exportkit._stored.call",
        "exportkit._stored.new",
    }
    again, module, split, error = pickle.loads(data)
    assert {name: str(value) for name, value in again.items()} == texts
    assert torch.equal(module(torch.ones(2)), split(torch.ones(2)))
    assert (type(error), error.args) == (misuse.type, misuse.value.args)


def test_every_key_has_a_home():
    assert all(callable(_stored._find(key)) for key in _stored._HOMES)


def test_an_old_pickle_opens_before_anything_is_imported():
    code = "import pickle, sys; print(pickle.load(open(sys.argv[1], 'rb')), 'torch' in sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", code, SAVED / "contract-1.pickle"])
    assert output.startswith(b"Inputs")
    assert output.split()[-1] == b"False"


def test_the_first_releases_minify_result_and_predicates(tmp_path):
    result, differs = pickle.loads((SAVED / "minified-1.pickle").read_bytes())
    assert not differs(result.reduced, result.args)
    assert result.write_repro(tmp_path, check=False).exists()
    assert paths_in(pickle.dumps((result, differs), protocol=2)) == {"exportkit._stored.new"}


def test_the_first_releases_notes():
    path = SAVED / "notes-1.pt2"
    assert ek.InputContract.from_file(path).dims["rows"] == ek.DimRange("rows", 1, 8)
    module = ek.load(path)
    assert module.contract.dims["rows"] == ek.DimRange("rows", 1, 8)
    assert module(torch.ones(1, 2), torch.ones(2)).tolist() == [[2, 2]]
