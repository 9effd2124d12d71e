"""How the cost of each public operation grows when the program is ten times as large.

The program is a stack of blocks, each with two layers, a norm, a foldable constant and a residual.
The time is CPU time, the best of up to five runs that fit in two seconds. The memory is the peak of
Python's own allocations.
"""

import gc
import pickle
import tempfile
import time
import timeit
import tracemalloc
from pathlib import Path

import torch
from torch import nn
from tqdm import tqdm

import exportkit as ek
from benchmarks._measure import duration, table, verdict

BLOCKS, TARGET = 20, 20
X = torch.randn(3, 4)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.second = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4)
        self.register_buffer("scale", torch.rand(4))

    def forward(self, x):
        return x + self.second(self.norm(self.first(x)).relu()) * (self.scale / 8).sigmoid()


class Subject:
    """A model of some size, and what the operations need of it."""

    def __init__(self, blocks, folder):
        self.model = nn.Sequential(*(Block() for _ in range(blocks))).eval()
        self.program = ek.export(self.model, (X,), dynamic_shapes="batch _")
        self.names = list(self.program.state_dict)
        self.cuts = [str(index) for index in range(10, blocks, 10)]
        self.file = Path(folder, f"{blocks}.pt2")
        torch.export.save(self.program, self.file)
        # A contract grows with its inputs, and not with its graph.
        self.inputs = tuple(torch.ones(3, 4) for _ in range(blocks))
        wide = ek.export(Total(), self.inputs, dynamic_shapes="batch _")
        self.contract = ek.InputContract.from_program(wide)
        self.request = {f"xs_{i}": x.tolist() for i, x in enumerate(self.inputs)}

    def own_program(self, operation):
        is_unused = operation.__code__.co_varnames[1] == "_"
        return None if is_unused else ek.copy_program(self.program)


class Total(nn.Module):
    def forward(self, *xs):
        return sum(xs)


def each_weight(edit):
    def run(s, program):
        for name in s.names:
            edit(program, name)

    return run


def add_and_remove(s, program):
    for index in range(len(s.names)):
        ek.add_state_(program, f"extra_{index}", torch.ones(1), kind="buffer")
    for index in range(len(s.names)):
        ek.remove_state_(program, f"extra_{index}")


def observed(s, _):
    with ek.observe(s.model) as seen:
        s.model(X), s.model(X[:2])
    return seen.export()


def split_and_inline(_, program):
    ek.inline_all_(ek.split_sequential(program.graph_module, lambda node: "add" in node.name))


def has_sigmoid(program, *_):
    return any(node.target is torch.ops.aten.sigmoid.default for node in program.graph.nodes)


