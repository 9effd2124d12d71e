"""From the dims of a contract to the symbols in which a graph records its sizes."""

from __future__ import annotations

from collections.abc import Iterable

import sympy
import torch
from torch.fx import Node

from exportkit._contract.plan import Plan
from exportkit._contract.spec import sizes_of
from exportkit._symbolic.expressions import evaluate
from exportkit._symbolic.parse import parse
from exportkit._symbolic.search import Sizes
from exportkit._symbolic.solve import candidate, solve
from exportkit._torch.shapes.symbols import expression


def symbol_values(plan: Plan, inputs: Iterable[Node], dims: Sizes) -> dict[str, int]:
    """The value of each of torch's symbols, by name, in a call that has these dims.

    Args:
        inputs: The placeholders of the user inputs, in the order of `plan.inputs`.
    """
    sizes = {}
    for path, node in zip(plan.inputs, inputs, strict=True):
        for axis, own in sizes_of(plan.leaves[path]):
            size = node.meta.get("val") if axis is None else node.meta["val"].shape[axis]
            if isinstance(size, torch.SymInt):
                sizes[expression(size)] = int(evaluate(own, dims))
    known = {expr.name: size for expr, size in sizes.items() if expr.is_Symbol}
    for expr, size in sizes.items():  # A symbol may occur only in a size such as `2*n`.
        match [symbol.name for symbol in expr.free_symbols if symbol.name not in known]:
            case [name] if (solution := solve(parse(sympy.srepr(expr)), name)) is not None:
                known[name] = candidate(solution, size, known)
    return known
