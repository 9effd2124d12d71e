"""Pretrained models through the whole toolkit, on real text, photographs and speech.

`make models` runs this file. It is not collected otherwise, as it downloads the models.
"""

import itertools
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import scipy.io.wavfile
import scipy.signal
import skimage.data
import torch
import transformers as hf
from torch.export import Dim

import exportkit as ek
from tests.support.programs import assert_same, assert_sound, reloaded

SPEECH = Path(os.environ.get("SPEECH", "/usr/share/sounds/alsa"))
SENTENCES = [
    "The film drags on, and the ending makes no sense at all.",
    "A warm, funny story that I would gladly watch again with my whole family.",
    "Not bad.",
]


@dataclass
class Subject:
    model: torch.nn.Module
    batches: list  # Keyword inputs. The first is the example.
    cut: str

    def assert_matches_eager(self, *stages):
        first, *later = map(ek.checked_module, stages)
        for batch in self.batches:
            with torch.no_grad():
                result = first(**batch)
                for stage in later:
                    result = stage(*result)
                assert_same(result, self.model(**batch), rtol=1e-3, atol=1e-3)


def texts(name, **extra):
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    groups = (SENTENCES[::2], SENTENCES, SENTENCES[2:])
    options = {"padding": True, "return_tensors": "pt", "return_token_type_ids": False}
    return [{**tokenizer(group, **options), **extra} for group in groups]


def photographs():
    images = (skimage.data.chelsea(), skimage.data.coffee(), skimage.data.astronaut())
    planes = (torch.from_numpy(image).permute(2, 0, 1)[None] / 127.5 - 1 for image in images)
    pixels = torch.cat(
        [torch.nn.functional.interpolate(x, (224, 224), mode="area") for x in planes]
    )
    return [{"pixel_values": pixels[:count].contiguous()} for count in (2, 3, 1)]


def speech(name):
    recordings = [scipy.io.wavfile.read(path) for path in sorted(SPEECH.glob("*.wav"))[:3]]
    assert len(recordings) == 3, "install alsa-utils, or set SPEECH to a folder of mono .wav files"
    waves = [scipy.signal.resample_poly(wave / 2**15, 16_000, rate) for rate, wave in recordings]
    processor = hf.AutoProcessor.from_pretrained(name)
    features = processor(waves, sampling_rate=16_000, return_tensors="pt").input_features
    prompt = processor.tokenizer(" Front center", return_tensors="pt").input_ids
    return [
        {
            "input_features": features[:count].clone(),
            "decoder_input_ids": prompt[:, :length].repeat(count, 1),
            "use_cache": False,
        }
        for count, length in ((2, 4), (3, 5), (1, 1))
    ]


def translations(name):
    return [
        {**batch, "decoder_input_ids": batch["input_ids"][:, :-1].roll(1, 1)}
        for batch in texts(name, use_cache=False)
    ]


MODELS = {
    "distilbert": (
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        hf.AutoModelForSequenceClassification,
        texts,
        "distilbert.transformer.layer.3",
    ),
    "distilgpt2": (
        "distilbert/distilgpt2",
        hf.AutoModelForCausalLM,
        lambda name: texts(name, use_cache=False),
        "transformer.h.3",
    ),
    "t5": ("google-t5/t5-small", hf.AutoModelForSeq2SeqLM, translations, "decoder.block.2"),
    "resnet": (
        "microsoft/resnet-50",
        hf.AutoModelForImageClassification,
        lambda _: photographs(),
        "resnet.encoder.stages.2",
    ),
    "vit": (
        "google/vit-base-patch16-224",
        hf.AutoModelForImageClassification,
        lambda _: photographs(),
        "vit.layers.6",
    ),
    "whisper": ("openai/whisper-tiny", hf.AutoModelForSpeechSeq2Seq, speech, "model.decoder"),
}


@pytest.fixture(scope="module", params=MODELS)
def subject(request):
    name, loader, inputs, cut = MODELS[request.param]
    return Subject(loader.from_pretrained(name).eval(), inputs(name), cut)


@pytest.fixture(scope="module")
def program(subject):
    example = subject.batches[0]
    shapes = {
        name: dict.fromkeys(range(1 if value.is_floating_point() else 2), Dim.DYNAMIC)
        for name, value in example.items()
        if isinstance(value, torch.Tensor)
    }
    return ek.export(subject.model, (), example, dynamic_shapes=dict.fromkeys(example) | shapes)


def test_save_inspect_and_run(subject, program, tmp_path):
    subject.assert_matches_eager(program)
    torch.export.save(program, file := tmp_path / "model.pt2")
    table = subprocess.check_output([sys.executable, "-m", "exportkit", "inspect", file], text=True)
    assert table == f"{ek.InputContract.from_program(program)}\n"
    subject.assert_matches_eager(torch.export.load(file))
    file.unlink()


def test_verify(subject, program):
    result = ek.verify(subject.model, program)
    print(result)
    for batch in subject.batches:
        result.contract.check(**batch)


@pytest.mark.parametrize("step", [ek.freeze, ek.deduplicate_subgraphs])
def test_one_pass(subject, program, step):
    result = step(program)
    assert len(result.graph.nodes) < len(program.graph.nodes)
    # Decomposing alone moves an output of Whisper by 2e-4.
    assert_sound(result, like=program, atol=1e-3)
    subject.assert_matches_eager(result)


STEPS = {"freeze": ek.freeze, "deduplicate": ek.deduplicate_subgraphs, "reload": reloaded}
ORDERS = [
    ("split",),
    *itertools.permutations(["freeze", "deduplicate", "split"]),
    ("reload", "freeze", "deduplicate", "reload", "split", "reload"),
]


@pytest.mark.parametrize("order", ORDERS, ids="-".join)
def test_chain(subject, program, order):
    stages = [program]
    for step in order:
        if step == "split":
            stages = ek.split_program(*stages, [subject.cut])
        else:
            stages = [STEPS[step](stage) for stage in stages]
    assert len(stages) == 2
    subject.assert_matches_eager(*stages)
