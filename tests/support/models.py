"""Tiny transformers models with random weights, and inputs for them at any size."""

from collections.abc import Callable
from dataclasses import dataclass

import pytest
import torch
import transformers as hf
from torch.export import Dim

NAMES = ("bert", "gpt2", "llama", "t5", "whisper", "vit", "resnet")
VOCABULARY = 64


@dataclass(frozen=True)
class Case:
    model: torch.nn.Module
    inputs: Callable[[int, int], dict]  # (batch, length) -> keyword inputs

    def export(self, *, dynamic=True, export=torch.export.export):
        example = self.inputs(2, 7)
        shapes = {name: _dynamic_axes(value) for name, value in example.items()}
        return export(self.model, (), example, dynamic_shapes=shapes if dynamic else None)


def _dynamic_axes(value):
    if not isinstance(value, torch.Tensor):
        return None
    return {0: Dim.DYNAMIC} if value.is_floating_point() else {0: Dim.DYNAMIC, 1: Dim.DYNAMIC}


def _ids(batch, length):
    return torch.randint(VOCABULARY, (batch, length))


def _text(batch, length):
    mask = torch.ones(batch, length, dtype=torch.int64)
    mask[-1, length // 2 + 1 :] = 0
    return {"input_ids": _ids(batch, length), "attention_mask": mask}


def _decoder(batch, length):
    return {**_text(batch, length), "use_cache": False}


def _translation(batch, length):
    return {**_decoder(batch, length), "decoder_input_ids": _ids(batch, length + 2)}


def _speech(batch, length):
    features = torch.randn(batch, 8, 32)
    return {
        "input_features": features,
        "decoder_input_ids": _ids(batch, length),
        "use_cache": False,
    }


def _image(batch, length):
    return {"pixel_values": torch.randn(batch, 3, 32, 32)}


def build(name, layers=2):
    """The named model in eval mode, with `layers` layers in each of its stacks."""
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": layers}
    text = {"vocab_size": VOCABULARY, "max_position_embeddings": 64, **sizes}
    tokens = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    match name:
        case "bert":
            config, inputs = hf.BertConfig(intermediate_size=32, **text), _text
        case "gpt2":
            config, inputs = hf.GPT2Config(**text, **tokens), _decoder
        case "llama":
            config = hf.LlamaConfig(intermediate_size=32, num_key_value_heads=1, **text)
            inputs = _decoder
        case "t5":
            config = hf.T5Config(
                vocab_size=VOCABULARY, d_model=16, d_kv=8, d_ff=32, num_heads=2, num_layers=layers
            )
            inputs = _translation
        case "whisper":
            stack = {"layers": layers, "attention_heads": 2, "ffn_dim": 32}
            config = hf.WhisperConfig(
                vocab_size=VOCABULARY,
                d_model=16,
                num_mel_bins=8,
                max_source_positions=16,
                max_target_positions=64,
                decoder_start_token_id=1,
                **{f"{s}_{k}": v for s in ("encoder", "decoder") for k, v in stack.items()},
                **tokens,
            )
            inputs = _speech
        case "vit":
            config = hf.ViTConfig(image_size=32, patch_size=8, intermediate_size=32, **sizes)
            inputs = _image
        case "resnet":
            config = hf.ResNetConfig(
                embedding_size=8, hidden_sizes=[8, 16], depths=[layers, layers], layer_type="basic"
            )
            inputs = _image
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return Case(hf.AutoModel.from_config(config).eval(), inputs)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


# `make test` runs one model of text and one of images, and `make models` runs the others.
CASES = [name if name in ("bert", "resnet") else slow(name) for name in NAMES]
