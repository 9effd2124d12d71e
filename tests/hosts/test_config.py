import ctypes
import itertools
import json
import shlex
import subprocess
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner
from google.protobuf import text_format
from hypothesis import given
from hypothesis import strategies as st
from tritonclient.grpc import model_config_pb2

import exportkit as ek
from exportkit._cli.commands import main
from tests.contract.test_diff import built, designs
from tests.contract.test_files import SAVED
from tests.contract.written import accepts, tensor, written
from tests.support.properties import examples

ODD = 'a"*/\\??/ %s\né'
DLPACK = Path(torch.__file__).parent / "include" / "ATen"


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    path = tmp_path_factory.mktemp("config") / "contract.json"

    def config(kind, contract, *options):
        path.write_text(contract.to_json())
        return CliRunner().invoke(
            main, ["config", kind, str(path), *options], catch_exceptions=False
        )

    return config


def limit(path, low, high, **more):
    plain = {"stretch": None, "ignore_index": None, "offsets": False}
    return {"path": path, "min": low, "max": high} | plain | more


def text_model(batch=(1, 16), conditions=(), output=("batch",)):
    inputs = {"ids": tensor("batch", "seq", dtype="int64"), ODD: tensor("batch", "seq", 4)}
    dims = {"batch": batch, "seq": (1, 512)}
    return written(inputs, dims, conditions, tensor(*output), elements=[limit("ids", 0, 99)])


def test_json_schema_says_what_it_leaves_out(config):
    contract = text_model(conditions=["batch*seq <= 99"])
    result = config("json-schema", contract)
    assert json.loads(result.stdout) == contract.json_schema()
    assert "axis 0 of ids is batch and axis 0 of" in result.stderr
    assert "batch*seq <= 99" in result.stderr


def triton(config, contract):
    result = config("triton", contract)
    return text_format.Parse(result.stdout, model_config_pb2.ModelConfig()), result.stderr


def test_triton_batches_along_the_first_axis(config):
    parsed, notes = triton(config, text_model())
    assert parsed.max_batch_size == 16
    assert [(x.name, x.data_type, list(x.dims)) for x in (*parsed.input, *parsed.output)] == [
        ("ids", model_config_pb2.TYPE_INT64, [-1]),
        (repr(ODD), model_config_pb2.TYPE_FP32, [-1, 4]),
        ("output", model_config_pb2.TYPE_FP32, [1]),
    ]
    assert parsed.output[0].HasField("reshape")
    assert "seq is between 1 and 512" in notes
    assert "each element of ids is between 0 and 99" in notes


@pytest.mark.parametrize(
    "changes",
    [{"batch": (1, None)}, {"batch": (2, 8)}, {"conditions": ["batch % 2 == 0"]}, {"output": ()}],
)
def test_triton_does_not_batch_what_the_contract_would_refuse(config, changes):
    parsed, _ = triton(config, text_model(**changes))
    assert (parsed.max_batch_size, list(parsed.input[0].dims)) == (0, [-1, -1])
    assert not parsed.output[0].HasField("reshape")


@examples(30)
@given(design=designs)
def test_the_shapes_for_trtexec_are_calls_that_grow(config, design):
    contract = built(design)
    result = config("trtexec", contract)
    if result.exit_code:
        assert "accepts no call" in result.stderr
        assert not any(accepts(contract, *x) for x in itertools.product(range(12), repeat=2))
        return
    words = [word.partition("=")[2].split(",") for word in shlex.split(result.stdout)]
    profile = [[int(shape.partition(":")[2]) for shape in shapes] for shapes in words]
    assert [accepts(contract, *lengths) for lengths in profile] == [True] * 3
    assert all(a <= b <= c for a, b, c in zip(*profile, strict=True))


def test_trtexec(config):
    assert "all shapes are fixed" in config("trtexec", written({"x": tensor(2)}, {})).stderr
    inputs = {"ids": tensor("batch", "seq"), "Gain": tensor()}
    contract = written(inputs, {"batch": (1, 16), "seq": (1, None)})
    refused = config("trtexec", contract)
    assert (refused.exit_code, refused.stdout) == (2, "")
    assert "largest size for seq; restrict" in refused.stderr
    result = config(
        "trtexec", contract.restrict(dims={"seq": (1, 512)}, conditions=["batch*seq <= 1024"])
    )
    assert result.stdout.split()[::2] == [
        "--minShapes=ids:1x1,gain:scalar",
        "--maxShapes=ids:16x64,gain:scalar",
    ]
    assert "calls with seq above 64" in result.stderr


def test_trtexec_gets_only_sizes_that_exist(config):
    contract = written({"x": tensor("n", "(7 // n) % 4")}, {"n": (0, 1)})
    assert config("trtexec", contract).stdout.split()[0] == "--minShapes=x:1x3"
    assert (
        "size n / 2" in config("trtexec", written({"x": tensor("n", "n/2")}, {"n": (0, 4)})).stderr
    )


