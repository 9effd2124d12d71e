import collections
import shutil
import subprocess
import sys
import tracemalloc

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.export import Dim
from torch.utils import _pytree as pytree

import exportkit as ek
from tests.cli.test_commands import run
from tests.contract.support import contract_of
from tests.contract.written import tensor, written
from tests.guards.support import assert_eager_or_refused, call, exported, requests
from tests.support.programs import assert_same, module_of
from tests.support.properties import examples


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    model, program, contract = exported(writes=False)
    path = tmp_path_factory.mktemp("onnx") / "model.onnx"
    torch.onnx.export(program, verbose=False).save(path)
    return model, path, contract, ek.guard(onnxruntime.InferenceSession(path), contract)


def as_arrays(tree):
    return pytree.tree_map_only(torch.Tensor, lambda x: x.numpy(force=True), tree)


@examples(100)
@given(drawn=requests)
def test_tensors_give_eagers_result_or_a_refusal(served, drawn):
    assert_eager_or_refused(served[3], served[0], drawn)


@examples(100)
@given(drawn=requests)
def test_arrays_get_the_verdicts_and_results_of_tensors(served, drawn):
    def outcome(args, kwargs):
        try:
            return served[3](*args, **kwargs)
        except ek.InputError as error:
            return str(error)

    call = drawn.spelled()
    expected, actual = outcome(*call), outcome(*as_arrays(call))
    assert not any(map(torch.is_tensor, pytree.tree_leaves(actual)))
    np.testing.assert_equal(actual, as_arrays(expected))


def test_verify_compares_a_session_with_eager(served):
    result = ek.verify(served[0], served[3])
    assert result.ok
    assert {"batch": 4, "seq": 6} in result.tried


def test_a_call_that_mixes_tensors_and_arrays(served):
    args, kwargs = call()
    with pytest.raises(ek.InputError, match=r"1 problem.*\n\n  cache: .*torch\.as_tensor"):
        served[3](*args, **as_arrays(kwargs))
    with pytest.raises(ek.InputError, match=r"1 problem.*\n\n  cache: .*numpy\.asarray"):
        served[3](*as_arrays(args), **kwargs)


SERVICE = """
import sys, numpy as np, exportkit as ek
model, ids = ek.load(sys.argv[1]), np.ones((1, 2), "int64")
rest = dict(options={"scale": 2.0, "weights": (np.ones((1, 2), "f4"), None)})
rest |= dict(unused=np.ones(5, "f4"))
rest |= dict(image=np.ones((1, 3, 2, 2), "f4"), cache=np.ones((2, 3), "f4"))
print(model(ids, **rest)["hidden"].shape)
try:
    model(ids * 10, **rest)
except ek.InputError as error:
    print(error.violations[0].code, "torch" in sys.modules)
"""


def test_a_shipped_model_is_served_without_torch(served, tmp_path):
    _, original, contract, _ = served
    path = shutil.copy(original, tmp_path / "model.onnx")
    with pytest.raises(ek.FormatError, match=r"ONNX model without a contract.*embed\(path\)"):
        ek.load(path)
    contract.embed(path)
    narrow = contract.restrict(dims={"batch": (1, 2)})
    narrow.embed(path)
    stored = onnx.load(path)
    onnx.checker.check_model(stored)
    assert stored.graph == onnx.load(original).graph
    assert [entry.value for entry in stored.metadata_props] == [narrow.to_json()]
    assert run("inspect", path) == (0, f"{narrow}\n")
    assert run("diff", path, path)[0] == 0
    output = subprocess.check_output([sys.executable, "-c", SERVICE, path], text=True)
    assert output == "(1, 2, 4)\nelement False\n"


def identity(path, weights=0, **inputs):
    """A model that returns its first input. Each input is a shape."""
    floats = onnx.TensorProto.FLOAT
    infos = [onnx.helper.make_tensor_value_info(x, floats, shape) for x, shape in inputs.items()]
    result = onnx.helper.make_tensor_value_info("result", floats, next(iter(inputs.values())))
    node = onnx.helper.make_node("Identity", [infos[0].name], ["result"])
    stored = [onnx.numpy_helper.from_array(np.zeros(weights, "f4"), "weights")] * bool(weights)
    graph = onnx.helper.make_graph([node], "identity", infos, [result], stored)
    opsets = [onnx.helper.make_opsetid("", 18)]
    onnx.save(onnx.helper.make_model(graph, ir_version=10, opset_imports=opsets), path)
    return onnxruntime.InferenceSession(path)


