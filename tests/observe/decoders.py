"""Language models with their cache. `make models` runs them all, and `make test` one family."""

import subprocess
import sys

import pytest
import torch
import transformers as hf
from transformers import cache_utils

import exportkit as ek
from tests.support.programs import reloaded

CACHE_CLASSES = (hf.DynamicCache, cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer)
SHRUNK = {
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_attention_heads": 2,
    "vocab_size": 50,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
    "initializer_range": 0.5,
    "tie_word_embeddings": False,  # With random weights, a tied model repeats its last token.
}
FAMILIES = {
    **{name: {} for name in ("gpt2", "phi", "gpt_neox", "bloom", "falcon")},
    **{name: {"num_key_value_heads": 1} for name in ("llama", "qwen2")},
    "gemma": {"num_key_value_heads": 1, "head_dim": 8},
    "mistral": {"num_key_value_heads": 1, "sliding_window": 64},
    "opt": {"ffn_dim": 32, "word_embed_proj_dim": 16},
}


def generated_through(module, model, prompt):
    """Let `generate` drive the exported module in place of the model's own `forward`."""
    original = model.forward

    def forward(**kwargs):
        return module(**kwargs)

    forward.__wrapped__, model.forward = original, forward
    try:
        return model.generate(**prompt, max_new_tokens=20, min_new_tokens=20, do_sample=False)
    finally:
        del model.forward


def assert_generates_as_eager(module, model, prompts):
    for prompt in prompts:
        eager = model.generate(**prompt, max_new_tokens=20, min_new_tokens=20, do_sample=False)
        assert len(eager[:, -20:].unique()) > 1
        assert torch.equal(generated_through(module, model, prompt), eager)


def prompt_of(batch, length):
    mask = torch.ones(batch, length, dtype=torch.int64)
    mask[1:, 0] = 0
    return {"input_ids": torch.randint(1, 50, (batch, length)), "attention_mask": mask}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_shrunk_decoder(family, layers=2):
    for cls in CACHE_CLASSES:
        ek.register_class(cls)
    config = hf.AutoConfig.for_model(family, num_hidden_layers=layers, **SHRUNK, **FAMILIES[family])
    model = hf.AutoModelForCausalLM.from_config(config).eval()
    with ek.observe(model) as seen:
        for prompt in (prompt_of(1, 2), prompt_of(2, 4)):
            model.generate(**prompt, max_new_tokens=3)
    module = ek.checked_module(reloaded(seen.export()))
    assert_generates_as_eager(module, model, [prompt_of(1, 1), prompt_of(3, 6)])


LOAD = """
import sys, torch
import exportkit as ek
from tests.observe.decoders import assert_generates_as_eager, smol

model, encode = smol()
module = ek.checked_module(torch.export.load(sys.argv[1]))
prompts = [encode(["Paris"]), encode(["The capital of France is", "1, 2,", "def add(a, b):"])]
assert prompts[0]["input_ids"].shape == (1, 1)
assert_generates_as_eager(module, model, prompts)
"""


def smol():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = hf.AutoTokenizer.from_pretrained(name, padding_side="left")
    ek.register_class(hf.DynamicCache)
    ek.register_class(cache_utils.DynamicLayer)
    model = hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return model, lambda texts: tokenizer(texts, padding=True, return_tensors="pt")


def test_smollm2_in_a_fresh_process(tmp_path):
    model, encode = smol()
    with ek.observe(model) as seen:
        for texts in (["Hello there"], ["Once upon a time", "Hi"]):
            model.generate(**encode(texts), max_new_tokens=3)
    torch.export.save(seen.export(), tmp_path / "smol.pt2")
    subprocess.run([sys.executable, "-c", LOAD, tmp_path / "smol.pt2"], check=True)
