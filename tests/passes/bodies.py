"""Looking at the calls and bodies that deduplication makes."""

import torch

from exportkit._graph.walk import all_nodes

SIZE = 3
INVOKE = torch.ops.higher_order.invoke_subgraph


def count_ops(module):
    return sum(node.op == "call_function" for node in all_nodes(module))


def calls_in(program):
    return program.graph.find_nodes(op="call_function", target=INVOKE)


def body_of(call):
    return getattr(call.graph.owning_module, call.args[0].target)


def ops_of(module):
    """The short name of each op in the module's own graph."""
    calls = (node for node in module.graph.nodes if node.op == "call_function")
    return [node.target.__name__.partition(".")[0] for node in calls]
