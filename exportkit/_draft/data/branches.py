"""Rewriting a Python branch as `torch.cond`."""

from __future__ import annotations

import ast
import textwrap
from collections.abc import Mapping, Sequence

from exportkit._draft import comparisons
from exportkit._draft.source import Statement, replaced

_MAY_ALIAS = {
    *("bfloat16", "bool", "double", "float", "half", "int", "long", "to", "type", "type_as"),
    *("contiguous", "cpu", "cuda", "detach", "expand", "expand_as", "flatten", "movedim", "narrow"),
    *("permute", "reshape", "reshape_as", "select", "squeeze", "t", "transpose", "unflatten"),
    *("unsqueeze", "view", "view_as"),
}


def as_cond(statement: Statement, variables: Mapping[str, bool]) -> tuple[int, str] | None:
    """The last line to replace, and the code to put there, if the branch is plain enough.

    `variables` tells for each that is set before the statement runs whether it holds a tensor.
    """
    node = statement.node
    if isinstance(node, ast.If):
        if statement.is_elif or not _is_plain(node.test):
            return None
        return _statement_as_cond(node, statement.following, variables)
    choices = [e for e in statement.expressions() if isinstance(e, ast.IfExp)]
    if len(choices) != 1 or not (_is_computed(choices[0].body) and _is_computed(choices[0].orelse)):
        return None
    (choice,) = choices
    if not _is_plain(choice.test):
        return None
    sides = [f"lambda: {ast.unparse(_fresh(side))}" for side in (choice.body, choice.orelse)]
    call = ast.parse(f"torch.cond({_arguments(choice.test, *sides)})", mode="eval")
    return statement.last_line_of_head, statement.head_with({choice: call.body})


def _statement_as_cond(
    node: ast.If, following: Sequence[ast.stmt], variables: Mapping[str, bool]
) -> tuple[int, str] | None:
    returns = isinstance(node.body[-1], ast.Return)
    blocks = [node.body, node.orelse or (list(following) if returns else [])]
    if not all(_is_straight(block, returns) for block in blocks):
        return None
    first, second = map(_assigned, blocks)
    operands = [name for name in dict.fromkeys(first + second) if name in variables]
    if not all(variables[name] for name in operands):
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


def _is_plain(test: ast.expr, alone: bool = True) -> bool:
    """Whether `&` and `|` can join the parts of a test: each is a bool, and shields no other."""
    match test:
        case ast.BoolOp(_, parts):
            return all(_is_plain(part, alone=False) for part in parts)
        case ast.UnaryOp(ast.Not(), operand):
            return _is_plain(operand, alone)
        case ast.Compare(_, [ast.Is() | ast.IsNot() | ast.In() | ast.NotIn()]):
            return alone
        case ast.Compare(_, operators):
            return len(operators) == 1
        case ast.Call(ast.Attribute(_, "any" | "all" | "equal" | "allclose")):
            return True
    return alone


def _is_straight(block: Sequence[ast.stmt], returns: bool) -> bool:
    """Whether a block only assigns variables, and then returns if `returns`."""
    if returns:
        if not (block and isinstance(block[-1], ast.Return) and _is_computed(block[-1].value)):
            return False
        block = block[:-1]
    return all(_target(line) for line in block)


def _is_computed(value: ast.expr | None) -> bool:
    """False for what is plainly no tensor, or changes one in place."""
    return not (value is None or isinstance(value, ast.Constant) or _writes(value))


def _writes(value: ast.expr) -> bool:
    return any(isinstance(n, ast.Attribute) and n.attr.endswith("_") for n in ast.walk(value))


def _target(line: ast.stmt) -> str | None:
    match line:
        case ast.Assign([ast.Name(name)], value) if _is_computed(value):
            return name
        case ast.AugAssign(ast.Name(name), _, value) if not _writes(value):
            return name
    return None


def _assigned(block: Sequence[ast.stmt]) -> list[str]:
    return [name for name in map(_target, block) if name]


def _body(block: Sequence[ast.stmt], results: Sequence[str]) -> str:
    """A branch of `cond` may neither change its operands nor return them."""
    lines = []
    for line in block:
        match line:
            case ast.AugAssign(target, operator, value):
                lines.append(f"{_target(line)} = {ast.unparse(ast.BinOp(target, operator, value))}")
            case ast.Assign(value=ast.expr() as value) | ast.Return(ast.expr() as value):
                lines.append(ast.unparse(replaced(line, {value: _fresh(value)})))
    if results:
        assigned = _assigned(block)
        lines.append("return " + ", ".join(n if n in assigned else f"{n}.clone()" for n in results))
    return "\n".join(lines)


def _fresh(value: ast.expr) -> ast.expr:
    if isinstance(value, ast.Tuple):
        return ast.Tuple([_fresh(part) for part in value.elts], ast.Load())
    is_view = isinstance(value, ast.Call) and getattr(value.func, "attr", None) in _MAY_ALIAS
    if is_view or isinstance(value, ast.Name | ast.Attribute | ast.Subscript):
        return ast.Call(ast.Attribute(value, "clone"), [], [])
    return value


def _arguments(test: ast.expr, if_true: str, if_false: str) -> str:
    if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        return _arguments(test.operand, if_false, if_true)
    return f"{_predicate(test)}, {if_true}, {if_false}"


def _predicate(test: ast.expr) -> str:
    """The test without the operators that make Python ask for its truth."""
    match test:
        case ast.BoolOp(operator, parts):
            joiner = " & " if isinstance(operator, ast.And) else " | "
            return joiner.join(f"({_predicate(part)})" for part in parts)
        case ast.UnaryOp(ast.Not(), operand):
            return f"torch.as_tensor({_predicate(operand)}).logical_not()"
        case ast.Call(ast.Name("bool"), [operand]):
            return _predicate(operand)
    return ast.unparse(comparisons.as_tensor(test) or test)
