"""Tests that turn tensors into a Python bool, such as `torch.equal`, as traceable tensor ops."""

from __future__ import annotations

import ast
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from exportkit._draft.rewrite.sorts import Sorts


class TraceableComparisons(TorchFunctionMode):
    """Runs `equal` and `allclose` as the truth of a tensor, which a draft can assume and assert."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            func = _REPLACEMENTS.get(func, func)
        return func(*args, **(kwargs or {}))


def _equal(input: torch.Tensor, other: torch.Tensor) -> bool:
    return input.shape == other.shape and bool(torch.eq(input, other).all())


def _allclose(*args: Any, **kwargs: Any) -> bool:
    return bool(torch.isclose(*args, **kwargs).all())


_REPLACEMENTS: dict[Any, Callable[..., bool]] = {
    torch.equal: _equal,
    torch.Tensor.equal: _equal,
    torch.allclose: _allclose,
    torch.Tensor.allclose: _allclose,
}


def as_tensor(node: ast.expr | None, sorts: Sorts) -> ast.expr | None:
    """If `node` is such a test, an expression that gives the same answer as a tensor."""
    match node:
        case ast.Compare(item, [ast.In() | ast.NotIn() as operator], [owner]):
            test, name = (ast.Eq(), "any") if isinstance(operator, ast.In) else (ast.NotEq(), "all")
            if sorts.of(item).is_tensor and not sorts.of(owner).is_tensor:  # `token in (1, 2)`
                device = ast.keyword("device", ast.Attribute(item, "device"))
                owner = ast.Call(ast.Attribute(ast.Name("torch"), "as_tensor"), [owner], [device])
            return ast.Call(ast.Attribute(ast.Compare(owner, [test], [item]), name), [], [])
        case ast.Call(ast.Attribute(owner, "is_nonzero"), []):
            return ast.Call(ast.Attribute(owner, "bool"), [], [])
        case ast.Call(ast.Attribute(owner, "equal" | "allclose" as name), args, keywords):
            function = ast.Attribute(owner, "eq" if name == "equal" else "isclose")
            return ast.Call(ast.Attribute(ast.Call(function, args, keywords), "all"), [], [])
    return None


def links(chain: ast.Compare) -> list[ast.expr]:
    """The comparisons that make up a chain: `0 < x` and `x < 5` for `0 < x < 5`."""
    triples = zip([chain.left, *chain.comparators], chain.ops, chain.comparators, strict=False)
    return [ast.Compare(left, [operator], [right]) for left, operator, right in triples]
