"""Findings for branches and sizes that depend on the values in tensors."""

from __future__ import annotations

import ast
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import CodeType
from typing import Any

import sympy
import torch

from exportkit._debug.draft import comparisons
from exportkit._debug.draft.branches import as_cond
from exportkit._debug.draft.result import Finding
from exportkit._debug.draft.source import Statement, takes_truth
from exportkit._debug.draft.stack import Site
from exportkit._torch.real_values import SYMBOLIC, expression, python_source

Names = dict[sympy.Basic, str]


@dataclass(frozen=True)
class Origin:
    """The instruction that made a data-dependent symbol, and the axis it is the size of."""

    expr: sympy.Basic
    """The number that holds the symbol. For a bool it is `Eq(symbol, 1)`."""
    code: CodeType
    offset: int
    lineno: int
    axis: int | None

    def __str__(self) -> str:
        what = "value" if self.axis is None else f"size of axis {self.axis} of the tensor"
        return f"the {what} computed at {Path(self.code.co_filename).name}:{self.lineno}"


@dataclass(frozen=True)
class Assumption:
    condition: sympy.Basic
    site: Site
    names: Names
    """How the user's code can spell the parts of the condition."""
    tensors: frozenset[str]
    """The variables that held a tensor."""


def assumption(condition: sympy.Basic, site: Site, variables: Mapping[str, Any]) -> Assumption:
    on_the_line_first = sorted(variables, key=lambda name: name not in site.shapes)
    names: Names = {}
    for variable in filter(str.isidentifier, on_the_line_first):
        for text, value in _numbers(variable, variables[variable]):
            if isinstance(value, SYMBOLIC) and expression(value).free_symbols:
                names.setdefault(expression(value), text)
    tensors = frozenset(n for n, value in variables.items() if isinstance(value, torch.Tensor))
    return Assumption(condition, site, names, tensors)


def _numbers(text: str, value: Any, depth: int = 2) -> Iterator[tuple[str, Any]]:
    if isinstance(value, torch.Tensor) and not value.is_nested:
        yield from ((f"{text}.shape[{axis}]", size) for axis, size in enumerate(value.shape))
    elif isinstance(value, list | tuple) and depth:
        for index, item in enumerate(value):
            yield from _numbers(f"{text}[{index}]", item, depth - 1)
    else:
        yield text, value


def finding(assumptions: Sequence[Assumption], origins: Mapping[sympy.Symbol, Origin]) -> Finding:
    """The one finding for all that was assumed in a statement."""
    site = assumptions[0].site
    statement = site.statement()
    rewrite = _Rewrite(statement, site.code, origins)
    # One run of a line may assume several things; each is a series over the runs.
    series: dict[Any, list[_Check]] = {}
    is_loop = statement and isinstance(statement.node, ast.While)  # Its test is compiled twice.
    for each in _strongest(assumptions):
        key = (is_loop or each.site.offset, each.site.path)
        series.setdefault(key, []).append(rewrite.check(each))
    checks = list(dict.fromkeys(itertools.chain(*series.values())))
    varies = any(len(set(each)) > 1 for each in series.values())

    meanings = list(dict.fromkeys(f"`{check.meaning}`" for check in checks))
    shown = meanings[:3] + [f"{len(meanings) - 3} more"] * (len(meanings) > 3)
    message = "This line depends on the values in a tensor. The draft assumes " + (
        f"what each run gave on the example: {', '.join(shown)}."
        if varies
        else f"{' and '.join(shown)}, as on the example."
    )
    options = (
        [] if varies or any(map(_fixes_a_float, assumptions)) else [_check_fix(checks, rewrite)]
    )
    options += [_rewrite_fix(statement, assumptions)]
    count = max(map(len, series.values()))
    return site.finding("data_dependent", message, "\n\n".join(options), count)


def _strongest(assumptions: Sequence[Assumption]) -> list[Assumption]:
    """Leave out `n != 0` when the same instruction goes on to assume `n == 4`."""

    def subject(assumed: Assumption) -> tuple[int, frozenset[sympy.Symbol]]:
        return assumed.site.offset, frozenset(assumed.condition.free_symbols)

    fixed = {subject(a): a for a in assumptions if _is_fixed_symbol(a.condition)}
    return [a for a in assumptions if fixed.get(subject(a), a) is a]


def _is_fixed_symbol(condition: sympy.Basic) -> bool:
    return isinstance(condition, sympy.Eq) and condition.lhs.is_Symbol and condition.rhs.is_number


def _fixes_a_float(assumed: Assumption) -> bool:
    """No model promises that a float it computes is always the same."""
    is_float = any(not symbol.is_integer for symbol in assumed.condition.free_symbols)
    return is_float and isinstance(assumed.condition, sympy.Eq)


@dataclass(frozen=True)
class _Check:
    code: str
    meaning: str
    """The condition without the variables that the fix brings in."""
    unnamed: tuple[Origin | None, ...]
    """Where the values come from that `code` has no variable for."""


