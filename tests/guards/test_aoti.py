import json
import shutil
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from torch.export import Dim
from torch.testing._internal.two_tensor import TwoTensor

import exportkit as ek
from exportkit._runtime.guards.layouts import InputLayouts, write_back_
from tests.contract.support import contract_of
from tests.guards.support import Served, Subclass, assert_eager_or_refused, call, exported, requests
from tests.support.programs import assert_same
from tests.support.properties import examples


def package_of(writes, folder):
    model, program, contract = exported(writes)
    path = folder / "model.pt2"
    torch._inductor.aoti_compile_and_package(program, package_path=str(path))
    return model, path, contract


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    return package_of(True, tmp_path_factory.mktemp("package"))


def hold_to_eager(model, path, contract):
    guarded = ek.guard(torch._inductor.aoti_load_package(path), contract)
    assert guarded.contract is contract

    @examples(200)
    @given(requests)
    def holds(request):
        assert_eager_or_refused(guarded, model, request)

    holds()
    calls = [call(1 + index % 4) for index in range(32)]
    expected = [model(*args, cache=kwargs["cache"].clone()) for args, kwargs in calls]
    with ThreadPoolExecutor(4) as pool:
        assert_same(
            list(pool.map(lambda x: guarded(*x[0], **x[1]), calls)), expected, atol=1e-5, rtol=1e-4
        )
    return guarded


def loose(contract):
    document = json.loads(contract.to_json())
    document["dims"].append(document["dims"][0] | {"name": "images"})
    document["arguments"][3]["value"]["shape"][0] = "images"
    return ek.InputContract.from_json(json.dumps(document))


def other_contract(change):
    args, kwargs = call()
    args = change(list(args))
    axes = {0: Dim("batch", min=1, max=4), 1: Dim("seq", min=1, max=8)}
    shapes = [axes, {"weights": [axes, None], "scale": None}, None, {0: axes[0]}, None]
    program = torch.export.export(Served(True), tuple(args), kwargs, dynamic_shapes=shapes)
    return ek.InputContract.from_program(program)


@pytest.mark.long
@pytest.mark.hypothesis
def test_a_package(package, tmp_path):
    """It is one test, so that parallel workers do not each compile the package."""
    model, original, contract = package
    guarded = hold_to_eager(model, original, contract)
    assert ek.verify(model, guarded).ok
    assert not ek.verify(Served(True), guarded, max_seconds=1).ok

    args, _ = call()
    with pytest.raises(ek.InputError, match="shares memory with cache"):
        guarded(*args, cache=args[1]["weights"][0])
    with pytest.raises(ek.InputError, match="is a TwoTensor whose elements"):
        guarded(*args, cache=TwoTensor(torch.ones(3, 2).t(), torch.ones(3, 2).t()))
    with pytest.raises(
        ek.GraphError, match=r"positional arguments \(_\), but the package has \(_, "
    ):
        ek.guard(torch._inductor.aoti_load_package(original), contract_of(lambda s, x: x, args[0]))

    path = shutil.copy(original, tmp_path / "shipped.pt2")
    with pytest.raises(ek.FormatError, match=r"without a contract.*embed\(path\)"):
        ek.load(path)
    for other, difference in [
        (loose(contract), "axis 0 of image has a size of its own"),
        (
            other_contract(lambda x: [*x[:2], x[2].half(), x[3]]),
            r"f16\[5\], but its input 2 is f32",
        ),
        (other_contract(lambda x: [*x[:3], x[3].contiguous()]), "image has the stride 4 on axis 1"),
    ]:
        with pytest.raises(ek.GraphError, match=difference):
            other.embed(path)
    assert path.read_bytes() == original.read_bytes()

    contract.embed(path)
    narrow = contract.restrict(dims={"batch": (1, 2)})
    narrow.embed(path)
    assert sum("contract" in name for name in zipfile.ZipFile(path).namelist()) == 1
    loaded, (args, kwargs) = ek.load(path), call()
    assert loaded.contract == ek.InputContract.from_file(path) == narrow
    stock = torch._inductor.aoti_load_package(path)(*args, cache=kwargs["cache"].clone())
    assert_same(loaded(*args, **kwargs)["hidden"], stock["hidden"])
    with pytest.raises(ek.InputError, match="batch must be between 1 and 2"):
        loaded(*call(3)[0], **kwargs)


def test_zeros_without_memory_are_given_some():
    layouts = InputLayouts(contract_of(lambda self, x: x + 1, torch.ones(2, 3)), "package")
    x = torch.ones(2, 3, requires_grad=True)
    (zeros,) = torch.autograd.grad(x.sgn(), x, torch.ones(2, 3))
    assert zeros.data_ptr() == 0
    _, (operand,) = layouts.arranged((zeros,), {})
    assert operand.data_ptr() and operand.tolist() == [[0, 0, 0]] * 2


@pytest.mark.parametrize("cls", [torch.Tensor, Subclass])
def test_a_written_input_with_another_stride_on_an_axis_of_size_one(cls):
    layouts = InputLayouts(contract_of(lambda self, x: x.add_(1), torch.zeros(1, 3)), "package")
    (given,), (operand,) = layouts.arranged((torch.zeros(3, 1).t().as_subclass(cls),), {})
    assert (type(operand), operand.stride()) == (torch.Tensor, (3, 1))
    write_back_(given, operand.add_(1))
    assert given.tolist() == [[1, 1, 1]]
