"""Partitioning a graph of residual blocks, against fx's `CapabilityBasedPartitioner`."""

import copy
import gc
import multiprocessing
import signal
import time

import torch
from torch import nn
from torch.fx.passes.infra.partitioner import CapabilityBasedPartitioner
from torch.fx.passes.operator_support import create_op_support

import exportkit as ek
from benchmarks._measure import duration, table
from exportkit._program.signature import finish_edit_
from exportkit._program.state.edits import NewState, add_states_

RUNS = ((1_000, 2), (10_000, 1))  # The calls in the graph, and the rounds.
LIMIT = 120  # The CPU seconds after which fx is stopped.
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


def stacked(count):
    """A program of this many blocks, each with its own weights. Copying is quicker than export."""
    program = torch.export.export(Block(), (torch.ones(2, 4),))
    graph, state = program.graph, ek.named_state(program)
    calls = [node for node in graph.nodes if node.op == "call_function"]
    x, result = graph.find_nodes(op="placeholder")[-1], calls[-1]
    copies = [
        NewState(f"block{index}.{name}", each.value.detach().clone(), "parameter")
        for index in range(1, count)
        for name, each in state.items()
    ]
    weights = iter(add_states_(program, copies))
    with graph.inserting_before(graph.output_node()):
        for _ in range(1, count):
            values = {x: result} | {each.node: next(weights) for each in state.values()}
            for node in calls:
                result = values[node] = graph.node_copy(node, values.__getitem__)
    graph.output_node().args = ((result,),)
    finish_edit_(program)
    return program


def supported(node):
    return node.op == "call_function" and node.target is not torch.ops.aten.erf.default


def ours(program):
    start = time.process_time()
    parts = len(ek.partition(program, supported).parts)
    return time.process_time() - start, parts


def theirs(program):
    """The time and the parts of fx, or the limit and None if its process had to be stopped."""
    context = multiprocessing.get_context("fork")
    results = context.SimpleQueue()
    child = context.Process(target=run_fx, args=(program.graph_module, results))
    child.start()
    child.join()
    if child.exitcode == -signal.SIGPROF:
        return LIMIT, None
    if child.exitcode:
        raise RuntimeError(f"the process of fx's partitioner ended with code {child.exitcode}")
    return results.get()


def run_fx(module, results):
    """fx only makes submodules, which have no signature and no weights of their own."""
    module = copy.deepcopy(module)
    support = create_op_support(lambda modules, node: supported(node))
    signal.setitimer(signal.ITIMER_PROF, LIMIT)  # It counts CPU time, and then ends the process.
    start = time.process_time()
    partitioner = CapabilityBasedPartitioner(module, support, True)
    parts = partitioner.propose_partitions()
    partitioner.fuse_partitions(parts)
    signal.setitimer(signal.ITIMER_PROF, 0)
    results.put((time.process_time() - start, len(parts)))


def main():
    rows = []
    for calls, rounds in RUNS:
        program = stacked(calls // BLOCK)
        runs = {ours: [], theirs: []}
        for _ in range(rounds):
            for peer, results in runs.items():
                gc.collect()
                results.append(peer(program))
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
