"""The patch on the models of `zoo.py`, and on copies of transformers' source. Run `make models`.

Each patch is applied with git, and the file is imported again. The oracle is the original model,
on inputs of this file's own choosing.
"""

import itertools
import shutil
from importlib import import_module
from pathlib import Path

import pytest
import torch
import transformers as hf
from torch.export import Dim

import exportkit as ek
from tests.draft.functions import calls
from tests.draft.support import apply, imported, model_of, patched
from tests.support.programs import assert_same

ZOO = Path(__file__).with_name("zoo.py")
GENERAL = [
    *("ScoreFilter", "EmptyDetections", "BoxRescaler", "TokenRouter", "TopTwoExperts"),
    *("CropToLongest", "LastStates", "TrimSilence", "EarlyExit", "AdaptiveDepth", "Recurrence"),
    *("LeakyNeuron", "Sinkhorn", "FixedPoint", "BeamPruner", "Compressor"),
]
LEFT_OUT = {"GreedyNms": "changes `keep` with `append`", "SequenceRouter": "no rewrite"}


def built(make, path, package=""):
    torch.manual_seed(0)
    return make(imported(path, package)).eval()


def before_and_after(make, path, call, shapes, package=""):
    """The model, the model after its patch, and the problems that the patch leaves."""
    model = built(make, path, package)
    result = ek.draft_export(model, *call, dynamic_shapes=shapes)
    assert not result.ok
    if diff := result.patch(path.parent):
        apply(diff, path.parent)
    return model, built(make, path, package), result.left_out


@pytest.mark.parametrize("name", [*GENERAL, *LEFT_OUT])
def test_zoo(name, tmp_path):
    def make(module):
        return getattr(module, name)()

    path = Path(shutil.copy(ZOO, tmp_path))
    sample = built(make, path)
    example, shapes = sample.inputs(6, 1.0), sample.shapes
    model, fixed, left_out = before_and_after(make, path, (example,), shapes)
    if name in LEFT_OUT:
        assert LEFT_OUT[name] in left_out[0].message
    else:
        assert left_out == ()
        fixed = ek.export(fixed, example, dynamic_shapes=shapes).module()
    for size, level in itertools.product((2, 5, 13), (0.0, 0.3, 1.0, 2.0, 4.0)):
        call = model.inputs(size, level)
        with torch.no_grad():
            assert_same(fixed(*call), model(*call))


@pytest.mark.parametrize(
    "body",
    [
        "x = y - 1 if x.min() > 0 else x\nx = y.flip(0) if x.mean() < 1 else (x * y).tanh()",
        "if x.min() > 0:\n    x = y - 1\nif x.mean() < 1:\n    x = (x * y).tanh()",
        "for i in range(len(x)):\n    if y.sum() > i:\n        y = x * 2",
    ],
)
def test_sizes_that_control_flow_would_forget(body):
    model, (example, *others) = model_of(f"{body}\nreturn x, y", "x, y"), calls(0)
    example = tuple(torch.cat([each, each + 1]) for each in example)
    fixed, result = patched(model, *example, dynamic_shapes=("n", "n"))
    assert result.left_out == ()
    module = ek.export(fixed, example, dynamic_shapes=("n", "n")).module()
    for call in others:
        assert_same(module(*call), model(*call))


def test_input_that_makes_a_loop_endless_is_skipped():
    model = model_of("n = int(x.argmax())\nwhile x.sum() < 8:\n    x = x * 2\nreturn x[:n]")
    result = ek.draft_export(model, (torch.tensor([1.0, 2.0, 3.0, -1.0]),))
    assert "torch.while_loop(" in result.patch(model.path.parent)
    assert result.left_out == ()


SMALL = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
SMALL["num_attention_heads"] = 2


def bart(module):
    sizes = {"encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 16}
    return module.BartEncoder(hf.BartConfig(vocab_size=32, d_model=16, **sizes)).half()


def longt5(module):
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    return module.LongT5EncoderModel(hf.LongT5Config(vocab_size=32, local_radius=3, **sizes)).half()


def mixtral(module):
    options = {"num_key_value_heads": 1, "num_local_experts": 4, "use_cache": False}
    return module.MixtralModel(hf.MixtralConfig(**SMALL, **options, experts_implementation="eager"))


def tokens(batch, length, top=32):
    ids = torch.randint(3, top, (batch, length))
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def overflowing(model):
    """Make a half-precision model take the branch that clamps infinite values."""
    for name, weight in model.named_parameters():
        if name.endswith(("final_layer_norm.weight", "DenseReluDense.wo.weight")):
            weight.fill_(6e4)


@pytest.mark.parametrize(("make", "is_general"), [(bart, True), (longt5, True), (mixtral, False)])
def test_transformers(make, is_general, tmp_path):
    package = f"transformers.models.{make.__name__}."
    source = import_module(f"{package}modeling_{make.__name__}").__file__
    example = tokens(2, 8)
    shapes = dict.fromkeys(example, (Dim.AUTO, Dim.AUTO))
    path = Path(shutil.copy(source, tmp_path))
    model, fixed, left_out = before_and_after(make, path, ((), example), shapes, package)
    assert (left_out == ()) == is_general
    if is_general:
        fixed = ek.export(fixed, (), example, dynamic_shapes=shapes).module()
    with torch.no_grad():
        for overflows in (False, True):
            for each in (model, fixed) if overflows and is_general else ():
                overflowing(each)
            for call in (tokens(3, 12), tokens(2, 16), tokens(4, 12, top=4)):
                got, wanted = (each(**call).last_hidden_state for each in (fixed, model))
                torch.testing.assert_close(got, wanted, equal_nan=True)


def test_a_draft_is_the_same_on_every_run():
    convolutions = {"conv_dim": (8, 8), "conv_stride": (5, 2), "conv_kernel": (10, 3)}
    positions = {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
    model = hf.Wav2Vec2ForCTC(hf.Wav2Vec2Config(**SMALL, **convolutions, **positions)).eval()
    example = {"input_values": torch.randn(2, 400), "attention_mask": torch.ones(2, 400).long()}
    shapes = dict.fromkeys(example, (Dim.AUTO, Dim.AUTO(min=100, max=16000)))
    results = [ek.draft_export(model, (), example, dynamic_shapes=shapes) for _ in range(6)]
    assert len({result.to_json() for result in results}) == 1, [*map(str, results)]
    assert all(result.program for result in results)