class _Rewrite:
    """Gives a variable to each value that a statement computes and tests in one go."""

    def __init__(
        self, statement: Statement | None, code: CodeType, origins: Mapping[sympy.Symbol, Origin]
    ) -> None:
        self.statement = statement
        self.code = code
        self.origins = origins
        self.variables: dict[ast.expr, tuple[str, ast.expr]] = {}

    def check(self, assumed: Assumption) -> _Check:
        names, meanings, unnamed = dict(assumed.names), dict(assumed.names), []
        for symbol in sorted(_unnamed(assumed.condition, names), key=str):
            origin = self.origins.get(symbol)
            found = self._value(origin) if origin else None
            if origin and found:
                name, value = self.variables.setdefault(found[0], (self._new_name(), found[1]))
                suffix = "" if origin.axis is None else f".shape[{origin.axis}]"
                name, meaning = name + suffix, ast.unparse(value) + suffix
            else:
                unnamed.append(origin)
                name = "value" if len(unnamed) == 1 else f"value_{len(unnamed)}"
                meaning = f"<{origin}>" if origin else "<a value>"
            part = origin.expr if origin else symbol
            names[part], meanings[part] = name, meaning
        code, meaning = (python_source(assumed.condition, each) for each in (names, meanings))
        return _Check(code, meaning.replace("torch.sym_not(", "not ("), tuple(unnamed))

    def _new_name(self) -> str:
        taken = {*self.code.co_varnames, *self.code.co_names, *self.code.co_freevars}
        taken |= {*self.code.co_cellvars, *(name for name, _ in self.variables.values())}
        candidates = itertools.chain(["value"], (f"value_{n}" for n in itertools.count(2)))
        return next(name for name in candidates if name not in taken)

    def _value(self, origin: Origin) -> tuple[ast.expr, ast.expr] | None:
        """The part of the statement to replace, and what to assign in its place."""
        if self.statement is None or origin.code is not self.code:
            return None
        if tested := self.statement.tested_at(origin.offset):
            return tested, _truth(tested)
        node = self.statement.computed_at(origin.offset)
        if node is None:
            return None
        if tensor := comparisons.as_tensor(node):
            return node, _method(tensor, "item")
        match node:
            case ast.Call(ast.Name("bool"), [operand]):
                return node, _truth(operand)
            case ast.Call(ast.Name("int" | "float" | "range"), [operand]):
                return operand, _method(operand, "item")
            case ast.Call(ast.Attribute(_, "item")):
                return node, node
            case ast.Subscript(_, index) if origin.axis is None and _is_lone(index):
                return index, _method(index, "item")
        return None if origin.axis is None else (node, node)


def _unnamed(expr: sympy.Basic, names: Names) -> set[sympy.Symbol]:
    if expr in names or (isinstance(expr, sympy.Ne) and expr.negated in names):
        return set()
    return {expr} if expr.is_Symbol else set().union(*(_unnamed(a, names) for a in expr.args))


def _is_lone(index: ast.expr) -> bool:
    return not isinstance(index, ast.Tuple | ast.Slice)


def _method(owner: ast.expr, name: str) -> ast.expr:
    return ast.Call(ast.Attribute(owner, name), [], [])


def _truth(tensor: ast.expr) -> ast.expr:
    match tensor:
        case ast.Compare() | ast.Call(ast.Attribute(_, "any" | "all")):
            return _method(tensor, "item")
    return _method(_method(tensor, "bool"), "item")


def _check_fix(checks: Sequence[_Check], rewrite: _Rewrite) -> str:
    lines = [f"{name} = {ast.unparse(value)}" for name, value in rewrite.variables.values()]
    lines += [f"torch._check({check.code})" for check in checks]
    statement = rewrite.statement
    origins = [origin for check in checks for origin in check.unnamed]
    if origins:
        how = (
            f"put {origins[0] or 'the value'}\n# in a variable, `value`, and before it is used add"
        )
    elif statement is None:
        is_inline = rewrite.code.co_name.startswith("<")
        how = "spell this out as statements, and add" if is_inline else "insert above this line"
    elif statement.is_elif or not rewrite.variables:
        how = "insert above " + (
            "the `if` of this `elif`" if statement.is_elif else f"line {statement.node.lineno}"
        )
    else:
        how = f"replace {_lines(statement.node.lineno, statement.last_line_of_head)} with"
    if statement and rewrite.variables:
        names = {node: ast.Name(name) for node, (name, _) in rewrite.variables.items()}
        lines += ["# and write the `elif` as:"] * statement.is_elif + [statement.head_with(names)]
    return "\n".join([f"# If this holds for every input, {how}:", *lines])


def _rewrite_fix(statement: Statement | None, assumptions: Sequence[Assumption]) -> str:
    """How to make a program that takes all inputs."""
    is_branch = all(_is_branch(each.site, statement) for each in assumptions)
    match statement and statement.node:
        case ast.For():
            return _FOR_ADVICE
        case ast.While() if is_branch:
            return _WHILE_ADVICE
    if statement and is_branch and (cond := as_cond(statement, assumptions[0].tensors)):
        lines = _lines(statement.node.lineno, cond[0])
        return f"# To keep both branches, replace {lines} with:\n{cond[1]}"
    return _BRANCH_ADVICE if is_branch else _NUMBER_ADVICE


def _is_branch(site: Site, statement: Statement | None) -> bool:
    """Whether Python asked for a truth value, not for a number."""
    match statement and statement.computed_at(site.offset):
        case ast.Call(ast.Name("bool") | ast.Attribute(_, "equal" | "allclose")):
            return True
    return takes_truth(site.code, site.offset)


def _lines(first: int, last: int) -> str:
    return f"line {first}" if first == last else f"lines {first}-{last}"


_BRANCH_ADVICE = (
    "# To keep both branches, move each into a function that returns new tensors, and call\n"
    "# torch.cond(test, if_true, if_false). If one only saves work, remove the test."
)
_WHILE_ADVICE = (
    "# To let the number of turns vary, move the test and the body into functions of the\n"
    "# tensors that change, and call torch.while_loop(test, body, tensors)."
)
_FOR_ADVICE = (
    "# Export unrolls a Python loop, so its length cannot vary. Loop over every candidate, such\n"
    "# as all the experts, and let those with no work get empty tensors; or use tensor ops."
)
_NUMBER_ADVICE = (
    "# To let the value vary, keep it a tensor, or use .item() and .shape[0] only in arithmetic\n"
    "# and as sizes. int(), float(), len(), range() and indexing a list each need one fixed value."
)
