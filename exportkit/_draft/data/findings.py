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
from exportkit._draft.source import Instruction, Statement, line_range


def data_dependent_finding(
    assumptions: Sequence[Assumption], origins: Mapping[sympy.Symbol, Origin]
) -> Finding:
    """The one finding for all that was assumed in a statement."""
    place = assumptions[0].place
    statement = place.instruction.statement
    writer = CheckWriter(place.instruction, origins)
    # A statement may assume several things each time that it runs. A series has the checks for one
    # of those things, over all the runs. Python compiles the test of a `while` twice, so there the
    # offset of the instruction does not tell series apart.
    series: dict[Any, list[Check]] = {}
    is_while = statement and isinstance(statement.node, ast.While)
    for each in _strongest(assumptions):
        key = (is_while or each.place.instruction.offset, each.place.library_calls)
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
    return place.finding("data_dependent", message, "\n\n".join(options), count)


def _strongest(assumptions: Sequence[Assumption]) -> list[Assumption]:
    """Leave out `n != 0` when the same instruction goes on to assume `n == 4`."""

    def subject(assumed: Assumption) -> tuple[int, frozenset[sympy.Symbol]]:
        return assumed.place.instruction.offset, frozenset(assumed.condition.free_symbols)

    fixed = {subject(a): a for a in assumptions if a.fixes_a_symbol}
    return [a for a in assumptions if fixed.get(subject(a), a) is a]


def _fixes_a_float(assumed: Assumption) -> bool:
    """Whether a float must equal the example's. That is never worth suggesting as a check."""
    is_float = any(not symbol.is_integer for symbol in assumed.condition.free_symbols)
    return is_float and isinstance(assumed.condition, sympy.Eq)


def _rewrite_fix(statement: Statement | None, assumptions: Sequence[Assumption]) -> str:
    """The fix that makes the program right for all inputs, where a check only refuses some."""
    is_branch = all(_is_branch(each.place.instruction) for each in assumptions)
    match statement and statement.node:
        case ast.Assert() | ast.If(body=[ast.Raise()]):
            return _VALIDATION_ADVICE
        case ast.For():
            return _FOR_ADVICE
        case ast.While() if is_branch:
            return _WHILE_ADVICE
    if statement and is_branch and (cond := as_cond(statement, assumptions[0].is_tensor)):
        lines = line_range(statement.node.lineno, cond[0])
        return f"# To keep both branches, replace {lines} with:\n{cond[1]}"
    return _BRANCH_ADVICE if is_branch else _NUMBER_ADVICE


def _is_branch(instruction: Instruction) -> bool:
    """Whether the instruction needed a truth value, and not a number."""
    match instruction.computed:
        case ast.Call(ast.Name("bool")):
            return True
    return instruction.takes_truth or bool(comparisons.as_tensor(instruction.computed))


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
