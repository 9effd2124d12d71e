"""Findings for branches and sizes that depend on the values in tensors."""

from __future__ import annotations

import ast
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import sympy

from exportkit._draft import comparisons
from exportkit._draft.data.assumptions import Assumption, Origin
from exportkit._draft.data.branches import as_cond
from exportkit._draft.data.checks import Check, CheckWriter
from exportkit._draft.result import Finding
from exportkit._draft.source import Statement, line_range, takes_truth
from exportkit._draft.stack import CodePlace


def finding(assumptions: Sequence[Assumption], origins: Mapping[sympy.Symbol, Origin]) -> Finding:
    """The one finding for all that was assumed in a statement."""
    site = assumptions[0].site
    statement = site.statement()
    writer = CheckWriter(statement, site.code, origins)
    # One run of a line may assume several things; each is a series over the runs.
    series: dict[Any, list[Check]] = {}
    is_loop = statement and isinstance(statement.node, ast.While)  # Its test is compiled twice.
    for each in _strongest(assumptions):
        key = (is_loop or each.site.offset, each.site.path)
        series.setdefault(key, []).append(writer.check(each))
    checks = list(dict.fromkeys(itertools.chain(*series.values())))
    varies = any(len(set(each)) > 1 for each in series.values())

    meanings = list(dict.fromkeys(f"`{check.meaning}`" for check in checks))
    shown = meanings[:3] + [f"{len(meanings) - 3} more"] * (len(meanings) > 3)
    message = "This line depends on the values in a tensor. The draft assumes " + (
        f"what each run gave on the example: {', '.join(shown)}."
        if varies
        else f"{' and '.join(shown)}, as on the example."
    )
    options = [] if varies or any(map(_fixes_a_float, assumptions)) else [writer.fix(checks)]
    options += [_rewrite_fix(statement, assumptions)]
    count = max(map(len, series.values()))
    return site.finding("data_dependent", message, "\n\n".join(options), count)


def _strongest(assumptions: Sequence[Assumption]) -> list[Assumption]:
    """Leave out `n != 0` when the same instruction goes on to assume `n == 4`."""

    def subject(assumed: Assumption) -> tuple[int, frozenset[sympy.Symbol]]:
        return assumed.site.offset, frozenset(assumed.condition.free_symbols)

    fixed = {subject(a): a for a in assumptions if a.fixes_a_symbol}
    return [a for a in assumptions if fixed.get(subject(a), a) is a]


def _fixes_a_float(assumed: Assumption) -> bool:
    """No model promises that a float it computes is always the same."""
    is_float = any(not symbol.is_integer for symbol in assumed.condition.free_symbols)
    return is_float and isinstance(assumed.condition, sympy.Eq)


def _rewrite_fix(statement: Statement | None, assumptions: Sequence[Assumption]) -> str:
    """How to make a program that takes all inputs."""
    is_branch = all(_is_branch(each.site, statement) for each in assumptions)
    match statement and statement.node:
        case ast.Assert() | ast.If(body=[ast.Raise()]):
            return _VALIDATION_ADVICE
        case ast.For():
            return _FOR_ADVICE
        case ast.While() if is_branch:
            return _WHILE_ADVICE
    if statement and is_branch and (cond := as_cond(statement, assumptions[0].variables)):
        lines = line_range(statement.node.lineno, cond[0])
        return f"# To keep both branches, replace {lines} with:\n{cond[1]}"
    return _BRANCH_ADVICE if is_branch else _NUMBER_ADVICE


def _is_branch(site: CodePlace, statement: Statement | None) -> bool:
    """Whether Python asked for a truth value, not for a number."""
    match node := statement.computed_at(site.offset) if statement else None:
        case ast.Call(ast.Name("bool")):
            return True
    return bool(comparisons.as_tensor(node)) or takes_truth(site.code, site.offset)


_BRANCH_ADVICE = (
    "# To keep both branches, move each into a function that returns new tensors, and call\n"
    "# torch.cond(test, if_true, if_false). If one only saves work, remove the test."
)
_VALIDATION_ADVICE = (
    "# If the program need not make this test, skip it when torch.compiler.is_exporting()."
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
