"""`compare` and `summarize` on a pretrained model and on real back ends.

`make models` runs this file. It is not collected otherwise, as it downloads the model.
"""

import pytest
import torch
import transformers as hf
from torch.utils.flop_counter import FlopCounterMode

import exportkit as ek
from tests.cli.test_commands import run
from tests.compare.support import aten, backend, on_onnx_runtime, perceptron, to_bfloat16

NAME = "distilbert/distilgpt2"
TEXT = "The film drags on, and the ending makes no sense at all."


@pytest.fixture(scope="module")
def model():
    return hf.AutoModelForCausalLM.from_pretrained(NAME).eval()


@pytest.fixture(scope="module")
def program(model):
    ids = hf.AutoTokenizer.from_pretrained(NAME)([TEXT, TEXT], return_tensors="pt").input_ids
    call = {"input_ids": ids, "use_cache": False}
    return ek.export(model, (), call, dynamic_shapes={"input_ids": "batch seq"})


def test_a_small_fault_in_bfloat16(program):
    assert ek.compare(program, backend(rounding=to_bfloat16)).culprit is None
    result = ek.compare(program, backend(["tanh_3"], lambda x: x * 1.05, to_bfloat16))
    assert (result.culprit.name, result.culprit.module) == ("tanh_3", "transformer.h.3.mlp.act")


def test_one_layer_with_four_bits_among_layers_with_eight(program):
    other, coarse = ek.copy_program(program), "transformer.h.4.attn.c_proj"
    for name, weight in program.state_dict.items():
        if weight.ndim == 2 and ".h." in name:
            step = weight.abs().amax(0) / (7 if name.startswith(coarse) else 127)
            ek.set_state_(other, name, (weight / step).round() * step)
    assert ek.compare(program, other).culprit.module == coarse


def test_the_summary(model, program, tmp_path):
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        model(torch.zeros(3, 20, dtype=torch.int64), use_cache=False)
    summary = ek.summarize(program, {"batch": 3, "seq": 20})
    assert summary.flops == counter.get_total_flops()
    assert summary.weight_bytes == sum(weight.nbytes for weight in model.parameters())
    torch.export.save(program, file := tmp_path / "model.pt2")
    assert run("summarize", file, "batch=3", "seq=20") == (0, f"{summary}\n")
    file.unlink()


def test_onnx_runtime():
    def with_another_gelu(program, args):
        for node in program.graph.find_nodes(op="call_function", target=aten.gelu.default):
            node.kwargs = {"approximate": "tanh"}
        return on_onnx_runtime(program, args)

    assert ek.compare(perceptron(), on_onnx_runtime).ok
    assert ek.compare(perceptron(), with_another_gelu).culprit.name == "gelu"


def test_inductor():
    assert ek.compare(perceptron(2), "inductor").ok
