"""Graphs with planted failures, and a predicate that inspects all that it is shown."""

import operator

import torch
from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule

import exportkit as ek
from tests.support.programs import assert_sound, module_of

aten = torch.ops.aten


def export(forward, *args, dynamic_shapes=None, **attributes):
    model = module_of(forward, **attributes)
    return torch.export.export(model, args, dynamic_shapes=dynamic_shapes)


def runnable(candidate):
    return candidate.module() if isinstance(candidate, ExportedProgram) else candidate


def calls_in(candidate):
    """The calls of a candidate and of its bodies, without `getitem`s."""
    root = candidate.graph_module if isinstance(candidate, ExportedProgram) else candidate
    graphs = [module.graph for module in root.modules() if isinstance(module, GraphModule)]
    nodes = [node for graph in graphs for node in graph.nodes if node.op.startswith("call_")]
    return [node for node in nodes if node.target is not operator.getitem]


def name_of(node):
    return getattr(node.target, "__name__", str(node.target)).partition(".")[0]


def ops_in(candidate):
    return [name_of(node) for node in calls_in(candidate)]


def has(*names):
    return lambda candidate, args: set(names) <= set(ops_in(candidate))


def feeds(first, second):
    """Whether some `second` is computed from some `first`."""

    def fails(candidate, args):
        reached = set()
        for node in candidate.graph.nodes:
            if not reached.isdisjoint(node.all_input_nodes):
                if name_of(node) == second:
                    return True
                reached.add(node)
            elif node.op != "placeholder" and name_of(node) == first:
                reached.add(node)
        return False

    return fails


def has_nan(candidate, args):
    outputs = runnable(candidate)(*args)
    return any(isinstance(out, torch.Tensor) and out.isnan().any() for out in outputs)


def chain(length, planted):
    """`length` ops in a row, with the given op at each planted position."""
    graph = Graph()
    value = graph.placeholder("x")
    for position in range(length):
        op = planted.get(position, (aten.tanh.default, aten.cos.default)[position % 2])
        value = graph.call_function(op, (value,))
    graph.output((value,))
    return GraphModule({}, graph)


def minify(subject, fails, args=None, *, runs=True, **options):
    """`ek.minify`, asserting what holds for every candidate and every result."""
    seen = set()

    def watched(candidate, args):
        assert isinstance(candidate, ExportedProgram) == isinstance(subject, ExportedProgram)
        candidate.graph.lint()
        key = str(candidate), repr([getattr(arg, "tolist", arg.__repr__)() for arg in args])
        assert key not in seen
        seen.add(key)
        if runs:
            own = [a.clone() if isinstance(a, torch.Tensor) else a for a in args]
            assert isinstance(runnable(candidate)(*own), tuple)
        return fails(candidate, args)

    result = ek.minify(subject, watched, args, progress=False, **options)
    assert result.calls == len(seen)
    assert result.ops == len(calls_in(result.reduced))
    if isinstance(subject, ExportedProgram) and runs:
        assert_sound(result.reduced)
    own = tuple(a.clone() if isinstance(a, torch.Tensor) else a for a in result.args)
    assert fails(result.reduced, own)
    return result
