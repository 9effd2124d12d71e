"""Reading the types that nodes record in `meta["val"]`, and holding them to real values."""

import operator
import re

import torch
from torch import fx


def sizes_of(value):
    if isinstance(value, torch.Tensor):
        return [] if value.is_nested else list(value.shape)
    return [value] if isinstance(value, int | torch.SymInt) else []


def type_text(value):
    """A value's type, in which all sizes that depend on data are alike."""
    sizes = re.sub(r"\bu\d+", "u", str(sizes_of(value)))
    return f"{value.dtype} {value.device} {sizes}" if isinstance(value, torch.Tensor) else sizes


def _is_statistic(node):
    """torch records float32 for the statistics of a low-precision batch norm, whatever they are."""
    picks_later_result = node.target is operator.getitem and node.args[1] != 0
    return picks_later_result and "batch_norm" in str(node.args[0].target)


class TypeChecker(fx.Interpreter):
    """Runs a graph, and asserts that each value has the dtype and sizes that its node records."""

    def __init__(self, module):
        super().__init__(module)
        self.symbols = {}
        # An op such as `t_` changes the recorded value of the node that it is applied to, too.
        tags = (getattr(node.target, "tags", ()) for node in module.graph.nodes)
        self.reshapes_in_place = any(torch.Tag.inplace_view in each for each in tags)

    def run_node(self, node):
        result = super().run_node(node)
        recorded = node.meta.get("val")
        if isinstance(recorded, torch.Tensor) and not _is_statistic(node):
            assert result.dtype == recorded.dtype, f"{node} is {result.dtype}"
        if isinstance(recorded, torch.Tensor | torch.SymInt) and not self.reshapes_in_place:
            actual = sizes_of(result)
            assert len(actual) == len(sizes_of(recorded)), f"{node} has the sizes {actual}"
            assert all(map(self._fits, sizes_of(recorded), actual)), f"{node} has sizes {actual}"
        return result

    def _fits(self, recorded, actual):
        if isinstance(recorded, int):
            return recorded == actual
        expression = recorded.node.expr
        if expression.is_Symbol:
            return self.symbols.setdefault(expression, actual) == actual
        known = expression.free_symbols <= self.symbols.keys()
        return not known or expression.subs(self.symbols) == actual
