"""Pickles name classes by their module paths, so a move of the code could lock them out."""

import pickle
import sys
import types
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from torch.utils import _pytree as pytree

import exportkit as ek

SAVED = Path(__file__).parent / "saved"


@dataclass
class Pair:
    __module__ = "stored_library"

    first: torch.Tensor
    mode: str = "fast"


ek.register_dataclass(Pair, static=["mode"])


@pytest.fixture
def stored(monkeypatch):
    """The values that the first release pickled, and how each printed then."""
    monkeypatch.setitem(sys.modules, "stored_library", types.SimpleNamespace(Pair=Pair))
    return pickle.loads((SAVED / "values-1.pickle").read_bytes())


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
