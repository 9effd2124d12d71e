"""A printed contract and its messages, as a person reads them."""

import pytest
import torch
from torch.export import Dim

import exportkit as ek
from tests.contract.support import DYNAMIC, problems
from tests.contract.written import tensor, written
from tests.support.programs import module_of


def cache(layers=30, batch=2):
    return [(torch.ones(batch, 5, 4), torch.ones(batch, 5, 4)) for _ in range(layers)]


def contract_of_cache(axes, layers):
    model = module_of(lambda self, cache: [keys * 2 for keys, _ in cache])
    program = ek.export(model, (cache(layers),), dynamic_shapes=[[(axes, axes)] * layers])
    return ek.InputContract.from_program(program)


@pytest.fixture(scope="module")
def cached():
    return contract_of_cache({0: Dim("batch", max=8), 1: Dim("past", max=99)}, 30)


def test_a_run_of_like_inputs_takes_one_line(cached):
    assert str(cached).splitlines()[:4] == [
        "Inputs",
        "  cache[0..29][0..1]  f32[batch, past, 4]  cpu",
        "Outputs",
        "  output[0..29]  f32[batch, past, 4]  cpu",
    ]


def test_a_run_folds_even_if_each_input_has_a_dim_of_its_own():
    contract = contract_of_cache({1: DYNAMIC}, 6)
    assert len(contract.dims) == 12
    assert len(str(contract).splitlines()) == 8
    assert str(contract).count("6 dims that may differ") == 2


def test_an_input_that_differs_interrupts_its_run():
    contract = written({f"x{i}": tensor(3 if i == 4 else 2) for i in range(11)}, {})
    assert [line.split()[:2] for line in str(contract).splitlines()[1:4]] == [
        ["x0..3", "f32[2]"],
        ["x4", "f32[3]"],
        ["x5..10", "f32[2]"],
    ]


@pytest.mark.parametrize("layer", [0, 7, 29])
def test_the_one_tensor_that_differs_is_blamed(cached, layer):
    given = cache()
    given[layer] = (torch.ones(3, 5, 4), given[layer][1])
    assert problems(cached, given) == [("size", f"cache[{layer}][0]")]


@pytest.mark.parametrize(
    ("recorded", "shown"),
    [
        (["a != 0", "b <= 4096", "a*b >= 1"], []),
        (["b % 4 == 0", "b % 8 == 0", "b % 2 == 0"], ["b % 8 == 0"]),
        (["16*a*b % 64 == 0"], ["(a*b) % 4 == 0"]),
        (["4*(b // 4) == b"], ["b % 4 == 0"]),
        (["(b - 1) // 32 + 1 != 1"], ["b >= 33"]),
        (["min(b, 512) == b"], ["b <= 512"]),
        (["a <= b", "b <= a"], ["a == b"]),
    ],
)
def test_conditions_are_shown_in_their_simplest_form(recorded, shown):
    contract = written({"x": tensor("a", "b")}, {"a": (1, 64), "b": (1, 4096)}, recorded)
    assert list(contract.conditions) == shown
    assert str(contract).partition("Conditions\n  ")[2] == "\n  ".join(shown)


def test_dims_that_the_outputs_tell_apart_keep_their_names():
    inputs, dims = {f"x{i}": tensor(f"n{i}") for i in range(4)}, [f"n{i}" for i in range(4)]
    for size in ("n2", " + ".join(dims)):
        contract = written(inputs, dict.fromkeys(dims, (1, 9)), output=tensor(size))
        assert f"output  f32[{size}]" in str(contract)
