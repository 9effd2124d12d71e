"""Programs in which torch has left a node out of the `users` of its input."""

import torch

import exportkit as ek
from tests.support.programs import assert_same

X = torch.arange(6.0).view(2, 3)


class WritesBetweenBlocks(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.total = torch.nn.Buffer(torch.zeros(6))

    def forward(self, x):
        with torch.no_grad():
            x = x.sin()
        rows = self.total.view(2, 3)
        rows[0].add_(1)
        with torch.no_grad():
            return x * rows


def exported():
    return torch.export.export(WritesBetweenBlocks(), (X,))


def view_in(program):
    return next(node for node in program.graph.nodes if node.name == "view")


def test_the_write_is_seen():
    assert ek.named_state(exported())["total"].mutated


def test_export_lists_every_user():
    nodes = ek.export(WritesBetweenBlocks(), (X,)).graph.nodes
    assert all(node in source.users for node in nodes for source in node.all_input_nodes)


def test_every_use_is_replaced():
    program = exported()
    view = view_in(program)
    with program.graph.inserting_after(view):
        twin = program.graph.node_copy(view)
    ek.replace_node_(view, twin)
    assert not any(view in node.all_input_nodes for node in program.graph.nodes)


def test_a_partition_runs_each_user_after_its_input():
    class Model(torch.nn.Module):
        def forward(self, x):
            with torch.no_grad():
                x = x.sin()
            x = x + 1
            x[0].add_(1)
            with torch.no_grad():
                return x.cos()

    program = torch.export.export(Model(), (X,))
    result = ek.partition(program, lambda node: node.name != "select")
    assert_same(result.program.module()(X), Model()(X))
