"""Whole processes of `exportkit inspect` and `diff`, beside importing torch and loading."""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
import transformers
from torch.export import Dim

import exportkit as ek
from benchmarks._measure import duration, interleaved, table, verdict

LOAD = "import sys, torch; torch.export.load(sys.argv[1])"


def save_bert(path, vocabulary):
    config = transformers.BertConfig(
        vocab_size=vocabulary,
        hidden_size=256,
        num_hidden_layers=4,
        num_attention_heads=4,
        intermediate_size=1024,
        return_dict=False,  # Loading then needs no import of transformers.
    )
    model, ids = transformers.BertModel(config).eval(), torch.ones(2, 7, dtype=torch.int64)
    program = ek.export(model, (ids,), dynamic_shapes=[(Dim.DYNAMIC, Dim.DYNAMIC)])
    torch.export.save(program, path)


def python(*words):
    subprocess.run([sys.executable, *words], check=True, capture_output=True)


def main():
    rows = []
    for vocabulary in (1_000, 500_000):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "bert.pt2")
            save_bert(path, vocabulary)
            peers = {
                "ours": partial(python, "-m", "exportkit", "inspect", path),
                "diff": partial(python, "-m", "exportkit", "diff", path, path),
                "torch": partial(python, "-c", LOAD, path),
            }
            ours, diff, theirs = interleaved(peers, rounds=3).values()
            size = f"{path.stat().st_size / 1e6:.0f} MB"
        ratio = f"{theirs / ours:.1f}x, {verdict(theirs / ours >= 10)}"
        rows.append((size, duration(ours), duration(theirs), ratio, duration(diff)))
    header = ("Archive", "exportkit inspect", "torch.export.load", "Faster by", "exportkit diff")
    table("Inspecting a 4-layer BERT", header, rows)
