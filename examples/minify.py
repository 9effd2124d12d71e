"""Find the one op that a small back end gets wrong in a Llama model, and write a repro.

Needs transformers. The model has random weights, so nothing is downloaded.
"""

import torch
import transformers

import exportkit as ek

aten = torch.ops.aten

KERNELS = {
    aten.neg.default: lambda x: x * -1,
    aten.rsqrt.default: lambda x: 1 / x.sqrt(),
    aten.silu.default: lambda x: x * torch.sigmoid(1.702 * x),  # The planted fault: a quick GELU.
}


class Runtime(torch.fx.Interpreter):
    """Runs a graph with its own kernels where it has them."""

    def call_function(self, target, args, kwargs):
        return KERNELS.get(target, target)(*args, **kwargs)


def backend(program, args):
    return Runtime(program.module()).run


def main():
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=100,
        hidden_size=32,
        intermediate_size=64,
        num_attention_heads=4,
        num_hidden_layers=2,
        use_cache=False,
    )
    model = transformers.LlamaModel(config).eval()
    program = ek.export(model, (torch.randint(100, (2, 8)),))

    result = ek.minify(program, ek.differs_from_eager(backend))
    print(result)
    print("\nTo see it fail: python", result.write_repro("llama_repro"))


if __name__ == "__main__":
    main()
