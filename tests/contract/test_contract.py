"""What a contract shows of itself, and how its errors read."""

import copy
import inspect
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.export import Dim

import exportkit as ek
from exportkit._contract.contract import checker_of
from tests.contract.support import DYNAMIC, codes, contract_of, error_text, exported


def ids(*shape):
    return torch.ones(shape, dtype=torch.int64)


@pytest.fixture(scope="module")
def contract():
    axes = [Dim("batch", min=1), Dim("seq", min=1, max=512)]
    return contract_of(
        lambda self, input_ids, attention_mask, cache: input_ids * attention_mask,
        kwargs={"input_ids": ids(2, 7), "attention_mask": ids(2, 7), "cache": None},
        shapes=[axes, axes, None],
    )


def test_one_error_lists_every_problem(contract):
    call = {"input_ids": torch.ones(4, 600), "attention_mask": ids(3, 600), "cache": None}
    assert error_text(contract.check, **call) == (
        "3 problems with the inputs\n"
        "\n"
        "  input_ids: expected i64[batch, seq], got f32[4, 600]\n"
        "    dtype is float32, but the program was exported with int64\n"
        "    axis 1 is 600, but seq must be between 1 and 512\n"
        "  attention_mask: expected i64[batch, seq], got i64[3, 600]\n"
        "    axis 0 is 3, but batch is 4 (from axis 0 of input_ids)"
    )


def test_a_dim_is_read_from_the_next_input_when_the_first_is_unusable(contract):
    assert codes(contract, input_ids=None, attention_mask=ids(3, 600), cache=None) == [
        "type",
        "range",
    ]


def test_str(contract):
    assert str(contract) == (
        "Inputs\n"
        "  input_ids       i64[batch, seq]  cpu\n"
        "  attention_mask  i64[batch, seq]  cpu\n"
        "  cache           None\n"
        "Outputs\n"
        "  output  i64[batch, seq]  cpu\n"
        "Dims\n"
        "  batch  at least 1\n"
        "  seq    between 1 and 512"
    )
    assert repr(contract) == "<InputContract of 3 inputs and 2 dims>"


def test_inputs_and_dims(contract):
    cpu = torch.device("cpu")
    spec = ek.TensorSpec(torch.int64, cpu, torch.strided, ("batch", "seq"), (1, 1), (None, 512))
    assert contract.inputs == {
        "input_ids": spec,
        "attention_mask": spec,
        "cache": ek.ConstantSpec(None),
    }
    assert contract.dims == {
        "batch": ek.DimRange("batch", 1, None),
        "seq": ek.DimRange("seq", 1, 512),
    }
    assert (str(spec), str(contract.dims["seq"])) == ("i64[batch, seq]", "seq: between 1 and 512")


def test_inputs_of_derived_sizes_and_ints():
    shapes = [{0: 2 * Dim("d", min=1, max=5) + 1}, DYNAMIC]
    contract = contract_of(lambda self, x, n: x + n, torch.ones(7, 4), 3, shapes=shapes)
    x, n = contract.inputs.values()
    assert (x.shape, x.min_shape, x.max_shape) == (("2*d + 1", 4), (3, 4), (11, 4))
    assert n.type is int
    assert n.value in contract.dims


def test_a_long_report_is_cut_in_the_text_only():
    contract = contract_of(lambda self, xs: xs[0] + 1, [torch.ones(2) for _ in range(40)])
    with pytest.raises(ek.InputError) as error:
        contract.check([torch.ones(3)] * 40)
    assert len(error.value.violations) == 40
    assert str(error.value).startswith("40 problems")
    assert str(error.value).endswith("... and 28 more; .violations has them all")


def test_errors_pickle(contract):
    with pytest.raises(ValueError, match="problems") as error:
        contract.check(input_ids=torch.ones(1, 600, device="meta"), cache=ids(1))
    restored = pickle.loads(pickle.dumps(error.value))
    assert isinstance(restored, ek.ExportKitError)
    assert (str(restored), restored.violations) == (str(error.value), error.value.violations)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda c: pickle.loads(pickle.dumps(c))])
def test_contracts_pickle(contract, duplicate):
    call = {"input_ids": ids(4, 600), "attention_mask": ids(3, 600), "cache": 1}
    assert duplicate(contract).violations(**call) == contract.violations(**call) != ()


def test_threads_share_a_contract(contract):
    fresh = copy.deepcopy(contract)

    def verdict(length):
        return codes(fresh, input_ids=ids(2, length), attention_mask=ids(2, length), cache=None)

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(verdict, range(413, 613))) == [[]] * 100 + [["range"]] * 100


def test_the_generated_source_holds_none_of_the_user_s_text():
    contract = contract_of(lambda self, x, tree: x + 1, ids(2), {"secret_key": "secret_value"})
    source = inspect.getsource(checker_of(contract).in_python)
    assert source.startswith("def accept(args, kwargs):")
    assert "secret" not in source


def test_building_leaves_the_program_alone():
    program = exported(lambda self, x: x.flatten(), ids(2, 3), shapes=[[DYNAMIC, DYNAMIC]])
    environment = ek.detect_shape_env(program)
    before = str(program), len(environment.guards), dict(program.graph_module.meta)
    ek.checked_module(program, ek.InputContract.from_program(program, strict=True))
    assert (str(program), len(environment.guards), program.graph_module.meta) == before
