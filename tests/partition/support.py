"""Running a partition's parts as a compiler would, and checking what they hold."""

import operator

import torch

import exportkit as ek
from exportkit._graph.walk import all_nodes


def compiled(part):
    """The part behind its contract, on copies: it shares no memory, and loses all strides."""
    module = ek.checked_module(part)

    def copy(value):
        is_tensor = isinstance(value, torch.Tensor)
        return value.clone(memory_format=torch.contiguous_format) if is_tensor else value

    return lambda *inputs: tuple(map(copy, module(*map(copy, inputs))))


def linked(result):
    return result.link(map(compiled, result.parts))


def calls(program):
    """The calls that `supported` is asked about, in bodies too."""
    nodes = all_nodes(program.graph_module)
    return [n for n in nodes if n.op == "call_function" and n.target is not operator.getitem]


def op_of(node):
    return node.target.__name__.partition(".")[0]


def all_but(*ops):
    return lambda node: op_of(node) not in ops


def ops_by_part(result):
    return [list(map(op_of, calls(part))) for part in result.parts]
