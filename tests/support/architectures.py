"""Text architectures of transformers, shrunk and with random weights."""

import torch
import transformers as hf
from torch.export import Dim

VOCABULARY, POSITIONS = 100, 40

ENCODERS = (
    *("bert", "roberta", "xlm-roberta", "camembert", "distilbert", "albert", "electra", "ernie"),
    *("mpnet", "deberta", "deberta-v2", "mobilebert", "megatron-bert", "roformer", "rembert"),
    *("data2vec-text", "modernbert", "squeezebert", "layoutlm", "clip_text_model"),
)
DECODERS = (
    *("gpt2", "gpt_neo", "gpt_neox", "gptj", "gpt_bigcode", "codegen", "opt", "bloom", "falcon"),
    *("llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "phi", "phi3", "olmo", "stablelm"),
    *("starcoder2", "granite", "cohere", "biogpt", "xglm", "openai-gpt"),
)
ENCODER_DECODERS = ("t5", "mt5", "bart", "mbart", "marian", "pegasus", "blenderbot", "m2m_100")
ARCHITECTURES = (*ENCODERS, *DECODERS, *ENCODER_DECODERS)

# Each architecture has its own name for a setting, and takes those that it knows.
_SETTINGS = {
    VOCABULARY: "vocab_size decoder_vocab_size",
    POSITIONS: "max_position_embeddings n_positions",
    32: "hidden_size d_model n_embd dim embedding_size word_embed_proj_dim true_hidden_size "
    "intra_bottleneck_size input_embedding_size output_embedding_size pooler_hidden_size",
    48: "intermediate_size hidden_dim ffn_dim d_ff encoder_ffn_dim decoder_ffn_dim",
    4: "num_attention_heads num_key_value_heads n_head n_heads num_heads encoder_attention_heads "
    "decoder_attention_heads rotary_dim",
    8: "head_dim d_kv",
    2: "num_hidden_layers n_layer n_layers num_layers num_decoder_layers encoder_layers "
    "decoder_layers eos_token_id sep_token_id",
    1: "pad_token_id decoder_start_token_id",
    0: "bos_token_id cls_token_id",
}
_SPECIAL = {
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 8},
    # These are the settings of the published checkpoints.
    "deberta": {
        "relative_attention": True,
        "position_biased_input": False,
        "pos_att_type": "c2p|p2c",
    },
    "deberta-v2": {"relative_attention": True, "position_buckets": 16, "pos_att_type": "c2p|p2c"},
}


def build(name):
    known = vars(hf.AutoConfig.for_model(name))
    settings = {key: value for value, keys in _SETTINGS.items() for key in keys.split()}
    settings = {key: value for key, value in settings.items() if key in known}
    config = hf.AutoConfig.for_model(name, **settings, **_SPECIAL.get(name, {}))
    config.use_cache = False
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return hf.AutoModel.from_config(config).eval()


def call(name, batch=2, length=7):
    """Keyword inputs with no padding."""
    ids = torch.randint(3, VOCABULARY, (batch, length))
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    if name in ENCODER_DECODERS:
        inputs["decoder_input_ids"] = torch.randint(3, VOCABULARY, (batch, 5))
    return inputs


def exported(name, model, export=torch.export.export):
    """The program with every size dynamic, and with no limits but those that torch finds."""
    example = call(name)
    shapes = {key: {0: Dim.DYNAMIC, 1: Dim.DYNAMIC} for key in example}
    return export(model, (), example, dynamic_shapes=shapes)
