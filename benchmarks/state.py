"""Looking up the state behind every placeholder, beside torch's accessors.

Each program multiplies its input by 200 or 2,000 parameters in turn. torch's side asks `is_param`,
`is_buffer` and `is_lifted_tensor_constant`, and then the getter that applies.
The target is at most 20 times as long for ten times the parameters.
"""

from functools import partial

import torch
from torch._export import utils

import exportkit as ek
from benchmarks._measure import duration, interleaved, table, verdict

COUNTS = (200, 2000)
TARGET = 20


class Product(torch.nn.Module):
    def __init__(self, count):
        super().__init__()
        self.weights = torch.nn.ParameterList(torch.ones(2) for _ in range(count))

    def forward(self, x):
        for weight in self.weights:
            x = x * weight
        return x


def ours(program):
    states = (ek.find_state(program, node) for node in program.graph.find_nodes(op="placeholder"))
    return [state and state.value for state in states]


def torchs(program):
    def value(node):
        if utils.is_param(program, node):
            return utils.get_param(program, node)
        if utils.is_buffer(program, node):
            return utils.get_buffer(program, node)
        if utils.is_lifted_tensor_constant(program, node):
            return utils.get_lifted_tensor_constant(program, node)
        return None

    return [value(node) for node in program.graph.find_nodes(op="placeholder")]


def main():
    programs = [torch.export.export(Product(count), (torch.ones(2),)) for count in COUNTS]
    assert list(map(id, ours(programs[0]))) == list(map(id, torchs(programs[0])))
    peers = {"ek.find_state": ours, "torch's accessors": torchs}
    calls = {(name, p): partial(peer, p) for name, peer in peers.items() for p in programs}
    seconds = interleaved(calls, rounds=3)
    rows = []
    for name, peer in peers.items():
        few, many = (seconds[name, program] for program in programs)
        met = verdict(many <= TARGET * few) if peer is ours else ""
        rows.append((name, duration(few), duration(many), f"{many / few:.1f}x", met))
    header = ("lookup", *(f"{n:,} parameters" for n in COUNTS), "growth", f"at most {TARGET}x")
    table("Looking up every placeholder", header, rows)
