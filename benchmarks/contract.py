"""Checking inputs, calling a checked module and building a contract, beside torch."""

import timeit

import torch
from torch._C._dynamo.guards import TensorGuards
from torch._export.utils import _check_input_constraints_for_graph
from torch.export import Dim
from torch.utils import _pytree as pytree
from transformers.cache_utils import DynamicCache, DynamicLayer

import exportkit as ek
from benchmarks._measure import duration, interleaved, table, verdict
from exportkit._contract.check.generate import generate_check
from exportkit._contract.check.tensors import TENSORS
from exportkit._contract.contract import plan_of
from exportkit._contract.plan import Plan
from tests.contract.written import tensor, written

COUNTS = (1, 3, 50, 500)


class FirstSine(torch.nn.Module):
    def forward(self, *xs):
        return xs[0].sin()


class FirstKeys(torch.nn.Module):
    def forward(self, cache):
        return cache.layers[0].keys.sin()


def export(count):
    axes = {0: Dim("batch", min=1, max=64), 1: Dim("seq", min=1, max=512)}
    examples = tuple(torch.randn(2, 3, 4) for _ in range(count))
    return torch.export.export(FirstSine(), examples, dynamic_shapes=((axes,) * count,))


def torch_check(program):
    placeholders, ranges = program.graph.find_nodes(op="placeholder"), program.range_constraints

    def check(*args, **kwargs):
        flat, _ = pytree.tree_flatten_with_path((args, kwargs))
        _check_input_constraints_for_graph(placeholders, flat, ranges)

    return check


def hand_written(count):
    """The checks that a contract makes, as someone who cares for speed would write them out."""
    names = [f"x{index}" for index in range(count)]
    lines = [f"def check({', '.join(names)}):"]
    for x in names:
        lines.append(
            f"  if not isinstance({x}, Tensor) or {x}.dtype is not float32 or not {x}.is_cpu"
            f" or {x}.layout is not strided: raise ValueError"
        )
    lines.append("  batch, seq, width = shape = x0.shape")
    lines.append("  if not (1 <= batch <= 64 and 1 <= seq <= 512 and width == 4): raise ValueError")
    lines += [f"  if {x}.shape != shape: raise ValueError" for x in names[1:]]
    namespace = {"Tensor": torch.Tensor, "float32": torch.float32, "strided": torch.strided}
    exec("\n".join(lines), namespace)
    return namespace["check"]


def tensor_guards(xs):
    """Dynamo's C++ check. It tests neither ranges nor that sizes agree."""
    sizes, strides = [[None, None, 4]] * len(xs), [[None, 4, 1]] * len(xs)
    guards = TensorGuards(*xs, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides)
    assert guards.check(*xs)
    return guards.check


def time_calls(functions, xs):
    return interleaved(
        {name: timeit.Timer("f(*xs)", globals={"f": f, "xs": xs}) for name, f in functions.items()}
    )


def check_row(program, xs):
    peers = {
        "ours": ek.InputContract.from_program(program).check,
        "torch": torch_check(program),
        "hand": hand_written(len(xs)),
        "guards": tensor_guards(xs),
    }
    ours, theirs, hand, guards = time_calls(peers, xs).values()
    return (
        *(len(xs), duration(ours), duration(theirs)),
        f"{theirs / ours:.0f}x, {verdict(theirs / ours >= (50 if len(xs) == 1 else 150))}",
        duration(hand),
        f"{ours / hand:.2f}x, {verdict(ours <= 1.25 * hand + 0.2e-6)}",
        duration(guards),
        f"{ours / guards:.2f}x, {verdict(ours / guards <= (2 if len(xs) < 50 else 1.25))}",
    )


def cache_row(layers=30):
    """A decoder's cache in two registered classes, beside `TensorGuards` on its flat tensors."""
    cache = ek.register_class(DynamicCache)([(torch.ones(2, 3, 4),) * 2] * layers)
    ek.register_class(DynamicLayer)
    program = ek.export(FirstKeys(), (cache,), dynamic_shapes=["batch past _"])
    flat = [x for x in pytree.tree_leaves(cache) if torch.is_tensor(x)]
    peers = {"ours": (ek.InputContract.from_program(program).check, [cache])}
    peers["guards"] = (tensor_guards(flat), flat)
    timers = {n: timeit.Timer("f(*xs)", globals={"f": f, "xs": xs}) for n, (f, xs) in peers.items()}
    ours, guards = interleaved(timers).values()
    outcome = f"{ours / guards:.2f}x, {verdict(ours / guards <= 2)}"
    return layers, duration(ours), duration(guards), outcome


def first_check_row(count=20_000):
    """The first call of a contract that was read from a file, which builds the check."""
    text = written({f"x{i}": tensor("n", 4) for i in range(count)}, {"n": (1, 9)}).to_json()
    xs, plan = [torch.ones(2, 4)] * count, plan_of(ek.InputContract.from_json(text))
    peers = {
        "ours": lambda: ek.InputContract(plan.spec).check(*xs),
        "python": lambda: generate_check(Plan(plan.spec), TENSORS)(xs, {}),
    }
    ours, python = interleaved(peers, rounds=2).values()
    return f"{count:,}", duration(ours), duration(python), f"{ours / python:.2f}x"


def faster_row(count, times, judged=True):
    ours, theirs = times.values()
    outcome = f", {verdict(theirs / ours >= 5)}" if judged else ""
    return count, duration(ours), duration(theirs), f"{theirs / ours:.1f}x{outcome}"


def main():
    checks, calls, builds = [], [], []
    for count in COUNTS:
        program, xs = export(count), tuple(torch.randn(4, 7, 4) for _ in range(count))
        checks.append(check_row(program, xs))
        modules = {"ours": ek.checked_module(program), "torch": program.module()}
        calls.append(faster_row(count, time_calls(modules, xs)))
        makers = {
            "ours": lambda p=program: ek.InputContract.from_program(p),
            "torch": program.module,
        }
        builds.append(faster_row(count, interleaved(makers, rounds=3), count == COUNTS[-1]))
    peers = ("torch's checker", "Faster by", "By hand", "As long as", "TensorGuards", "As long as")
    table("Checking a call", ("Tensors", "contract.check", *peers), checks)
    table("A cache", ("Layers", "contract.check", "TensorGuards", "As long as"), [cache_row()])
    table(
        "The first check", ("Tensors", "Compiled", "In Python", "As long as"), [first_check_row()]
    )
    header = ("program.module()", "Faster by")
    table("Calling a one-op graph", ("Tensors", "checked_module", *header), calls)
    table("Building", ("Tensors", "from_program", *header), builds)
