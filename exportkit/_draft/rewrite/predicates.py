"""Writing the test of an `if` or a `while` as a value that torch can trace."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from exportkit._draft import comparisons
from exportkit._draft.rewrite import flow
from exportkit._draft.rewrite.editor import NoRewriteError
from exportkit._draft.rewrite.sorts import Dependence, Sort, Sorts, is_scalar

TRUE, FALSE = "torch.ones((), dtype=torch.bool)", "torch.zeros((), dtype=torch.bool)"
_FAIL_IF_EMPTY = ("max", "min", "amax", "amin", "argmax", "argmin", "topk", "item")


def predicate(test: ast.expr, sorts: Sorts) -> ast.expr:
    """The truth of `test` as a bool tensor or a traced bool. It takes the truth of no tensor."""
    if any(isinstance(node, ast.NamedExpr) for node in ast.walk(test)):
        raise NoRewriteError("its test assigns a variable with `:=`")
    match test:
        case ast.Compare(_, [_, _, *_]):
            return predicate(ast.BoolOp(ast.And(), comparisons.links(test)), sorts)
        case ast.BoolOp(operator, [first, *others]):
            rest = ast.BoolOp(operator, others) if len(others) > 1 else others[0]
            return _joined(first, operator, rest, sorts)
        case ast.UnaryOp(ast.Not(), operand):
            return negation(predicate(operand, sorts), sorts)
        case ast.Call(ast.Name("bool"), [operand]):
            return predicate(operand, sorts)
    sort = sorts.of(test)
    if sort.is_tensor:
        truth = test if sort is Sort.BOOL_TENSOR else _filled("{}.bool()", test)
        return comparisons.as_tensor(test, sorts) or truth
    if sort is Sort.TRUTH:
        return test
    return _filled("bool({})" if sort is Sort.OTHER else "{} != 0", test)


def negation(truth: ast.expr, sorts: Sorts) -> ast.expr:
    """The opposite of a result of `predicate`."""
    match truth:
        case ast.UnaryOp(ast.Invert(), operand):
            return operand
        case ast.BoolOp(operator, parts):  # It may give a Python bool, and `~True` is true.
            opposite = ast.Or() if isinstance(operator, ast.And) else ast.And()
            return ast.BoolOp(opposite, [negation(part, sorts) for part in parts])
        case ast.Compare(left, [ast.Eq() | ast.NotEq() as operator], right):
            return ast.Compare(left, [ast.NotEq() if type(operator) is ast.Eq else ast.Eq()], right)
    return _filled("~{}" if sorts.of(truth).is_tensor else "torch.sym_not({})", truth)


def scalar_predicate(test: ast.expr, sorts: Sorts) -> str:
    """The truth of `test` as a bool tensor with no axes, which is what a loop needs."""
    truth = predicate(test, sorts)
    if not _is_tensor(truth, sorts) or isinstance(truth, ast.BoolOp):
        return ast.unparse(_as_tensor(truth, sorts))
    return ast.unparse(truth if _has_no_axes(truth, sorts) else _filled("{}.reshape(())", truth))


def _has_no_axes(node: ast.expr, sorts: Sorts) -> bool:
    match node:
        case ast.Compare(left, _, [right]) | ast.BinOp(left, _, right):
            return _has_no_axes(left, sorts) and _has_no_axes(right, sorts)
        case ast.Name(name) if sorts.of(node).is_tensor:
            values = list(flow.values_of(name, ast.walk(sorts.function)))
            return (bool(values) or name in sorts.traced) and all(
                is_scalar(v) or not sorts.of(v).is_tensor for v in values
            )
    return is_scalar(node) or not sorts.of(node).is_tensor


def _joined(first: ast.expr, operator: ast.boolop, rest: ast.expr, sorts: Sorts) -> ast.expr:
    left, right = predicate(first, sorts), predicate(rest, sorts)
    if sorts.dependence(first) is Dependence.NOTHING:
        return ast.BoolOp(operator, [left, right])
    is_and = isinstance(operator, ast.And)
    if _protects(first, rest, sorts):
        sides = [scalar_predicate(rest, sorts), FALSE if is_and else TRUE][:: 1 if is_and else -1]
        return _filled("torch.cond({}, lambda: {}, lambda: {})", left, *map(_parse, sides))
    if _is_tensor(left, sorts) or _is_tensor(right, sorts):
        # torch cannot combine a traced bool with a tensor.
        left, right = _as_tensor(left, sorts), _as_tensor(right, sorts)
    return ast.BinOp(left, ast.BitAnd() if is_and else ast.BitOr(), right)


def _protects(first: ast.expr, rest: ast.expr, sorts: Sorts) -> bool:
    """Whether `rest` may fail unless `first` decides that it runs, as in `n > 0 and x[n - 1]`."""
    if not flow.read([first]).isdisjoint(flow.read(_divisors(rest, sorts)) - {"torch"}):
        return True
    names = {node.attr for node in ast.walk(first) if isinstance(node, ast.Attribute)}
    if sorts.of(first).is_tensor and names.isdisjoint(("any", "all", "sum")):
        indices = (node.slice for node in ast.walk(rest) if isinstance(node, ast.Subscript))
        return not flow.read([first]).isdisjoint(flow.read(indices))
    may_fail = any(
        isinstance(node, ast.Subscript) or getattr(node, "attr", None) in _FAIL_IF_EMPTY
        for node in ast.walk(rest)
    )
    return may_fail and not flow.read([first]).isdisjoint(flow.read([rest]) - {"torch", "self"})


def _divisors(test: ast.expr, sorts: Sorts) -> Iterator[ast.expr]:
    """The parts of a test that may raise if they are 0. True division of tensors never does."""
    for node in ast.walk(test):
        match node:
            case ast.BinOp(_, ast.FloorDiv() | ast.Mod(), divisor):
                yield divisor
            case ast.BinOp(_, ast.Div(), divisor) if not sorts.of(node).is_tensor:
                yield divisor


def _is_tensor(truth: ast.expr, sorts: Sorts) -> bool:
    return sorts.of(truth).is_tensor


def _as_tensor(truth: ast.expr, sorts: Sorts) -> ast.expr:
    if isinstance(truth, ast.BoolOp):
        return _filled("torch.as_tensor({})", truth)
    is_tensor = _is_tensor(truth, sorts)
    return truth if is_tensor else _filled("torch.scalar_tensor({}, dtype=torch.bool)", truth)


def _filled(template: str, *parts: ast.expr) -> ast.expr:
    texts = (f"({ast.unparse(part)})" for part in parts)
    return _parse(template.format(*texts))


def _parse(text: str) -> ast.expr:
    return ast.parse(text, mode="eval").body
