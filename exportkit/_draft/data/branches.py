"""Rewriting a Python branch as `torch.cond`."""

from __future__ import annotations

import ast
import textwrap
from collections.abc import Mapping, Sequence

from exportkit._draft import comparisons
from exportkit._draft.source import Statement, replaced

# Tensor methods that may return their input or a view of it, which a branch may not return.
_MAY_ALIAS = {
    *("bfloat16", "bool", "double", "float", "half", "int", "long", "to", "type", "type_as"),
    *("contiguous", "cpu", "cuda", "detach", "expand", "expand_as", "flatten", "movedim", "narrow"),
    *("permute", "reshape", "reshape_as", "select", "squeeze", "t", "transpose", "unflatten"),
    *("unsqueeze", "view", "view_as"),
}


def as_cond(statement: Statement, is_tensor: Mapping[str, bool]) -> tuple[int, str] | None:
    """Rewrite an `if` statement or a conditional expression, or give None if that is not safe.

    Args:
        statement: The statement that branches.
        is_tensor: For each variable that is set before it runs, whether that holds a tensor.

    Returns:
        The number of the last line to replace, and the code to put in the place of those lines.
    """
    node = statement.node
    if isinstance(node, ast.If):
        if statement.is_elif or not _can_be_predicate(node.test):
            return None
        return _statement_as_cond(node, statement.following, is_tensor)
    choices = [e for e in statement.expressions() if isinstance(e, ast.IfExp)]
    if len(choices) != 1 or not (
        _may_be_result(choices[0].body) and _may_be_result(choices[0].orelse)
    ):
        return None
    (choice,) = choices
    if not _can_be_predicate(choice.test):
        return None
    sides = [f"lambda: {ast.unparse(_unaliased(side))}" for side in (choice.body, choice.orelse)]
    call = ast.parse(f"torch.cond({_arguments(choice.test, *sides)})", mode="eval")
    return statement.last_line_of_head, statement.head_with({choice: call.body})


def _statement_as_cond(
    node: ast.If, following: Sequence[ast.stmt], is_tensor: Mapping[str, bool]
) -> tuple[int, str] | None:
    returns = isinstance(node.body[-1], ast.Return)
    blocks = [node.body, node.orelse or (list(following) if returns else [])]
    if not all(_only_assigns(block, returns) for block in blocks):
        return None
    first, second = map(_assigned, blocks)
    operands = [name for name in dict.fromkeys(first + second) if name in is_tensor]
    if not all(is_tensor[name] for name in operands):
        return None
    results = [] if returns else [*operands, *(n for n in first if n in second)]
    results = list(dict.fromkeys(results))
    if not returns and not results:
        return None
    functions = [
        f"def {name}({', '.join(operands)}):\n" + textwrap.indent(_body(block, results), "    ")
        for name, block in zip(("if_true", "if_false"), blocks, strict=True)
    ]
    passed = f", ({', '.join(operands)},)" if operands else ""
    call = f"torch.cond({_arguments(node.test, 'if_true', 'if_false')}{passed})"
    use = f"return {call}" if returns else f"{', '.join(results)} = {call}"
    last = (blocks[1] or blocks[0])[-1]
    return last.end_lineno or last.lineno, "\n".join([*functions, use])


def _can_be_predicate(test: ast.expr, is_whole: bool = True) -> bool:
    """Whether a test means the same with `&` and `|` in the place of `and` and `or`.

    Each part must then be a bool, and no part may be there to keep another from running, as
    `mask is not None` is. `is_whole` is false for a part.
    """
    match test:
        case ast.BoolOp(_, parts):
            return all(_can_be_predicate(part, is_whole=False) for part in parts)
        case ast.UnaryOp(ast.Not(), operand):
            return _can_be_predicate(operand, is_whole)
        case ast.Compare(_, [ast.Is() | ast.IsNot() | ast.In() | ast.NotIn()]):
            return is_whole
        case ast.Compare(_, operators):
            return len(operators) == 1
        case ast.Call(ast.Attribute(_, "any" | "all" | "equal" | "allclose")):
            return True
    return is_whole


def _only_assigns(block: Sequence[ast.stmt], returns: bool) -> bool:
    """Whether a block only assigns is_tensor, and then returns if `returns`."""
    if returns:
        if not (block and isinstance(block[-1], ast.Return) and _may_be_result(block[-1].value)):
            return False
        block = block[:-1]
    return all(_target(line) for line in block)


def _may_be_result(value: ast.expr | None) -> bool:
    """Whether a branch may compute this. It may not give a constant, or write in place."""
    return not (value is None or isinstance(value, ast.Constant) or _writes(value))


def _writes(value: ast.expr) -> bool:
    return any(isinstance(n, ast.Attribute) and n.attr.endswith("_") for n in ast.walk(value))


def _target(line: ast.stmt) -> str | None:
    """The variable that a line assigns, or None if the line cannot move into a branch."""
    match line:
        case ast.Assign([ast.Name(name)], value) if _may_be_result(value):
            return name
        case ast.AugAssign(ast.Name(name), _, value) if not _writes(value):
            return name
    return None


def _assigned(block: Sequence[ast.stmt]) -> list[str]:
    return [name for name in map(_target, block) if name]


def _body(block: Sequence[ast.stmt], results: Sequence[str]) -> str:
    """The source of one branch. `torch.cond` lets it neither change nor return its operands."""
    lines = []
    for line in block:
        match line:
            case ast.AugAssign(target, operator, value):
                lines.append(f"{_target(line)} = {ast.unparse(ast.BinOp(target, operator, value))}")
            case ast.Assign(value=ast.expr() as value) | ast.Return(ast.expr() as value):
                lines.append(ast.unparse(replaced(line, {value: _unaliased(value)})))
    if results:
        assigned = _assigned(block)
        lines.append("return " + ", ".join(n if n in assigned else f"{n}.clone()" for n in results))
    return "\n".join(lines)


def _unaliased(value: ast.expr) -> ast.expr:
    """The expression, with `.clone()` added if it may give a tensor that exists already."""
    if isinstance(value, ast.Tuple):
        return ast.Tuple([_unaliased(part) for part in value.elts], ast.Load())
    is_view = isinstance(value, ast.Call) and getattr(value.func, "attr", None) in _MAY_ALIAS
    if is_view or isinstance(value, ast.Name | ast.Attribute | ast.Subscript):
        return ast.Call(ast.Attribute(value, "clone"), [], [])
    return value


def _arguments(test: ast.expr, if_true: str, if_false: str) -> str:
    if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        return _arguments(test.operand, if_false, if_true)
    return f"{_predicate(test)}, {if_true}, {if_false}"


def _predicate(test: ast.expr) -> str:
    """The source of a test, with tensor ops in the place of `and`, `or`, `not` and `bool`."""
    match test:
        case ast.BoolOp(operator, parts):
            joiner = " & " if isinstance(operator, ast.And) else " | "
            return joiner.join(f"({_predicate(part)})" for part in parts)
        case ast.UnaryOp(ast.Not(), operand):
            return f"torch.as_tensor({_predicate(operand)}).logical_not()"
        case ast.Call(ast.Name("bool"), [operand]):
            return _predicate(operand)
    return ast.unparse(comparisons.as_tensor(test) or test)
