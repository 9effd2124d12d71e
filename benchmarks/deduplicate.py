"""What `deduplicate_subgraphs` removes, what it costs, and what later steps gain."""

import io
import time
from collections import Counter

import torch
import torch._inductor

import exportkit as ek
from benchmarks._measure import duration, interleaved, table, verdict
from exportkit._graph.walk import all_nodes
from tests.support import models

LIMIT = 1.15
# For each model: how many layers, and the path of a layer in each of its stacks.
MODELS = {
    "bert": (12, ["encoder.layer"]),
    "llama": (8, ["layers"]),
    "gpt2": (4, ["h"]),
    "t5": (4, ["encoder.block", "decoder.block"]),
    "whisper": (4, ["encoder.layers", "decoder.layers"]),
    "vit": (4, ["layers"]),
    "resnet": (4, ["encoder.stages.0.layers", "encoder.stages.1.layers"]),
}


def main():
    cases = {name: models.build(name, layers) for name, (layers, _) in MODELS.items()}
    programs = {name: case.export() for name, case in cases.items()}
    ops(programs)
    scaling(programs["llama"])
    running({name: (cases[name], programs[name]) for name in ("bert", "llama")})
    later_steps(cases["bert"])


def count_ops(program):
    return sum(node.op == "call_function" for node in all_nodes(program.graph_module))


def ideal(program, layers, stacks):
    """The ops outside the layers, plus one layer of each stack, plus two for each call.

    What a first layer does beyond the others, such as T5's position bias, counts as outside.
    """
    stacks_of_nodes = (node.meta.get("nn_module_stack", {}) for node in program.graph.nodes)
    sizes = Counter(path for stack in stacks_of_nodes for path, _ in stack.values())
    saved = sum((layers - 1) * sizes[f"{stack}.{layers - 1}"] - 2 * layers for stack in stacks)
    return count_ops(program) - saved


def without_names(program):
    copy = ek.copy_program(program)
    for node in all_nodes(copy.graph_module):
        node.meta.pop("nn_module_stack", None)
    return copy


def ops(programs):
    rows = []
    for name, program in programs.items():
        best = ideal(program, *MODELS[name])
        after = count_ops(ek.deduplicate_subgraphs(without_names(program)))
        ratio = after / best
        counts = (count_ops(program), after, best)
        rows.append((name, MODELS[name][0], *counts, f"{ratio:.2f}", verdict(ratio <= LIMIT)))
    header = ("Model", "Layers", "Before", "After", "Ideal", "After / ideal", f"At most {LIMIT}")
    table("Deduplication: ops, with dynamic shapes and no module names", header, rows)


def scaling(small):
    export_time, large = once(models.build("llama", 80).export)
    programs = {8: small, 80: large}
    calls = {n: lambda p=p: ek.deduplicate_subgraphs(p) for n, p in programs.items()}
    times = interleaved(calls, rounds=1)
    rows = [
        (n, count_ops(p), duration(times[n]), duration(times[n] / count_ops(p)))
        for n, p in programs.items()
    ]
    table("Deduplication: time of the pass on Llama", ("Layers", "Ops", "Pass", "Per op"), rows)
    print(f"\nAt 80 layers the pass takes {times[80] / export_time:.2f} times as long as export.")


def running(subjects):
    rows = []
    for name, (case, program) in subjects.items():
        inputs, shared = case.inputs(2, 16), ek.deduplicate_subgraphs(program)
        modules = {
            "flat": ek.checked_module(program),
            "shared": ek.checked_module(shared),
            "stock": shared.module(),
        }
        for grad in (False, True):
            calls = {key: lambda m=module, i=inputs: m(**i) for key, module in modules.items()}
            with torch.set_grad_enabled(grad):
                through_torch = {"stock": calls.pop("stock")}  # Too slow for many rounds.
                times = interleaved(calls) | interleaved(through_torch, rounds=1)
            ours, stock = (times[key] / times["flat"] for key in ("shared", "stock"))
            ratios = (f"{ours:.2f}", verdict(ours <= LIMIT), f"{stock:.2f}")
            rows.append((name, "on" if grad else "off", duration(times["flat"]), *ratios))
    header = (
        "Model",
        "Grad",
        "Flat",
        "checked_module / flat",
        f"At most {LIMIT}",
        "module() / flat",
    )
    table("Deduplication: a call of the result", header, rows)


def later_steps(case):
    program = case.export(dynamic=False)
    shared = ek.deduplicate_subgraphs(program)
    inputs = case.inputs(2, 7)
    steps = {
        "run_decompositions()": lambda p: p.run_decompositions(),
        "save": lambda p: torch.export.save(p, io.BytesIO()),
        "Inductor, cold": lambda p: compile_cold(p, inputs),
    }
    warm_up = torch.export.export(torch.nn.GELU(), (), {"input": torch.ones(4)})
    warm_up.run_decompositions()
    compile_cold(warm_up, {"input": torch.ones(4)})
    rows = []
    for name, step in steps.items():
        flat, ours = (once(lambda s=step, p=p: s(p))[0] for p in (program, shared))
        rows.append((name, duration(flat), duration(ours), f"{flat / ours:.1f}"))
    header = ("Step", "Flat", "Deduplicated", "Flat / deduplicated")
    table("Deduplication: later steps on BERT, 12 layers, static shapes, one run", header, rows)


def compile_cold(program, inputs):
    """Hand the graph to Inductor itself, as `torch.compile` refuses `invoke_subgraph` calls."""
    module = ek.copy_program(program).graph_module
    operands = [*(state.value for state in ek.named_state(program).values()), *inputs.values()]
    with torch.compiler.config.patch(force_disable_caches=True), torch.no_grad():
        return torch._inductor.compile(module, operands)(*operands)


def once(function):
    start = time.perf_counter()
    result = function()
    return time.perf_counter() - start, result
