"""Frozen and prepacked models, beside TorchScript's `optimize_for_inference` and ONNX Runtime.

The models have the shapes of MiniLM-L6 and ResNet-18, random weights and static sizes. Every peer
uses the same number of threads and runs without gradients, and its result is held to eager's.
"""

import logging
import tempfile
import warnings
from functools import partial
from pathlib import Path

import onnxruntime
import torch
import transformers
from torch import nn

import exportkit as ek
from benchmarks._measure import duration, interleaved, table, verdict
from benchmarks.freeze import Pooled


class MiniLM(nn.Module):
    def __init__(self):
        super().__init__()
        sizes = {"hidden_size": 384, "num_attention_heads": 12, "intermediate_size": 1536}
        config = transformers.BertConfig(num_hidden_layers=6, **sizes)
        self.model = transformers.BertModel(config, add_pooling_layer=False)

    def forward(self, ids, mask):
        return self.model(ids, mask).last_hidden_state


def tokens(length):
    return torch.randint(30000, (1, length)), torch.ones(1, length, dtype=torch.int64)


def on_onnx_runtime(program, args):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Otherwise its idle threads keep the cores from the peer that runs next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    with tempfile.TemporaryDirectory() as folder:
        torch.onnx.export(program, f=Path(folder, "model.onnx"), verbose=False, external_data=False)
        session = onnxruntime.InferenceSession(Path(folder, "model.onnx"), options)
    feeds = {port.name: x.numpy() for port, x in zip(session.get_inputs(), args, strict=True)}
    return lambda *_: torch.from_numpy(session.run(None, feeds)[0])


@torch.no_grad()
def row(name, model, args, target):
    program = ek.export(model, args)
    frozen = ek.freeze(program)
    peers = {
        "script": torch.jit.optimize_for_inference(torch.jit.trace(model, args)),
        "frozen": ek.checked_module(frozen),
        "packed": ek.checked_module(frozen, prepack=True),
        "onnx": on_onnx_runtime(program, args),
    }
    for peer in [*peers.values()] * 3:  # TorchScript optimizes on its second call.
        torch.testing.assert_close(peer(*args), model(*args), rtol=1e-3, atol=1e-3)
    times = interleaved({key: partial(peer, *args) for key, peer in peers.items()})
    speed = times["script"] / times["packed"]
    return name, *map(duration, times.values()), f"{speed:.2f}x, {verdict(speed >= target)}"


def main():
    logging.disable(logging.WARNING)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        text, vision = MiniLM().eval(), Pooled().eval()
        rows = [row(f"MiniLM, 1 by {n}", text, tokens(n), 1.2) for n in (8, 32)]
        rows += [
            row(f"ResNet-18, batch {n}", vision, (torch.randn(n, 3, 224, 224),), 1) for n in (1, 4)
        ]
    logging.disable(logging.NOTSET)
    header = (
        "model",
        "TorchScript",
        "frozen",
        "prepacked",
        "ONNX Runtime",
        "prepacked beside TorchScript",
    )
    table("Prepacked weights", header, rows)
