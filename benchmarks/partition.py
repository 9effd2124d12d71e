"""Partitioning a graph of residual blocks, against fx's `CapabilityBasedPartitioner`."""

import copy
import gc
import time

import torch
from torch import nn
from torch.fx.passes.infra.partitioner import CapabilityBasedPartitioner
from torch.fx.passes.operator_support import create_op_support

import exportkit as ek
from benchmarks._measure import duration, table

# Calls in the graph, rounds, and the CPU seconds after which fx is stopped.
RUNS = ((1_000, 2, 60), (10_000, 1, 40))
BLOCK = 20


class Block(nn.Module):
    """Twenty calls, of which one is not supported."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))

    def forward(self, x):
        for layer in self.layers:
            x = x + layer(x).relu() * x.sigmoid() / 2
        return x.erf() + x


def supported(node):
    return node.op == "call_function" and node.target is not torch.ops.aten.erf.default


def ours(program, limit):
    start = time.process_time()
    parts = len(ek.partition(program, supported).parts)
    return time.process_time() - start, parts


def theirs(program, limit):
    """fx only makes submodules, which have no signature and no weights of their own."""
    module = copy.deepcopy(program.graph_module)
    start = time.process_time()

    def is_supported(modules, node):
        if time.process_time() - start > limit:
            raise TimeoutError
        return supported(node)

    try:
        partitioner = CapabilityBasedPartitioner(module, create_op_support(is_supported), True)
        parts = partitioner.propose_partitions()
        partitioner.fuse_partitions(parts)
    except TimeoutError:
        return time.process_time() - start, None
    return time.process_time() - start, len(parts)


def main():
    rows = []
    for calls, rounds, limit in RUNS:
        model = nn.Sequential(*(Block() for _ in range(calls // BLOCK)))
        program = torch.export.export(model, (torch.ones(2, 4),))
        runs = {ours: [], theirs: []}
        for _ in range(rounds):
            for peer, results in runs.items():
                gc.collect()
                results.append(peer(program, limit))
        (own, parts), (other, other_parts) = (min(results) for results in runs.values())
        more = "" if other_parts else "over "
        rows.append(
            (
                *(f"{calls:,}", parts, duration(own), duration(own / calls)),
                *(other_parts or "stopped", more + duration(other), f"{more}{other / own:.1f}"),
            )
        )
    table(
        f"Partitioning a graph in which one call in {BLOCK} is not supported, in CPU time",
        ("calls", "parts", "partition", "per call", "fx: parts", "fx", "fx / partition"),
        rows,
    )


if __name__ == "__main__":
    main()
