"""An exporter step: store the weights of a language model's linear layers as int8.

Each weight becomes int8 codes and one scale per row, which the graph multiplies out before use.
The model is a small Llama with random weights, so nothing is downloaded.
"""

import io

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import exportkit as ek

aten = torch.ops.aten


def quantize(source):
    """Return a program whose linear layers hold int8 weights, and leave `source` as it is."""
    program = ek.copy_program(source)
    for name, state in ek.named_state(program).items():
        if is_linear_weight(state):
            quantize_weight_(program, state)
            ek.remove_state_(program, name)
    ek.sync_signature_(program)
    return program


def is_linear_weight(state):
    users = state.node.users
    only_linear = all(u.target is aten.linear.default and u.args[1] is state.node for u in users)
    return bool(users) and only_linear and not state.mutated


def quantize_weight_(program, state):
    weight = state.value.detach()
    scales = weight.abs().amax(dim=1, keepdim=True).clamp(min=1e-8) / 127
    codes = (weight / scales).round().to(torch.int8)
    operands = (
        ek.add_state_(program, f"{state.name}_codes", codes, kind="buffer"),
        ek.add_state_(program, f"{state.name}_scales", scales, kind="buffer"),
    )
    with program.graph.inserting_before(min(state.node.users)):
        restored = program.graph.call_function(aten.mul.Tensor, operands)
    state.node.replace_all_uses_with(restored)


def weight_bytes(program):
    return sum(tensor.nbytes for tensor in program.state_dict.values())


def main():
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=128,
        hidden_size=64,
        intermediate_size=256,
        num_attention_heads=4,
        num_hidden_layers=1,
        use_cache=False,
    )
    model = LlamaForCausalLM(config).eval()
    length = torch.export.Dim("length", max=256)
    program = ek.export(model, (torch.randint(128, (1, 8)),), dynamic_shapes=[{1: length}])

    quantized = quantize(program)
    file = io.BytesIO()
    torch.export.save(quantized, file)
    loaded = torch.export.load(file)

    tokens = torch.randint(128, (1, 20))
    with torch.no_grad():
        expected, actual = model(tokens).logits, loaded.module()(tokens).logits
    torch.testing.assert_close(actual, expected, rtol=0, atol=0.02)
    print(ek.named_state(loaded)["lm_head.weight_codes"])
    print(f"weights: {weight_bytes(program):,} bytes before, {weight_bytes(loaded):,} after")
    print(f"largest change of a logit: {(actual - expected).abs().max():.4f}")


if __name__ == "__main__":
    main()
