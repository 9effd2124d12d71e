"""A small back end: it fuses a pattern, and runs most of a transformer on ONNX Runtime.

The fused op stands for a kernel of your own, which ONNX Runtime does not have. So the model is
partitioned around it, and each part runs in a session behind a guard. At the end, `compare` finds
a fault that is planted in the back end. The model is a small BERT with random weights.
"""

import onnxruntime
import torch
from torch.nn import functional
from transformers import BertConfig, BertModel

import exportkit as ek

aten = torch.ops.aten


def pattern(x, weight, bias):
    return functional.gelu(functional.linear(x, weight, bias))


@torch.library.custom_op("backend::linear_gelu", mutates_args=())
def linear_gelu(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    return pattern(x, weight, bias)


@linear_gelu.register_fake
def _(x, weight, bias):
    return x.new_empty(*x.shape[:-1], weight.shape[0])


def supported(node):
    return node.target is not torch.ops.backend.linear_gelu.default


def on_onnx_runtime(part):
    model = torch.onnx.export(part, verbose=False).model_proto
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return ek.guard(session, ek.InputContract.from_program(part))


def lower(program):
    """Return a callable that computes what the program does, and the partition that it runs."""
    result = ek.partition(ek.replace_pattern(program, pattern, linear_gelu), supported)
    return result.link(map(on_onnx_runtime, result.parts)), result


def faulty_backend(program, args):
    """The same back end, but with a wrong rule for one op."""
    run, _ = lower(ek.replace_pattern(program, lambda x: x.tanh(), functional.softsign))
    return run


def main():
    torch.manual_seed(0)
    config = BertConfig(
        vocab_size=128,
        hidden_size=32,
        intermediate_size=64,
        num_attention_heads=2,
        num_hidden_layers=1,
        max_position_embeddings=64,
    )
    model = BertModel(config).eval()
    program = ek.export(model, (torch.randint(128, (2, 8)),), dynamic_shapes=["batch length"])

    run, result = lower(program)
    print(result)
    ids = torch.randint(128, (3, 20))
    with torch.no_grad():
        expected, actual = model(ids).pooler_output, run(ids).pooler_output
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)
    print(f"largest difference from eager: {(actual - expected).abs().max():.1e}")

    try:
        run(torch.full((1, 4), 500))
    except ek.InputError as error:
        print(error)

    culprit = ek.compare(program, faulty_backend, (ids,)).culprit
    assert culprit.module == "pooler.activation"
    print(f"culprit: {culprit.name} in {culprit.module}")


if __name__ == "__main__":
    main()
