"""What a draft export costs on a clean model, beside a plain export and torch's draft export.

The model is 50 residual blocks of four ops (linear, relu, mul, add), 64 wide, on a batch of 8.
The three take turns in one process after a warm-up, and each keeps its better of two rounds.
The target is at most 3 times a plain export.
"""

import tempfile
from functools import partial
from unittest import mock

import torch

import exportkit as ek
from benchmarks._measure import duration, interleaved, table, verdict

OPS = 200
TARGET = 3


class Blocks(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.Linear(64, 64) for _ in range(OPS // 4))

    def forward(self, x):
        for layer in self.layers:
            x = x + layer(x).relu() * 0.1
        return x


def row(name, dynamic_shapes):
    call = (Blocks(), (torch.randn(8, 64),))
    result = ek.draft_export(*call, dynamic_shapes=dynamic_shapes)
    assert result.ok
    assert sum(node.op == "call_function" for node in result.program.graph.nodes) == OPS
    peers = {
        "plain": torch.export.export,
        "ours": ek.draft_export,
        "torch's": torch.export.draft_export,
    }
    calls = {n: partial(peer, *call, dynamic_shapes=dynamic_shapes) for n, peer in peers.items()}
    plain, ours, theirs = interleaved(calls, rounds=2).values()
    drafts = (f"{duration(seconds)} ({seconds / plain:.2f}x)" for seconds in (ours, theirs))
    return (name, duration(plain), *drafts, verdict(ours <= TARGET * plain))


def main():
    # torch's draft export leaves a log in the temporary folder at each call.
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(tempfile, "tempdir", folder):
        rows = [row("static", None), row("dynamic batch", ({0: torch.export.Dim("batch")},))]
    header = ("shapes", "export", "ek.draft_export", "torch's draft_export", f"at most {TARGET}x")
    table(f"Draft export of a clean model of {OPS} ops", header, rows)
