"""Tensors, ints and constants: type, rank, dtype, device, layout, value and aliasing."""

import enum
import math

import numpy as np
import pytest
import torch
from torch.export.passes import move_to_device_pass
from torch.testing._internal.two_tensor import TwoTensor

import exportkit as ek
from tests.contract.support import (
    DYNAMIC,
    codes,
    contract_of,
    error_text,
    exported,
    from_archive,
    problems,
)
from tests.support.programs import reloaded

X = torch.ones(2, 3)
cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(scope="module")
def program():
    return exported(lambda self, x: x.sum(x.dim() - 1), X)


@pytest.fixture(scope="module")
def contract(program):
    return ek.InputContract.from_program(program)


def test_dtype():
    ints = torch.ones(2, dtype=torch.int64)
    contract = contract_of(lambda self, a: a + torch.full((2,), 0.5, dtype=a.dtype), ints)
    (violation,) = contract.violations(torch.ones(2))
    assert violation == ek.Violation(
        "dtype",
        "a",
        None,
        torch.int64,
        torch.float32,
        "dtype is float32, but the program was exported with int64",
    )


def test_device_names_both(contract):
    assert problems(contract, X.to("meta")) == [("device", "x")]
    text = error_text(contract.check, X.to("meta"))
    assert "device is meta, but the program was exported with cpu" in text


def test_device_other_than_cpu():
    contract = contract_of(lambda self, x: x + 1, X.to("meta"))
    assert codes(contract, X.to("meta")) == []
    assert codes(contract, X) == ["device"]


@pytest.mark.parametrize("shape", [(), (2,), (2, 3, 1)])
def test_rank(contract, shape):
    assert codes(contract, torch.ones(shape)) == ["rank"]


def test_rank_zero():
    contract = contract_of(lambda self, x: x + 1, torch.tensor(1.0))
    assert codes(contract, torch.tensor(2.0)) == []
    assert codes(contract, torch.ones(1)) == ["rank"]


@pytest.mark.parametrize(
    ("value", "shown"),
    [
        (np.ones((2, 3), dtype="float32"), "numpy.ndarray; convert it with torch.as_tensor"),
        (None, "None"),
        (1.5, "1.5"),
        ([X], "list of 1"),
        (object(), "object"),
        pytest.param(10**5000, "a huge int", id="huge"),
    ],
)
def test_not_a_tensor(contract, value, shown):
    assert codes(contract, value) == ["type"]
    assert error_text(contract.check, value).endswith(f"x: expected f32[2, 3], got {shown}")


def test_sparse_for_dense(contract):
    assert codes(contract, X.to_sparse()) == ["layout"]


def test_dense_for_sparse():
    contract = contract_of(lambda self, x: x.to_dense() + 1, X.to_sparse())
    assert codes(contract, torch.eye(2, 3).to_sparse()) == []
    assert codes(contract, X) == ["layout"]


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
def test_nested_tensor(contract, layout):
    nested = torch.nested.nested_tensor([torch.ones(3), torch.ones(2)], layout=layout)
    assert codes(contract, nested) == ["layout"]


def test_subclasses_and_requires_grad_pass(contract):
    class Tagged(torch.Tensor):
        pass

    for tensor in (X.as_subclass(Tagged), torch.nn.Parameter(X), X.clone().requires_grad_()):
        assert codes(contract, tensor) == []


def test_strides_matter_only_under_strict(program, contract):
    strict = ek.InputContract.from_program(program, strict=True)
    transposed = torch.ones(3, 2).T
    assert codes(contract, transposed) == []
    assert codes(strict, X) == []
    assert codes(strict, transposed) == ["layout"]
    assert "strides are (1, 2), but" in error_text(strict.check, transposed)
    assert codes(strict, torch.ones(2, 4)) == ["size"]


def test_strict_strides_follow_dynamic_sizes():
    def image(*shape):
        return torch.ones(shape).to(memory_format=torch.channels_last)

    program = exported(lambda self, x: x + 1, image(2, 3, 4, 5), shapes=[{2: DYNAMIC, 3: DYNAMIC}])
    strict = ek.InputContract.from_program(program, strict=True)
    assert codes(strict, image(2, 3, 7, 9)) == []
    assert codes(strict, torch.ones(2, 3, 7, 9)) == ["layout"]


CONSTANTS = [None, 0, 1, True, False, 1.0, 0.0, -0.0, math.nan, math.inf, "", "it's", 'a"\n', "1"]


@pytest.mark.parametrize("constant", CONSTANTS, ids=repr)
def test_a_constant_matches_by_type_and_exact_value(constant):
    contract = contract_of(lambda self, x, c: x + 1, X, constant)
    for other in [*CONSTANTS, float("nan"), X, np.float64(1.0), np.ones(2), [1]]:
        same = type(other) is type(constant) and repr(other) == repr(constant)
        assert codes(contract, X, other) == ([] if same else ["value"])


