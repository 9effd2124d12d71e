"""Upgrading a checked module that exportkit's first release pickled.

That release kept the weights in plain `nn.Module`s without records. It left the graph to fx, which
pickles source code and traces that code again to load it.
"""

from __future__ import annotations

import warnings
from collections.abc import Sequence

import torch
from torch import fx, nn

from exportkit._graph.walk import attribute_of, placeholders
from exportkit._runtime.layers import Holder, Layer, qualified_name
from exportkit._runtime.records import make_records
from exportkit._torch.modules import own_tensors


def upgrade_layers_(root: Holder, graph: fx.Graph, state_names: Sequence[str]) -> None:
    """Turn the plain submodules into `Layer`s, and give them the records that the graph allows."""
    modules = dict(root.named_modules())
    weights = {
        qualified_name(path, key): tensor
        for path, module in modules.items()
        for key, tensor in own_tensors(module).items()
    }
    names = dict(zip(placeholders(graph), state_names, strict=False))
    records = make_records(graph, names, layers=modules, weights=weights, constants=())
    for path, module in modules.items():
        if path and type(module) is nn.Module:
            module.__class__ = Layer
        if isinstance(module, Holder):
            module._exportkit_path, module._exportkit_records = path, records


def upgrade_graph_(module: fx.GraphModule) -> None:
    """Undo what can be undone of fx's second trace, and warn if it may have changed results."""
    graph = module.graph
    # The trace ran each op without inputs, such as `torch.zeros`, and kept the result.
    folded = [n for n in graph.find_nodes(op="get_attr") if torch.is_tensor(attribute_of(n))]
    if folded or any(node.op == "call_module" for node in graph.nodes):
        warnings.warn(
            "this checked module was pickled by exportkit's first release, whose pickles lose "
            "autocast and no_grad blocks and fix the result of torch.rand and the like; make it "
            "again from its program",
            stacklevel=2,
        )
    for node in graph.nodes:
        node.meta.clear()  # It may name classes that cannot be pickled.
    for node in folded:  # The graph may write to the tensor, so each call needs a new one.
        with graph.inserting_after(node):
            fresh = graph.call_function(torch.ops.aten.clone.default, (node,))
        node.replace_all_uses_with(fresh, delete_user_cb=lambda user, new=fresh: user is not new)
    module.recompile()
