"""How many predicate calls `minify` needs and how many ops it leaves, beside torch's minifier.

The graph is a chain of elementwise ops with the failure planted at a third and at two thirds of
its length. Counts do not depend on the machine. torch's minifier is stopped after `TORCH_CALLS`
calls, and is not run on the larger graph, where each of its calls takes seconds.
"""

import contextlib
import io

import torch
from torch._functorch.fx_minifier import minifier

import exportkit as ek
from benchmarks._measure import table, verdict

aten = torch.ops.aten
FIRST, SECOND = aten.sin.default, aten.erf.default
TORCH_CALLS = 100


def chain(length, first, second):
    planted = {length // 3: first, 2 * length // 3: second}
    graph = torch.fx.Graph()
    value = graph.placeholder("x")
    for position in range(length):
        value = graph.call_function(planted.get(position) or aten.tanh.default, (value,))
    graph.output((value,))
    return torch.fx.GraphModule({}, graph)


def ops(module):
    return [node for node in module.graph.nodes if node.op == "call_function"]


def has_one(module, args):
    return any(node.target is SECOND for node in ops(module))


def makes_nan(module, args):
    before, after = (any(x.isnan().any() for x in xs) for xs in (args, module(*args)))
    return after and not before


def has_both(module, args):
    return {FIRST, SECOND} <= {node.target for node in ops(module)}


def has_both_connected(module, args):
    after_first = set()
    for node in ops(module):
        if node.target is FIRST or not after_first.isdisjoint(node.all_input_nodes):
            after_first.add(node)
    return any(node.target is SECOND for node in after_first)


# Name -> the predicate, the planted ops, and the targets for ops left and calls.
FAILURES = {
    "one op": (has_one, (None, SECOND), 1, 25),
    "the first NaN": (makes_nan, (None, aten.log.default), 1, 25),
    "two distant ops": (has_both, (FIRST, SECOND), 2, 100),
    "two distant ops, connected": (has_both_connected, (FIRST, SECOND), 2, 100),
}


class Stopped(Exception):
    pass


def with_torch(module, fails, args):
    """The ops left and the calls made."""
    calls, left = 0, len(ops(module))

    def counted(candidate, args):
        nonlocal calls, left
        if calls == TORCH_CALLS:
            raise Stopped
        calls += 1
        failed = fails(candidate, args)
        left = min(left, len(ops(candidate))) if failed else left
        return failed

    try:
        with contextlib.redirect_stderr(io.StringIO()):
            minifier(module, list(args), counted, dump_state=lambda *_: None)
    except Stopped:
        return left, f"stopped at {calls}"
    return left, calls


def row(name, length):
    fails, planted, most_ops, most_calls = FAILURES[name]
    args = (torch.tensor([-1.0, 2.0]),)
    result = ek.minify(chain(length, *planted), fails, args, progress=False)
    assert result.finished and fails(result.reduced, result.args)
    theirs = with_torch(chain(length, *planted), fails, args) if length <= 1000 else ("-", "-")
    met = verdict(result.ops <= most_ops and result.calls <= most_calls)
    target = f"{most_ops} in {most_calls}: {met}"
    return name, f"{length:,}", result.ops, result.calls, *theirs, target


def main():
    header = ("failure", "nodes", "ops left", "calls", "torch: ops left", "torch: calls", "target")
    rows = [row(name, 1000) for name in FAILURES]
    rows += [row(name, 10_000) for name in ("one op", "two distant ops, connected")]
    table("Minifying a failing graph", header, rows)
