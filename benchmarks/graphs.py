"""Splitting a chain of nodes and inlining the parts again, against a copy and against torch."""

import copy
import gc
import time

import torch
from torch import fx
from torch._export import utils

import exportkit as ek
from benchmarks._measure import duration, table, verdict

PART = 10
# Nodes, rounds, and whether torch's quadratic inliner finishes in reasonable time.
RUNS = ((1_500, 7, True), (15_000, 2, False))
TARGETS = {"split_sequential": 4, "inline_all_": 2.5}


def chain(length):
    graph = fx.Graph()
    value = graph.placeholder("x")
    for index in range(length):
        value = graph.call_function(torch.ops.aten.add.Tensor, (value, 1))
        value.meta["index"] = index
    graph.output(value)
    return fx.GraphModule({}, graph)


def is_boundary(node):
    return node.meta.get("index", 1) % PART == 0


def split(module):
    return ek.split_sequential(module, is_boundary)


def torch_split(module):
    return utils.sequential_split(module, is_boundary)


def copy_module(module):
    return fx.GraphModule(module, copy.deepcopy(module.graph))


def torch_inline_all_(module):
    for node in module.graph.find_nodes(op="call_module"):
        utils.node_inline_(node)


def seconds(function, module):
    """The time of one call. Inlining uses up its argument, so `timeit` cannot repeat it."""
    expected = module(torch.zeros(()))
    gc.collect()
    start = time.perf_counter()
    result = function(module) or module
    elapsed = time.perf_counter() - start
    assert result(torch.zeros(())) == expected
    return elapsed


def measure(length, rounds, with_torch_inliner):
    module = chain(length)
    peers = {
        "copy": lambda: seconds(copy_module, module),
        "split_sequential": lambda: seconds(split, module),
        "torch sequential_split": lambda: seconds(torch_split, module),
        "inline_all_": lambda: seconds(ek.inline_all_, split(module)),
    }
    times = [{name: peer() for name, peer in peers.items()} for _ in range(rounds)]
    best = {name: min(each[name] for each in times) for name in peers}
    if with_torch_inliner:
        best["torch node_inline_ (one run)"] = seconds(torch_inline_all_, torch_split(module))
    return best


def main():
    rows = []
    for length, rounds, with_torch_inliner in RUNS:
        best = measure(length, rounds, with_torch_inliner)
        for name, elapsed in best.items():
            ratio, target = elapsed / best["copy"], TARGETS.get(name)
            goal = f"at most {target}: {verdict(ratio <= target)}" if target else ""
            rows.append((f"{length:,}", name, duration(elapsed), f"{ratio:.2f}", goal))
    table(
        f"Splitting and inlining a chain that is cut every {PART} nodes",
        ("nodes", "operation", "time", "times a copy", "target"),
        rows,
    )


if __name__ == "__main__":
    main()