@pytest.mark.parametrize(
    "inputs",
    [{"b": [3]}, {"renamed": [3]}, {"B_orig": ["n"]}],
    ids=["unused", "renamed", "returned"],
)
def test_the_inputs_of_a_session_are_found(inputs, tmp_path):
    contract = written({"a": tensor(2), "b": tensor(3)}, {}, output=tensor(3))
    guarded = ek.guard(identity(tmp_path / "m.onnx", **inputs), contract)
    assert guarded(torch.zeros(2), torch.ones(3)).tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    ("inputs", "difference"),
    [
        ({"a": [4]}, r"a is f32\[n\] with n between 1 and 8, but its input a is f32\[4\]"),
        ({"a": ["k"], "b": ["k"]}, "axis 0 of b may differ from axis 0 of a"),
        ({"a": ["k", 2]}, r"output is f32\[n\], but its output result is f32\[k, 2\]"),
        ({"x": ["k"]}, r"neither name nor type tells which of x \(f32\[k\]\) is one of a and b"),
        ({"b": ["k"], "a": ["j"]}, "b and a are in another order"),
        ({"a": []}, r"its input a is f32\[\]"),
        ({"a": ["k"], "b": ["j"], "c": [1]}, "any input of the contract"),
    ],
)
def test_a_contract_for_another_model(inputs, difference, tmp_path):
    dims = {"n": (1, 8), "m": (1, 8)}
    contract = written({"a": tensor("n"), "b": tensor("m")}, dims, output=tensor("n"))
    session = identity(path := tmp_path / "m.onnx", **inputs)
    before = path.read_bytes()
    for attempt in (lambda: ek.guard(session, contract), lambda: contract.embed(path)):
        with pytest.raises(ek.GraphError, match=difference):
            attempt()
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (before, [path])


def test_a_given_name_that_looks_like_a_path_does_not_swap_inputs(tmp_path):
    contract = written({"x": tensor(2), "input": tensor(2)}, {}, output=tensor(2))
    guarded = ek.guard(identity(tmp_path / "m.onnx", input=[2], other=[2]), contract)
    assert guarded(torch.ones(2), torch.zeros(2)).tolist() == [1, 1]


def test_renamed_keywords_in_another_order_than_declared_are_refused(tmp_path):
    example = {"b": torch.ones(2), "a": torch.ones(2)}
    contract = ek.InputContract.from_program(
        ek.export(module_of(lambda s, a, b: a - b), (), example)
    )
    with pytest.raises(ek.GraphError, match="another order than the model declares"):
        ek.guard(identity(tmp_path / "m.onnx", p=[2], q=[2]), contract)
    ek.guard(identity(tmp_path / "m.onnx", a=[2], b=[2]), contract)


def test_a_masked_array_hides_no_element(served):
    (ids, *rest), kwargs = as_arrays(call())
    with pytest.raises(ek.InputError, match="must be between 0 and 9"):
        served[3](np.ma.masked_greater(ids + 10, 9), *rest, **kwargs)


def test_weights_that_were_not_shipped(served, tmp_path):
    path, options = tmp_path / "m.onnx", {"location": "weights", "size_threshold": 0}
    onnx.save(onnx.load(served[1]), path, save_as_external_data=True, **options)
    served[2].embed(path)
    (tmp_path / "weights").unlink()
    with pytest.raises(ek.FormatError, match=r"ONNX Runtime cannot load .*weights"):
        ek.load(path)


def test_a_model_that_writes_is_refused(tmp_path):
    contract = contract_of(lambda self, x: x.add_(1) * 1, torch.ones(2))
    with pytest.raises(ek.UnsupportedError, match="writes to x, which an ONNX model cannot do"):
        ek.guard(identity(tmp_path / "m.onnx", x=[2]), contract)


Scaled = collections.namedtuple("Scaled", "values steps")


def test_a_dynamic_int_and_a_class_as_the_result(tmp_path):
    class Model(torch.nn.Module):
        def forward(self, x, steps):
            return Scaled(x * steps, steps + 1)

    program = torch.export.export(Model(), (torch.ones(2), 3), dynamic_shapes=[None, Dim.DYNAMIC])
    torch.onnx.export(program, verbose=False).save(path := tmp_path / "m.onnx")
    ek.InputContract.from_program(program).embed(path)
    assert_same(ek.load(path)(torch.ones(2), 5), Model()(torch.ones(2), 5))
    with pytest.raises(ek.InputError, match="takes 64-bit integers"):
        ek.load(path)(torch.ones(2), 2**63)


def test_embedding_holds_no_weights_in_memory(tmp_path):
    identity(path := tmp_path / "m.onnx", weights=2**23, x=[2])
    contract = written({"x": tensor(2)}, {}, output=tensor(2))
    contract.embed(path)
    tracemalloc.start()
    try:
        contract.embed(path)
        assert ek.InputContract.from_file(path) == contract
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 8
    finally:
        tracemalloc.stop()


@examples(100)
@given(st.integers(1, 400), st.integers(0, 255), st.booleans())
def test_a_damaged_file_is_read_or_refused(tmp_path_factory, place, byte, cut):
    identity(path := tmp_path_factory.getbasetemp() / "damaged.onnx", x=[2])
    contract = written({"x": tensor(2)}, {}, output=tensor(2))
    contract.embed(path)
    content = path.read_bytes()
    path.write_bytes(content[:place] + (b"" if cut else bytes([byte]) + content[place + 1 :]))
    try:
        contract.embed(path)
    except (ek.FormatError, ek.GraphError):
        assert path.read_bytes()[:place] == content[:place]
    else:
        assert ek.InputContract.from_file(path) == contract