@pytest.mark.parametrize("value", [4.5, 4.0, torch.tensor(4), True, np.int64(4), None], ids=repr)
def test_a_dynamic_int_must_be_an_int(value):
    contract = contract_of(lambda self, x, n: x + n, X, 3, shapes=[None, DYNAMIC])
    assert codes(contract, X, 0) == []
    assert problems(contract, X, value) == [("type", "n")]


def without_examples(program):
    program.example_inputs = None
    return program


@pytest.mark.parametrize(
    "finish", [lambda p: p, reloaded, lambda p: p.run_decompositions(), without_examples]
)
@pytest.mark.parametrize("shapes", [None, [{0: DYNAMIC}, {0: DYNAMIC}]])
def test_one_example_for_two_inputs(finish, shapes):
    one = torch.ones(3)
    program = exported(lambda self, gain, loss: (gain - loss).view(-1, 1), one, one, shapes=shapes)
    contract = ek.InputContract.from_program(finish(program))
    nan = torch.tensor([1.0, math.nan, 2.0])
    assert codes(contract, one, one) == []
    assert codes(contract, nan, nan.clone()) == []
    assert problems(contract, 9 * one, 2 * one) == [("aliased", "loss")]
    assert "export again with a clone" in error_text(contract.check, 9 * one, 2 * one)


def test_one_example_that_is_mutated_must_stay_one_tensor():
    one = torch.ones(3)
    contract = contract_of(lambda self, a, b: a.add_(1) + b, one, one)
    assert codes(contract, one, one) == []
    assert codes(contract, one, one.clone()) == ["aliased"]


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_nested_tensor_for_an_aliased_input():
    contract = ek.InputContract.from_program(exported(lambda self, a, b: a - b, X, X))
    assert problems(contract, X, torch.nested.nested_tensor(list(X))) == [("layout", "b")]


def test_inputs_that_were_traced_apart_are_not_aliased():
    base = torch.ones(2, 3)
    program = exported(lambda self, a, b: a - b, base[0], base[1])
    program.example_inputs = ((base[0],) * 2, {})
    assert codes(ek.InputContract.from_program(program), base[0] * 9, base[1]) == []


def test_ignore_drops_codes(program):
    bad = X.double().to("meta")
    assert codes(ek.InputContract.from_program(program, ignore=["device"]), bad) == ["dtype"]
    assert codes(ek.InputContract.from_program(program, ignore="device"), X.to("meta")) == []
    assert codes(ek.InputContract.from_program(program, ignore={"size"}), torch.ones(5, 3)) == []
    with pytest.raises(ek.UnsupportedError, match="cannot ignore 'devices'; the codes are"):
        ek.InputContract.from_program(program, ignore=["devices"])


@cuda
def test_cuda_index_and_no_synchronization():
    on_gpu = X.to("cuda:0")
    contract = contract_of(lambda self, x: x + 1, on_gpu)
    assert contract.inputs["x"].device == torch.device("cuda:0")
    assert codes(contract, X) == ["device"]
    torch.cuda.set_sync_debug_mode("error")
    try:
        contract.check(on_gpu)
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_an_enum_input_is_a_constant():
    Level = enum.Enum("Level", ["LOW", "HIGH"])
    contract = contract_of(lambda self, x, level: x + level.value, X, Level.LOW)
    assert problems(contract, X, Level.LOW) == []
    assert problems(contract, X, Level.HIGH) == [("value", "level")]


def test_a_module_input_is_refused():
    with pytest.raises(ek.UnsupportedError, match="an input is a module, Linear"):
        contract_of(lambda self, x, layer: layer(x), X, torch.nn.Linear(3, 2))


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_an_index_that_real_tensors_drop(device):
    program = move_to_device_pass(exported(lambda self, x: x + 1, torch.ones(2)), f"{device}:0")
    x = torch.ones(2, device=f"{device}:0")
    for contract in (ek.InputContract.from_program(program), from_archive(program)):
        assert codes(contract, x) == []
        assert contract.inputs["x"].device == x.device


def test_sizes_inside_a_wrapper_subclass():
    def pair(size):
        return TwoTensor(torch.ones(size), torch.ones(size))

    def inner(self, x):
        return x.sin() if x.a.shape[0] % 3 == 0 else x

    shapes = [{0: torch.export.Dim.AUTO}]
    assert codes(from_archive(exported(lambda self, x: -x, pair(12), shapes=shapes)), pair(8)) == []
    program = exported(inner, pair(12), shapes=shapes)
    contract = ek.InputContract.from_program(program)
    assert (codes(contract, pair(9)), codes(contract, pair(8))) == ([], ["guard"])
    with pytest.raises(ek.FormatError, match="lies inside a tensor subclass"):
        from_archive(program)
