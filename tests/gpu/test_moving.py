"""Values that cross between the CPU and a GPU, or lie on it in another way than the example did."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

import exportkit as ek
from tests.gpu.support import GPU, needs_gpu, on_gpu
from tests.support.programs import assert_same, module_of

pytestmark = needs_gpu

CLOSE = {"rtol": 1e-3, "atol": 1e-3}


class Attention(nn.Module):
    """It has a constant, names a device, and views a result whose strides depend on the device."""

    def __init__(self):
        super().__init__()
        self.project = nn.Linear(16, 16)

    def forward(self, x):
        batch, length, _ = x.shape
        x = x + torch.arange(length, device=x.device)[:, None] * x.new_tensor([0.01] * 16)
        heads = self.project(x).view(batch, length, 2, 8).transpose(1, 2)
        mixed = functional.scaled_dot_product_attention(heads, heads, heads)
        return mixed.transpose(1, 2).contiguous().view(batch, length, 16)


@pytest.mark.parametrize("decomposed", [False, True])
@pytest.mark.parametrize("prepack", [False, True])
@pytest.mark.parametrize("start", ["cpu", GPU])
@torch.no_grad()
def test_a_module_moves_there_and_back(start, prepack, decomposed):
    model, other = Attention().to(start), GPU if start == "cpu" else "cpu"
    auto = {0: torch.export.Dim.AUTO, 1: torch.export.Dim.AUTO}
    program = torch.export.export(
        model, (torch.randn(2, 5, 16, device=start),), dynamic_shapes=[auto]
    )
    module = ek.checked_module(
        program.run_decompositions() if decomposed else program, prepack=prepack
    )
    x = torch.randn(3, 7, 16)
    expected = model(x.to(start)).cpu()
    for device, left in [(start, other), (other, start), (start, other)]:
        module.to(device)
        for each in (module, copy.deepcopy(module)):
            assert_same(each(x.to(device)).cpu(), expected, **CLOSE)
            with pytest.raises(ek.InputError, match=left):
                each(x.to(left))


@pytest.mark.parametrize("start", ["cpu", GPU])
@torch.no_grad()
def test_a_pickle_is_mapped_to_another_device(start, tmp_path):
    model, other = Attention().to(start), GPU if start == "cpu" else "cpu"
    x = torch.randn(2, 5, 16, device=start)
    torch.save(ek.checked_module(ek.export(model, (x,))), tmp_path / "module.pt")
    module = torch.load(tmp_path / "module.pt", map_location=other, weights_only=False)
    assert_same(module(x.to(other)).cpu(), model(x).cpu(), **CLOSE)
    with pytest.raises(ek.InputError, match=start):
        module(x)


@torch.no_grad()
def test_a_package_takes_any_layout_on_any_stream(tmp_path):
    model = module_of(lambda self, x, total: (total.add_(x) * 2, x.sum(0)))
    example = on_gpu((torch.randn(32, 64), torch.randn(32, 64)))
    program, path = ek.export(model, example, dynamic_shapes="rows _"), str(tmp_path / "p.pt2")
    torch._inductor.aoti_compile_and_package(program, package_path=path)
    serve = ek.guard(
        torch._inductor.aoti_load_package(path), ek.InputContract.from_program(program)
    )
    layouts = [
        lambda: torch.randn(48, 64, device=GPU),
        lambda: torch.randn(64, 48, device=GPU).t(),
        lambda: torch.randn(48 * 64 + 1, device=GPU)[1:].view(48, 64),
    ]
    with torch.cuda.stream(torch.cuda.Stream()):
        for make in layouts:
            torch.cuda._sleep(10**7)
            x, total = make(), make()
            own = total.clone()
            assert_same((serve(x, total), total), (model(x, own), own), **CLOSE)


@torch.no_grad()
def test_the_results_of_an_onnx_model_come_back_to_the_device():
    onnxruntime = pytest.importorskip("onnxruntime")
    model, x = nn.Linear(4, 2).to(GPU).eval(), torch.randn(3, 4, device=GPU)
    program = ek.export(model, (x,))
    saved = torch.onnx.export(program, verbose=False).model_proto.SerializeToString()
    serve = ek.guard(onnxruntime.InferenceSession(saved), ek.InputContract.from_program(program))
    assert_same(serve(x), model(x), **CLOSE)