# Each takes the subject, and a copy of its program that it may edit.
OPERATIONS = {
    "export": lambda s, _: ek.export(s.model, (X,), dynamic_shapes="batch _"),
    "observe": observed,
    "draft_export": lambda s, _: ek.draft_export(s.model, (X,)),
    "from_program": lambda _, p: ek.InputContract.from_program(p),
    "from_file": lambda s, _: ek.InputContract.from_file(s.file),
    "to_json, from_json": lambda s, _: ek.InputContract.from_json(s.contract.to_json()),
    "check, bind, sizes": lambda s, _: [
        method(*s.inputs) for method in (s.contract.check, s.contract.bind, s.contract.sizes) * 50
    ],
    "violations": lambda s, _: s.contract.violations(*(x.T for x in s.inputs)),
    "convert, json_schema": lambda s, _: [
        (s.contract.convert(s.request), s.contract.json_schema()) for _ in range(20)
    ],
    "sample": lambda s, _: s.contract.sample(),
    "restrict, rename, diff": lambda s, _: ek.diff(
        s.contract, s.contract.restrict(dims={"batch": (1, 9)}).rename({"batch": "rows"})
    ),
    "guard": lambda s, _: ek.guard(Total(), s.contract)(*s.inputs),
    "embed, load": lambda s, p: (ek.InputContract.from_program(p).embed(s.file), ek.load(s.file)),
    "checked_module": lambda _, p: ek.checked_module(p)(X),
    "checked_module(prepack=True)": lambda _, p: ek.checked_module(p, prepack=True)(X),
    "pickling a checked module": lambda _, p: pickle.loads(pickle.dumps(ek.checked_module(p))),
    "verify": lambda s, p: ek.verify(s.model, p, max_size=4, max_seconds=None, progress=False),
    "copy_program": lambda _, p: ek.copy_program(p),
    "named_state": lambda _, p: ek.named_state(p),
    "find_state, each weight": lambda _, p: [
        ek.find_state(p, node) for node in p.graph.find_nodes(op="placeholder")
    ],
    "set_state_, each weight": each_weight(
        lambda p, name: ek.set_state_(p, name, p.state_dict[name].detach().clone())
    ),
    "add_state_, remove_state_": add_and_remove,
    "sync_signature_": lambda _, p: ek.sync_signature_(p),
    "name_placeholders_": lambda _, p: ek.name_placeholders_(p),
    "collect_metadata, restore_metadata_": lambda _, p: ek.restore_metadata_(
        p, ek.collect_metadata(p)
    ),
    "split_sequential, inline_all_": split_and_inline,
    "detect_fake_mode": lambda _, p: ek.detect_fake_mode(p),
    "split_program": lambda s, p: ek.split_program(p, s.cuts),
    "prune": lambda _, p: ek.prune(p),
    "fold_constants": lambda _, p: ek.fold_constants(p),
    "fold_batch_norm": lambda _, p: ek.fold_batch_norm(p),
    "eliminate_common_subexpressions": lambda _, p: ek.eliminate_common_subexpressions(p),
    "freeze": lambda _, p: ek.freeze(p),
    "deduplicate_subgraphs, inline_subgraphs": lambda _, p: ek.inline_subgraphs(
        ek.deduplicate_subgraphs(p)
    ),
    "replace_pattern": lambda _, p: ek.replace_pattern(
        p, lambda x: x.relu(), lambda x: x.clamp(min=0)
    ),
    "partition": lambda _, p: ek.partition(p, lambda node: "relu" not in node.name),
    "add_outputs": lambda _, p: ek.add_outputs(p, [n for n in p.graph.nodes if "relu" in n.name]),
    "compare": lambda s, p: ek.compare(s.program, p, (X,)),
    "summarize": lambda _, p: ek.summarize(p, {"batch": 3}),
    "minify, 3 tests": lambda _, p: ek.minify(p, has_sigmoid, max_calls=3, progress=False),
}


def seconds(operation, subject):
    """As in `timeit`, the garbage collector is off, since it would walk all of torch."""
    program = subject.own_program(operation)
    return timeit.timeit(lambda: operation(subject, program), timer=time.process_time, number=1)


def best_seconds(operation, subject):
    times = []
    while len(times) < 5 and sum(times) < 2:
        times.append(seconds(operation, subject))
    return min(times)


def peak_bytes(operation, subject):
    program = subject.own_program(operation)
    gc.collect()
    tracemalloc.start()
    operation(subject, program)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak


def row(name, subjects):
    operation = OPERATIONS[name]
    small, large = (best_seconds(operation, each) for each in subjects)
    few, many = (peak_bytes(operation, each) for each in subjects)
    growth = large / small, many / few
    ratios = (f"{each:.1f}x" for each in growth)
    return name, duration(small), duration(large), *ratios, verdict(max(growth) <= TARGET)


def main():
    with tempfile.TemporaryDirectory() as folder:
        subjects = [Subject(blocks, folder) for blocks in (BLOCKS, 10 * BLOCKS)]
        rows = [row(name, subjects) for name in tqdm(OPERATIONS, disable=None, leave=False)]
    header = (
        "operation",
        f"{BLOCKS} blocks",
        f"{10 * BLOCKS} blocks",
        "time",
        "memory",
        f"{TARGET}x",
    )
    table("Growth at ten times the size", header, rows)