def test_an_onnx_model_gives_its_own_names():
    def config(kind):
        return CliRunner().invoke(main, ["config", kind, str(SAVED / "embedded-2.onnx")]).stdout

    assert config("trtexec").split()[0] == "--minShapes=token_ids:1x1,mask:1x1,pairs:5"
    parsed = text_format.Parse(config("triton"), model_config_pb2.ModelConfig())
    names = [port.name for port in (*parsed.input, *parsed.output)]
    assert names == ["token_ids", "mask", "pairs", "states", "sums"]


def test_a_constant_that_json_cannot_spell_stays_out_of_the_schema():
    constant = {"kind": "constant", "value": {"tuple": [0, {"float": "inf"}]}}
    assert written({"ends": constant}, {}).json_schema()["properties"] == {"ends": {"not": {}}}


def test_the_header_does_not_round_a_number_beyond_64_bits(config):
    result = config("c", text_model(conditions=["2**64 % seq == 0"]))
    assert (result.exit_code, "cannot compute" in result.stderr) == (2, True)


HOST = """
#include "check.h"
#include "check.h"
int check(const DLTensor *const *inputs, size_t count, char *reason, size_t size) {
  return exportkit_check(inputs, count, reason, size);
}
"""
_libraries = itertools.count()
_pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@pytest.fixture(scope="module")
def compiled(config, tmp_path_factory):
    folder = tmp_path_factory.mktemp("c")
    (folder / "host.c").write_text(HOST)

    def compiled(contract, *options, also_cpp=False):
        """A function from tensors to the reason for refusing them, or None."""
        (folder / "check.h").write_text(config("c", contract, *options).stdout)
        library = folder / f"check{next(_libraries)}.so"
        flags = ["-Wall", "-Wextra", "-Werror", "-pedantic", "-I", DLPACK, folder / "host.c"]
        # With `-ftrapv`, a signed overflow ends the process.
        subprocess.run(
            ["cc", "-std=c99", "-ftrapv", "-shared", "-fPIC", *flags, "-o", library, "-lm"],
            check=True,
        )
        if also_cpp:
            subprocess.run(
                ["c++", "-xc++", "-O2", "-c", *flags, "-o", folder / "host.o"], check=True
            )
        function = ctypes.CDLL(library).check

        def check(*tensors, room=200):
            capsules = list(map(torch.utils.dlpack.to_dlpack, tensors))
            pointers = (ctypes.c_void_p * len(tensors))(
                *(_pointer_of(x, b"dltensor") for x in capsules)
            )
            reason, sizes = ctypes.create_string_buffer(room), ctypes.c_size_t
            refused = function(pointers, sizes(len(tensors)), reason, sizes(room))
            return reason.value.decode() if refused else None

        return check

    return compiled


@examples(12)
@given(design=designs)
def test_the_header_has_the_verdicts_of_the_python_check(compiled, design):
    contract = built(design)
    check = compiled(contract)
    for lengths in itertools.product([*range(11), 12, 16, 25], repeat=2):
        assert (check(*map(torch.empty, lengths)) is None) == accepts(contract, *lengths), lengths


@pytest.fixture(scope="module")
def indexing(compiled):
    inputs = {"ids": tensor(2, 3, dtype="int32"), "offsets": tensor(3, dtype="uint8")}
    inputs["n"] = {"kind": "number", "type": "int", "size": "n"}
    last = {"axis": 1, "start": -1, "stop": None}
    elements = [limit("ids", 0, "n - 1", ignore_index=-1), limit("ids", None, 2, stretch=last)]
    contract = written(
        inputs, {"n": (1, 5)}, elements=[*elements, limit("offsets", 0, 4, offsets=True)]
    )
    checked = ek.InputContract.from_json(contract.to_json(), values=True)
    return checked, compiled(contract, "--values", also_cpp=True)


@examples(200)
@given(
    ids=st.lists(st.integers(-1, 2) | st.integers(-2, 5), min_size=6, max_size=6),
    offsets=st.just([0, 1, 4]) | st.lists(st.integers(0, 5), min_size=3, max_size=3),
    n=st.integers(0, 6),
)
def test_the_header_checks_elements_as_python_does(indexing, ids, offsets, n):
    contract, check = indexing
    tensors = torch.tensor(ids).int().view(3, 2).t(), torch.tensor(offsets).byte()
    assert (check(*tensors, torch.tensor(n)) is None) == (not contract.violations(*tensors, n))


def test_the_header_gives_its_reason_and_cannot_overflow(compiled):
    contract = text_model((0, None), ["batch*batch*batch*seq != 7"])
    check, ids = compiled(contract, also_cpp=True), torch.ones(2, 3, dtype=torch.int64)
    assert check(ids, torch.ones(2, 3, 4)) is None
    assert (
        check(ids, torch.ones(2, 5, 4))
        == f"{ODD!r}: axis 1 is 5, but must be seq (from axis 1 of ids)"
    )
    assert check(ids.int(), torch.ones(2, 3, 4)) == "ids: its dtype must be int64"
    assert check(ids[0], torch.ones(2, 3, 4), room=11) == "ids: has 1"
    assert check(ids) == "got 1 inputs, but there are 2"
    huge = ids[:1].expand(2**40, 3), torch.ones(1, 3, 4).expand(2**40, 3, 4)
    assert "the program needs" in check(*huge)
