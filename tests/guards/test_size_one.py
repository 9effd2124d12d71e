"""Which dims a guard lets be 1. `real.py` holds those verdicts to Inductor."""

import json

import pytest
import torch
from torch.export import Dim
from torch.nn import functional as F

import exportkit as ek
from tests.contract.support import contract_of
from tests.support import models

RIGHT_AT_ONE = {
    "roll": lambda x: x.roll(3, 0),
    "var": lambda x: x.var(0, correction=0),
    "cumsum": lambda x: x.cumsum(0),
    "last": lambda x: x[-1] * 2,
    "pad": lambda x: F.pad(x, (0, 0, 1, 1)),
    "softmax": lambda x: x.softmax(0),
    "tril": lambda x: (x @ x.t()).tril(),
    "argmax": lambda x: x.argmax(0),
    "conv": lambda x: F.conv1d(x[:, None], torch.ones(2, 1, 3)),
    "wrap": lambda x: x[torch.arange(4) % x.shape[0]],
}
WRONG_AT_ONE = {
    "slice": lambda x: x[:2],
    "diagonal": lambda x: x[:, :2].diagonal(),
    "trace": lambda x: x[:, :2].trace(),
    "narrow": lambda x: x.narrow(0, 0, 2),
    "unfold": lambda x: x.unfold(0, 2, 1),
    "topk": lambda x: x.topk(2, 0)[0],
    "circular": lambda x: F.pad(x.t()[None], (2, 2), mode="circular"),
    "slice_scatter": lambda x: x.slice_scatter(torch.ones(2, 4), 0, 0, 2),
    "amax": lambda x: x[1:].amax(0),
    "quotient": lambda x: x * (4 // (x.shape[0] - 1)),
}


def assumed(contract):
    stored = json.loads(contract.to_json())
    return [each["test"] for each in stored["assumptions"] + stored["compiler_assumptions"]]


@pytest.mark.parametrize("name", [*RIGHT_AT_ONE, *WRONG_AT_ONE])
def test_an_op(name):
    op = (RIGHT_AT_ONE | WRONG_AT_ONE)[name]
    contract = contract_of(lambda self, x: op(x), torch.ones(7, 4), shapes=[{0: Dim.AUTO}])
    is_refused = assumed(contract) or contract.violations(torch.ones(1, 4))
    assert bool(is_refused) == (name in WRONG_AT_ONE)


@pytest.mark.long
@pytest.mark.parametrize("name", ["bert", "llama", "resnet"])
def test_real_models_take_one_row_and_one_token(name):
    assert assumed(ek.InputContract.from_program(models.build(name, 1).export())) == []
